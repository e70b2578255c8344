"""llm-compressor on the same work as ours. Run it with the Python that has llm-compressor.

peer.py model-free SOURCE OUT                   bf16 -> per-channel fp8, no data
peer.py fp8|int4|spinquant SOURCE OUT TEXT      calibrated on 32 x 512 tokens, or on every line of ids in a .jsonl
peer.py block-fp8 SOURCE OUT TEXT SAMPLES       experts too, with KV scales from SAMPLES x 512 tokens
peer.py nvfp4 SOURCE OUT                        experts in weight-only NVFP4, attention in block fp8
peer.py nvfp4-rounding SOURCE OUT               a block-fp8 checkpoint's experts to NVFP4, by the library's own steps
"""

import json
import sys
from pathlib import Path


def model_free(source, out):
    from llmcompressor import model_free_ptq

    ignore = ["lm_head", "model.embed_tokens"]
    model_free_ptq(source, out, scheme="FP8_DYNAMIC", ignore=ignore, max_workers=2, device="cpu")


def nvfp4(source, out):
    import torch
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from transformers import AutoModelForCausalLM, AutoTokenizer

    attention = preset_name_to_scheme("FP8_BLOCK", [r"re:.*self_attn\..*_proj$"])
    groups = {"experts": preset_name_to_scheme("NVFP4A16", [r"re:.*experts\..*_proj$"]), "attention": attention}
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    oneshot(model=model, recipe=[QuantizationModifier(config_groups=groups)])
    model.save_pretrained(out, save_compressed=True)
    AutoTokenizer.from_pretrained(source).save_pretrained(out)


def nvfp4_rounding(source, out):
    """It reads no fp8 source, so it is given each matrix in bfloat16, and only its own work is timed."""
    import time

    import torch
    from compressed_tensors.compressors import compress_module
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor.entrypoints.model_free import lifecycle
    from safetensors import safe_open

    scheme, seconds = preset_name_to_scheme("NVFP4A16", ["Linear"]), 0.0
    for path in sorted(Path(source).glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for key in [key for key in list(file.keys()) if ".experts." in key and key.endswith(".weight")]:
                scale = file.get_tensor(f"{key}_scale_inv").repeat_interleave(128, 0).repeat_interleave(128, 1)
                weight = (file.get_tensor(key).float() * scale).to(torch.bfloat16)
                start = time.perf_counter()
                module = lifecycle.initialize_quantized_linear(weight, scheme, "cpu")
                lifecycle.calibrate_weight(module)
                compress_module(module)
                seconds += time.perf_counter() - start
    Path(out).write_text(str(seconds))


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
    data_free = {"model-free": model_free, "nvfp4": nvfp4, "nvfp4-rounding": nvfp4_rounding}
    if sys.argv[1] in data_free:
        data_free[sys.argv[1]](*sys.argv[2:])
    else:
        calibrated(*sys.argv[1:])
