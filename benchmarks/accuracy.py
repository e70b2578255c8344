"""The 8-bit schemes beside llm-compressor's, all scored by the independent tools/score.py.

Outputs and scores stay in --work, so a second run does only what is missing.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

from subjects import downloaded

HERE = Path(__file__).parent
FP8 = "--weights fp8 --activations fp8 --kv-cache fp8"
OURS = {
    "fp8-fast": FP8 + " --samples 32 --data {data}",
    "fp8-balanced": FP8 + " --effort balanced --samples 32 --data {data}",
    "int8-fast": "--weights int8",
    "int8-dynamic-fast": "--weights int8 --activations int8",
}
PEERS = {
    "peer-fp8": {"weights": "fp8", "activations": "fp8", "kv_caches": "fp8"},
}


def build(job, args, data, folder):
    if job in OURS:
        options = [word.format(data=data) for word in OURS[job].split()]
        words = [sys.executable, "-m", "rbln_quant", "quantize", args.model, "-o", folder, "--overwrite", *options]
    else:
        words = [args.peer_python, HERE / "peer.py", job.removeprefix("peer-"), args.model, folder, data]
    with folder.with_suffix(".log").open("w") as log:
        subprocess.run(words, check=True, stdout=log, stderr=log)


def score(job, args, folder, text):
    scheme = ["--quantization", json.dumps(PEERS[job])] if job in PEERS else []
    words = [sys.executable, HERE.parent / "tools" / "score.py", folder, args.model, text, *scheme]
    words += ["--windows", str(args.windows)]
    return json.loads(subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="to calibrate on")
    parser.add_argument("scored", type=Path, help="another text")
    parser.add_argument("--windows", type=int, default=16, help="of 512 tokens")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peer-python", help="a Python with llm-compressor; without it the peers are left out")
    parser.add_argument("--only", default=".*", help="a regular expression for the jobs to run")
    parser.add_argument("--work", type=Path, default=Path("out/accuracy"))
    args = parser.parse_args()
    work = args.work / f"{Path(args.model).name}-{args.text.stem}"
    work.mkdir(parents=True, exist_ok=True)
    args.model = downloaded(args.model)

    print("| Job | KL | Perplexity | Float perplexity | Top-1 |\n|---|---|---|---|---|")
    for job in filter(re.compile(args.only).fullmatch, [*OURS, *(PEERS if args.peer_python else ())]):
        saved = work / f"{job}-{args.scored.stem}.json"
        if not saved.exists():
            build(job, args, args.text, work / job)
            saved.write_text(json.dumps(score(job, args, work / job, args.scored)))
        row = json.loads(saved.read_text())
        perplexities = f"{row['perplexity']:.2f} | {row['reference_perplexity']:.2f}"
        print(f"| {job} | {row['kl']:.4f} | {perplexities} | {row['top1']:.1%} |", flush=True)


if __name__ == "__main__":
    main()
