"""llm-compressor on the same work as ours. Run it with the Python that has llm-compressor.

peer.py model-free SOURCE OUT                   bf16 -> per-channel fp8, no data
peer.py fp8|int4|spinquant SOURCE OUT TEXT      calibrated on 32 x 512 tokens, or on every line of ids in a .jsonl
peer.py block-fp8 SOURCE OUT TEXT SAMPLES       experts too, with KV scales from SAMPLES x 512 tokens
"""

import json
import sys
from pathlib import Path


def model_free(source, out):
    from llmcompressor import model_free_ptq

    ignore = ["lm_head", "model.embed_tokens"]
    model_free_ptq(source, out, scheme="FP8_DYNAMIC", ignore=ignore, max_workers=2, device="cpu")


def recipe(mode):
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier

    if mode.endswith("fp8"):
        kv = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}
        scheme = "FP8" if mode == "fp8" else "FP8_BLOCK"
        return [QuantizationModifier(scheme=scheme, kv_cache_scheme=kv, targets="Linear", ignore=["lm_head"])]
    int4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "channel", "observer": "mse"}
    gptq = GPTQModifier(config_groups={"g": {"targets": ["Linear"], "weights": int4}}, ignore=["lm_head"])
    if mode == "int4":
        return [gptq]
    from llmcompressor.modifiers.transform import SpinQuantModifier

    return [SpinQuantModifier(rotations=["R1", "R2"], transform_type="random-hadamard"), gptq]


def calibrated(mode, source, out, text, samples=32):
    import torch
    from datasets import Dataset
    from llmcompressor import oneshot
    from transformers import AutoModelForCausalLM, AutoTokenizer

    sys.path.append(str(Path(__file__).parent.parent / "tools"))
    from score import windows

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(source)
    content = Path(text).read_text("utf-8")
    if text.endswith(".jsonl"):
        ids = [json.loads(line) for line in content.splitlines()]
    else:
        ids = windows(tokenizer, content, int(samples)).tolist()
    data = Dataset.from_dict({"input_ids": ids, "attention_mask": [[1] * len(row) for row in ids]})
    # float32, because bfloat16 matrix products are 100 times slower on CPUs without native support
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    sizes = {"max_seq_length": 512, "num_calibration_samples": len(ids)}
    if mode == "block-fp8":  # no expert has an input scale, so none needs the tokens of the others
        sizes["moe_calibrate_all_experts"] = False
    oneshot(model=model, processor=tokenizer, dataset=data, recipe=recipe(mode), **sizes)
    unpacked = {} if mode.endswith("fp8") else {"quantization_format": "int-quantized"}
    model.save_pretrained(out, save_compressed=True, **unpacked)


if __name__ == "__main__":
    if sys.argv[1] == "model-free":
        model_free(*sys.argv[2:])
    else:
        calibrated(*sys.argv[1:])
