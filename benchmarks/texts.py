"""int4 by effort and by calibration text, beside llm-compressor, each scored on several kinds of text.

Outputs and scores stay in --work, so a second run does only what is missing.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean

import transformers
from subjects import first_layers, write_default_samples

import rbln_quant

HERE = Path(__file__).parent
OURS = {
    "fast": "--effort fast",
    "balanced": "",
    "best": "--effort best",
    "own": "--data {own}",
    "mixed": "--data builtin --data {own}",
}
JOBS = ["fast", "peer", "balanced", "best", "own", "mixed"]


def build(job, args, model, folder):
    """The peer gets the very tokens that `balanced` does."""
    quantize = ["-m", "rbln_quant", "quantize", model, "-o", folder, "--weights", "int4", "--overwrite"]
    samples = ["--samples", str(args.samples)] if args.samples else []
    if job == "peer":
        ids = write_default_samples(model, args.samples, folder.with_suffix(".jsonl"))
        words = [args.peer_python, HERE / "peer.py", "spinquant", model, folder, ids]
    else:
        words = [sys.executable, *quantize, *samples, *(word.format(own=args.own) for word in OURS[job].split())]
    start = time.perf_counter()
    with folder.with_name(f"{job}.log").open("w") as log:
        subprocess.run(words, check=True, stdout=log, stderr=log)
    return {"seconds": time.perf_counter() - start}


def joined(text, model, work):
    """Chats as one text, so that every kind is scored in windows of one length."""
    if text.suffix != ".jsonl":
        return text
    tokenizer, path = transformers.AutoTokenizer.from_pretrained(model), work / f"{text.stem}.txt"
    chats = (json.loads(line)["messages"] for line in text.read_text().splitlines())
    path.write_text("".join(tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats))
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "scored", type=Path, nargs="*", help="texts of several kinds; without any, outputs are only made"
    )
    parser.add_argument("--own", type=Path, help="a narrow text, for the jobs `own` and `mixed` to calibrate on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, help="keep only so many of the model's")
    parser.add_argument("--samples", type=int, help="to calibrate on, in place of the default")
    parser.add_argument("--windows", type=int, default=6, help="of 512 tokens, scored in each text")
    parser.add_argument("--peer-python", default=".venv-peer/bin/python", help="a Python with llm-compressor")
    parser.add_argument("--only", default=".*", help="a regular expression for the jobs to run")
    parser.add_argument("--work", type=Path, default=Path("out/texts"))
    args = parser.parse_args()
    work = args.work / f"{Path(args.model).name}-{args.layers or 'all'}"
    work.mkdir(parents=True, exist_ok=True)
    model = first_layers(args.model, args.layers, work)

    jobs = list(filter(re.compile(args.only).fullmatch, JOBS))
    saved, records = {job: work / f"{job}.json" for job in jobs}, {}
    for job in jobs:
        records[job] = (
            json.loads(saved[job].read_text()) if saved[job].exists() else build(job, args, model, work / job)
        )
        saved[job].write_text(json.dumps(records[job]))
    for text in args.scored:
        if not (waiting := [job for job in jobs if text.name not in records[job]]):
            continue
        folders, scoring = (
            [work / job for job in waiting],
            {"reference": model, "data": joined(text, model, work), "samples": args.windows},
        )
        if len(folders) > 1:  # then the reference runs only once
            results = rbln_quant.compare(folders, **scoring)["candidates"]
        else:
            results = [rbln_quant.evaluate(*folders, **scoring)]
        for job, result in zip(waiting, results, strict=True):
            records[job][text.name] = result["kl"]
            saved[job].write_text(json.dumps(records[job]))

    titles = ["Job", *(text.stem.capitalize() for text in args.scored), "Mean", "Minutes"]
    print(f"| {' | '.join(titles)} |\n|{'---|' * len(titles)}")
    for job, record in records.items() if args.scored else ():
        kls = [record[text.name] for text in args.scored]
        print(f"| {job} | {' | '.join(f'{kl:#.3g}' for kl in [*kls, fmean(kls)])} | {record['seconds'] / 60:.0f} |")


if __name__ == "__main__":
    main()
