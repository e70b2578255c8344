"""The accuracy table: our schemes beside llm-compressor's, all scored by the independent tools/score.py.

Outputs and scores stay in --work, so a second run does only what is missing.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
FP8 = "--weights fp8 --activations fp8 --kv-cache fp8"
OURS = {
    "int4-fast": "--weights int4 --effort fast",
    "int4-balanced": "--weights int4 --samples 32 --data {data}",
    "int4-builtin": "--weights int4",
    "int4-best": "--weights int4 --effort best --data {data}",
    "fp8-fast": FP8 + " --samples 32 --data {data}",
    "fp8-balanced": FP8 + " --effort balanced --samples 32 --data {data}",
    "int8-fast": "--weights int8",
    "int8-dynamic-fast": "--weights int8 --activations int8",
    "int8-dynamic-balanced": "--weights int8 --activations int8 --effort balanced --samples 32 --data {data}",
}
PEERS = {
    "peer-int4": {"weights": "int4"},
    "peer-spinquant": {"weights": "int4"},
    "peer-fp8": {"weights": "fp8", "activations": "fp8", "kv_caches": "fp8"},
}


def halves(text, work):
    """Two disjoint files, so that nothing is scored on what it was calibrated on."""
    lines = text.read_text("utf-8").splitlines(keepends=True)
    parts = {"calibration.txt": lines[: len(lines) // 2], "scoring.txt": lines[len(lines) // 2 :]}
    for name, part in parts.items():
        (work / name).write_text("".join(part), "utf-8")
    return [work / name for name in parts]


def build(job, args, data, folder):
    if job in OURS:
        options = [word.format(data=data) for word in OURS[job].split()]
        words = [sys.executable, "-m", "rbln_quant", "quantize", args.model, "-o", folder, "--overwrite", *options]
    else:
        words = [args.peer_python, HERE / "peer.py", job.removeprefix("peer-"), args.model, folder, data]
    start = time.perf_counter()
    with folder.with_suffix(".log").open("w") as log:
        subprocess.run(words, check=True, stdout=log, stderr=log)
    return {"seconds": time.perf_counter() - start}


def score(job, args, folder, text):
    scheme = ["--quantization", json.dumps(PEERS[job])] if job in PEERS else []
    words = [sys.executable, HERE.parent / "tools" / "score.py", folder, args.model, text, *scheme]
    words += ["--windows", str(args.windows)]
    return json.loads(subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="to calibrate on; without --score, its second half is scored instead")
    parser.add_argument("--score", type=Path, nargs="+", help="texts to score")
    parser.add_argument("--windows", type=int, default=16, help="of 512 tokens, scored in each text")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peer-python", help="a Python with llm-compressor; without it the peers are left out")
    parser.add_argument("--only", default=".*", help="a regular expression for the jobs to run")
    parser.add_argument("--work", type=Path, default=Path("out/accuracy"))
    args = parser.parse_args()
    work = args.work / f"{Path(args.model).name}-{args.text.stem}"
    work.mkdir(parents=True, exist_ok=True)
    data, *texts = [args.text, *args.score] if args.score else halves(args.text, work)

    print("| Job | Text | KL | Perplexity | Float perplexity | Top-1 | Seconds |\n|---|---|---|---|---|---|---|")
    for job in filter(re.compile(args.only).fullmatch, [*OURS, *(PEERS if args.peer_python else ())]):
        saved = work / f"{job}.json"
        record = json.loads(saved.read_text()) if saved.exists() else build(job, args, data, work / job)
        for text in texts:
            saved.write_text(json.dumps(record))
            row = record[text.name] = record.get(text.name) or score(job, args, work / job, text)
            figures = (
                f"{row['kl']:.4f} | {row['perplexity']:.2f} | {row['reference_perplexity']:.2f} | {row['top1']:.1%}"
            )
            print(f"| {job} | {text.name} | {figures} | {record['seconds']:.0f} |", flush=True)
        saved.write_text(json.dumps(record))


if __name__ == "__main__":
    main()
