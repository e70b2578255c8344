"""What each step of a method is worth. The first 70% of the text calibrates, and the rest is scored."""

import argparse
import re
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import rbln_quant
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.formats.describe import describe
from rbln_quant.options.groups import JobOptions
from rbln_quant.pipeline.run import run_pipeline
from rbln_quant.planning import QUANTIZE, make_plan, steps
from rbln_quant.sizes import default_memory

INT4 = {"weights": "int4"}
FP8 = {"weights": "fp8", "activations": "fp8", "kv_cache": "fp8"}
FITTED_FP8 = FP8 | {"effort": "balanced"}
INT8 = {"weights": "int8", "activations": "int8", "static": True}
# Each job's options, and its changes to the plan's steps: other settings, or None to leave one out.
JOBS = {
    "int4": (INT4, {}),
    "int4 without rotation": (INT4, {steps.RotateResidual: None, steps.RotateValues: None}),
    "int4 without balancing": (INT4, {steps.BalanceColumns: None}),
    "int4 without the refit": (INT4, {steps.Refit: None}),
    "int4 without tempering": (INT4, {steps.Solve: {"temper": False}}),
    "int4 without scale trials and descent": (INT4, {steps.Solve: {"trials": 1, "passes": 0}}),
    "int4 without the head fit": (INT4, {steps.FitHead: None}),
    "fp8": (FITTED_FP8, {}),
    "fp8 without alignment": (FITTED_FP8, {steps.AlignInputs: None}),
    "fp8 without smoothing": (FITTED_FP8, {steps.SmoothInputs: None}),
    "fp8 without tempering": (FITTED_FP8, {steps.Solve: {"temper": False}}),
    "fp8 without the refit": (FITTED_FP8, {steps.Refit: None}),
    **{f"static int8, {name}": (INT8 | {"effort": "balanced", "observer": name}, {}) for name in ("minmax", "mse")},
    **{f"fast fp8, {name}": (FP8 | {"observer": name}, {}) for name in ("minmax", "percentile", "mse")},
    **{f"fast static int8, {name}": (INT8 | {"observer": name}, {}) for name in ("minmax", "percentile", "mse")},
}


def edited(plan, changes):
    kept = [step for step in plan.steps if changes.get(type(step), {}) is not None]
    return replace(plan, steps=tuple(replace(step, **changes.get(type(step), {})) for step in kept))


def measure(args, options, changes):
    model, text = args.model, args.text.read_text("utf-8")
    source = describe(open_checkpoint(model).download())
    with tempfile.TemporaryDirectory() as name:
        folder, cut = Path(name), len(text) * 7 // 10
        (folder / "fit.txt").write_text(text[:cut], "utf-8")
        (folder / "score.txt").write_text(text[cut:], "utf-8")
        start = time.perf_counter()
        plan = make_plan(source, QUANTIZE, JobOptions(data=folder / "fit.txt", samples=args.samples, **options))
        run_pipeline(edited(plan, changes), folder / "out", overwrite=False, device=None, memory=default_memory())
        seconds = time.perf_counter() - start
        scores = rbln_quant.evaluate(folder / "out", reference=model, data=folder / "score.txt", samples=args.windows)
        return scores, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--samples", type=int, default=16, help="of 512 tokens, to calibrate on")
    parser.add_argument("--windows", type=int, default=8, help="of 512 tokens, to score")
    parser.add_argument("--only", default=".*", help="a regular expression for the jobs to run")
    args = parser.parse_args()
    print("| Job | KL | Added by | Seconds |\n|---|---|---|---|")
    for job in filter(re.compile(args.only).fullmatch, JOBS):
        result, seconds = measure(args, *JOBS[job])
        parts = ", ".join(f"{part} {kl:.4f}" for part, kl in result["kl_by_source"].items())
        print(f"| {job} | {result['kl']:.4f} | {parts} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
