"""Greedy answers to the built-in prompts, from the outputs that texts.py left in FOLDER and from the float model."""

import argparse
from pathlib import Path

from subjects import downloaded

import rbln_quant


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="of which a few tokens are scored, since `compare` always scores some")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--count", type=int, default=24, help="of prompts")
    parser.add_argument("--tokens", type=int, default=128, help="the most in an answer")
    parser.add_argument("--jobs", nargs="+", default=["balanced", "peer"])
    args = parser.parse_args()
    result = rbln_quant.compare(
        [args.folder / job for job in args.jobs],
        reference=downloaded(args.model),
        data=args.text,
        samples=2,
        seq_len=32,
        answers=args.count,
        max_new_tokens=args.tokens,
    )
    answers = [candidate["answers"] for candidate in result["candidates"]]
    print(
        "| Job | End | Loop | Mean tokens | Same as float | Tokens before the others part, median |\n"
        + "|---" * 6
        + "|"
    )
    finished, looped, length = (answers[0][f"reference_{name}"] for name in ("finished", "looped", "length"))
    print(f"| float | {finished:.0%} | {looped:.0%} | {length:.0f} | | |")
    for job, each in zip(args.jobs, answers, strict=True):
        own = f"{each['finished']:.0%} | {each['looped']:.0%} | {each['length']:.0f}"
        print(f"| {job} | {own} | {each['identical']:.0%} | {each['first_difference'] or 0:g} |")


if __name__ == "__main__":
    main()
