"""A mixture of experts to block fp8 with an fp8 KV cache, beside llm-compressor: KL, time and peak memory. Linux only.

Both outputs are scored by the same code, which decodes them into transformers' float32 model and uses nothing of ours.
That takes 4 bytes of memory for each parameter, and so does llm-compressor.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
OURS = [sys.executable, "-m", "rbln_quant"]
MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
ROLES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


class Cost(NamedTuple):
    seconds: float
    memory: float  # GB, of the largest process

    def __str__(self):
        return f"{self.seconds:.0f} s, {self.memory:.2f} GB"


def timed(words, work):
    """The cost, and the output. This process is still small, as a child's peak starts from it."""
    with (work / "out").open("w") as out, (work / "log").open("w") as log:
        start, process = time.perf_counter(), subprocess.Popen(list(map(str, words)), stdout=out, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{words} failed:\n{(work / 'log').read_text()[-2000:]}")
    return Cost(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9), (work / "out").read_text()


def decode_into(model, folder):
    """Overwrite every projection with the folder's, and give each attention module its KV scales."""
    import torch
    from safetensors.torch import load_file

    stored = {key: values for file in folder.glob("*.safetensors") for key, values in load_file(file).items()}
    decoded = 0
    for key, codes in stored.items():
        if codes.dtype != torch.float8_e4m3fn:
            continue
        scale = stored.get(f"{key}_scale_inv", stored.get(f"{key}_scale")).float()
        weight = codes.float() * scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
        if expert := re.fullmatch(r"model\.layers\.(\d+)\.\w+\.experts\.(\d+)\.(\w+)\.weight", key):
            layer, number = model.model.layers[int(expert[1])], int(expert[2])
            stacks = next(module for module in layer.modules() if hasattr(module, "gate_up_proj"))
            parts = (*stacks.gate_up_proj[number].chunk(2), stacks.down_proj[number])
            dict(zip(ROLES.values(), parts, strict=True))[ROLES.get(expert[3], expert[3])].copy_(weight)
        else:
            model.get_parameter(key).copy_(weight)
        decoded += weight.numel()
    expected = sum(values.numel() for name, values in model.named_parameters() if "_proj" in name and values.ndim > 1)
    if decoded != expected:
        sys.exit(f"{folder} has fp8 codes for {decoded} of the {expected} weights of the projections.")
    for name, module in model.named_modules():
        if name.endswith("self_attn"):
            module.kv_scales = [stored[f"{name}.{x}_scale"].float().reshape(()) for x in "kv"]


def divergences(source, folders, text, count):
    import torch
    from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

    sys.path.append(str(HERE.parent / "tools"))
    from score import attention, windows

    torch.set_grad_enabled(False)
    AttentionInterface.register("rounded_kv", attention)
    rows = windows(AutoTokenizer.from_pretrained(source), text.read_text("utf-8"), count)
    settings = {"attn_implementation": "rounded_kv", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, **settings)

    def log_probabilities():
        return (model(row[None], use_cache=False).logits[0, :-1].log_softmax(-1) for row in rows)

    reference = list(log_probabilities())
    for folder in folders:
        decode_into(model, folder)
        pairs = zip(reference, log_probabilities(), strict=True)
        yield sum(float((p.exp() * (p - q)).sum(-1).mean()) for p, q in pairs) / len(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="text for the KV scales")
    parser.add_argument("scoring", type=Path, help="other text, for KL")
    parser.add_argument("--peer", help="the Python that has llm-compressor")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--samples", type=int, default=8, help="of 512 tokens, for calibration")
    parser.add_argument("--windows", type=int, default=8, help="of 512 tokens, for scoring")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        folders = {"rbln-quant": work / "ours"}
        scheme = ["--weights", "fp8", "--layout", "vllm", "--kv-cache", "fp8"]
        data = ["--data", args.calibration, "--samples", args.samples]
        cost, _ = timed([*OURS, "quantize", args.model, "-o", work / "ours", *scheme, *data], work)
        print(f"rbln-quant quantize: {cost}", flush=True)
        data = ["--data", args.scoring, "--samples", args.windows]
        cost, output = timed([*OURS, "evaluate", work / "ours", "--reference", args.model, *data, "--json"], work)
        print(f"rbln-quant evaluate: {cost}, KL {json.loads(output)['kl']:.4f}", flush=True)
        if args.peer:
            folders["llm-compressor"] = work / "peer"
            job = ["block-fp8", args.model, work / "peer", args.calibration, args.samples]
            print(f"llm-compressor: {timed([args.peer, HERE / 'peer.py', *job], work)[0]}", flush=True)
        scores = divergences(args.model, folders.values(), args.scoring, args.windows)
        for tool, kl in zip(folders, scores, strict=True):
            print(f"{tool}, decoded into transformers: KL {kl:.4f}", flush=True)


if __name__ == "__main__":
    main()
