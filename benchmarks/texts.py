"""What the calibration text is worth: int4 `balanced` on the built-in text, on another, and on their mix.

Each output is scored on several kinds of text. Outputs stay in --work, so a second run does only what is missing.
"""

import argparse
import re
from pathlib import Path
from statistics import fmean

import rbln_quant


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("own", type=Path, help="a narrow text to calibrate on")
    parser.add_argument("scored", type=Path, nargs="+", help="texts of several kinds")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=6, help="of 512 tokens, scored in each text")
    parser.add_argument("--only", default=".*", help="a regular expression for the jobs to run")
    parser.add_argument("--work", type=Path, default=Path("out/texts"))
    args = parser.parse_args()

    jobs = {"built-in": "builtin", "own": args.own, "mixed": ["builtin", args.own]}
    titles = ["Calibration text", *(text.stem for text in args.scored), "Mean"]
    print(f"| {' | '.join(titles)} |\n|{'---|' * len(titles)}")
    for job in filter(re.compile(args.only).fullmatch, jobs):
        folder = args.work / job
        if not folder.exists():
            rbln_quant.quantize(args.model, folder, weights="int4", data=jobs[job])
        scoring = {"reference": args.model, "samples": args.windows}
        kls = [rbln_quant.evaluate(folder, data=text, **scoring)["kl"] for text in args.scored]
        print(f"| {job} | {' | '.join(f'{kl:.4f}' for kl in [*kls, fmean(kls)])} |", flush=True)


if __name__ == "__main__":
    main()
