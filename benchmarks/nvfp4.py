"""NVFP4 experts: accuracy on a real model, and time and memory at the shapes of large ones. Linux only."""

import argparse
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

from experts import HERE, MODEL, OURS, timed

SECTIONS = ("accuracy", "rounding", "fitting", "headers")
# Our own rounding, with no search: each group's peak goes on the largest level.
PLAIN = [
    sys.executable,
    "-c",
    "from rbln_quant.quant.formats import NVFP4; vars(NVFP4.group_scales)['steps'] = range(1); "
    "from rbln_quant.cli import main; main()",
]


def made(work, name, layers):
    shutil.rmtree(work / "source", ignore_errors=True)
    subprocess.run([sys.executable, HERE / "mixtures.py", work / "source", name, str(layers)], check=True)
    return work / "source"


def divergences(folders, reference, text, windows, work):
    words = ["compare", *folders, "--reference", reference, "--data", text, "--samples", windows, "--json"]
    return [each["kl"] for each in json.loads(timed([*OURS, *words], work)[1])["candidates"]]


def accuracy(args, work):
    jobs = {
        "plain rounding": [*PLAIN, "quantize", MODEL, "--weights", "nvfp4", "--effort", "fast", "-o"],
        "fast": [*OURS, "quantize", MODEL, "--weights", "nvfp4", "--effort", "fast", "-o"],
        "balanced": [*OURS, "quantize", MODEL, "--weights", "nvfp4", "-o"],
        "llm-compressor": [args.peer_python, HERE / "peer.py", "nvfp4", MODEL],
    }
    for job, words in jobs.items():
        if not (work / job).exists():
            timed([*words, work / job], work)
    kls = divergences([work / job for job in jobs], MODEL, args.text, args.windows, work)
    for job, kl in zip(jobs, kls, strict=True):
        print(f"| Granite 1B-A400M, {job} | | KL {kl:.4f}, {kl / kls[0]:.2f} of plain rounding's |")


def rounding(args, work):
    source = made(work, "Qwen3-235B", 2)
    cost, _ = timed([*OURS, "convert", source, "-o", work / "rounded", "--weights", "nvfp4"], work)
    timed([args.peer_python, HERE / "peer.py", "nvfp4-rounding", source, work / "seconds"], work)
    theirs = float((work / "seconds").read_text())
    ratio = f"{theirs / cost.seconds:.1f}x as fast as llm-compressor's plain rounding, {theirs:.0f} s"
    print(f"| block fp8 to nvfp4, 2 layers of Qwen3-235B | {cost} | {ratio} |")
    shutil.rmtree(work / "rounded")


def fitting(args, work):
    source, chance = made(work, "Qwen3-30B", 1), random.Random(0)
    for name in ("fitted.jsonl", "scored.jsonl"):
        (work / name).write_text("".join(json.dumps(chance.choices(range(8192), k=512)) + "\n" for _ in range(32)))
    words = [
        "quantize",
        source,
        "--weights",
        "nvfp4",
        "--data",
        work / "fitted.jsonl",
        "--samples",
        args.samples,
        "--overwrite",
        "-o",
    ]
    two_ranks = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node",
        2,
        "-m",
        "rbln_quant",
    ]
    costs = {
        name: timed([*start, *words, work / name], work)[0]
        for name, start in {"1 rank": OURS, "2 ranks": two_ranks}.items()
    }
    for name, kl in zip(
        costs, divergences([work / name for name in costs], source, work / "scored.jsonl", 4, work), strict=True
    ):
        print(f"| balanced, 1 layer of Qwen3-30B, {name} | {costs[name]} | KL {kl:.5f} |")


def headers(args, work):
    few, all_layers = (
        timed([*OURS, "inspect", made(work, "DeepSeek-V3", n), "--weights", "nvfp4"], work)[0] for n in (17, 61)
    )
    ratio = f"{all_layers.seconds / few.seconds:.1f}x the time of a quarter of them"
    print(f"| inspect, DeepSeek-V3's 90,000 tensors | {all_layers} | {ratio} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="to score")
    parser.add_argument("--peer-python", default=".venv-peer/bin/python", help="a Python with llm-compressor")
    parser.add_argument("--windows", type=int, default=6, help="of 512 tokens, to score")
    parser.add_argument("--samples", type=int, default=16, help="of 512 tokens, to fit the large layer to")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument(
        "--work", type=Path, default=Path("out"), help="a folder, whose Granite outputs a second run reuses"
    )
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    print("| Job | Time and memory | Result |\n|---|---|---|")
    (work := args.work / "nvfp4").mkdir(parents=True, exist_ok=True)
    for section in args.only:
        globals()[section](args, work)


if __name__ == "__main__":
    main()
