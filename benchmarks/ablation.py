"""What each step of `balanced` is worth: the KL without it, and `compare`'s paired interval for the difference.

Calibration is on the built-in text. Outputs stay in --work, so a second run makes only those that are missing.
"""

import argparse
import re
from dataclasses import replace
from pathlib import Path

from subjects import first_layers

import rbln_quant
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.formats.describe import describe
from rbln_quant.machine import default_memory
from rbln_quant.options.groups import JobOptions
from rbln_quant.pipeline.run import run_pipeline
from rbln_quant.planning import QUANTIZE, make_plan
from rbln_quant.planning.steps import BalanceColumns, RotateResidual, RotateValues

SCHEMES = {
    "int4": {"weights": "int4"},
    "fp8": {"weights": "fp8", "activations": "fp8", "kv_cache": "fp8", "effort": "balanced"},
}
# Changes to the plan's method: a field's new value, or in a dict, some of its settings.
CHANGES = {
    "int4": {
        "seed": {"transforms": (RotateResidual(100), RotateValues(100), BalanceColumns())},
        "rotation": {"transforms": (BalanceColumns(),)},
        "balancing": {"transforms": (RotateResidual(0), RotateValues(0))},
        "refit": {"refit": None},
        "entry-refit": {"refit": {"entry_ridge": None}},
        "tempering": {"solve": {"temper": False}},
        "sink": {"solve": {"sink_share": 0}},
        "trials": {"solve": {"trials": 1}},
        "outputs": {"weigh_outputs": None},
        "head": {"fit_head": None},
    },
    "fp8": {
        "smoothing": {"smooth_inputs": None},
        "keys": {"measure_cache_scales": {"align_keys": False}},
        "refit": {"refit": None},
    },
}


def edited(plan, changes):
    values = {
        name: replace(getattr(plan.method, name), **value) if isinstance(value, dict) else value
        for name, value in changes.items()
    }
    return replace(plan, method=replace(plan.method, **values))


def build(model, options, changes, folder):
    if not folder.exists():
        plan = make_plan(describe(open_checkpoint(model)), QUANTIZE, options)
        run_pipeline(edited(plan, changes), folder, overwrite=False, device=None, memory=default_memory())
    return str(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="?", help="to score; without it the outputs are only made")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--layers", type=int, help="keep only so many of the model's")
    parser.add_argument("--scheme", choices=SCHEMES, default="int4")
    parser.add_argument("--samples", type=int, default=32, help="of 512 tokens, to calibrate on")
    parser.add_argument("--windows", type=int, default=12, help="of 512 tokens, to score")
    parser.add_argument("--only", default=".*", help="a regular expression for the changes to make")
    parser.add_argument("--work", type=Path, default=Path("out/ablation"))
    args = parser.parse_args()
    work = args.work / f"{Path(args.model).name}-{args.layers or 'all'}"
    model, options = (
        first_layers(args.model, args.layers, work),
        JobOptions(samples=args.samples, **SCHEMES[args.scheme]),
    )

    jobs = {"none": {}, **CHANGES[args.scheme]}
    names = [name for name in jobs if re.fullmatch(args.only, name) or (args.text and name == "none")]
    folders = [build(model, options, jobs[name], work / f"{args.scheme}-{name}") for name in names]
    if not args.text:
        return
    result = rbln_quant.compare(folders, reference=model, data=args.text, samples=args.windows)
    base, *others = (candidate["kl"] for candidate in result["candidates"])
    print(f"| Change | KL | Against none | 95% interval |\n|---|---|---|---|\n| none | {base:.3g} | | |")
    for name, kl, pair in zip(names[1:], others, result["pairs"], strict=False):  # the pairs with "none" come first
        high, low = (-bound / base for bound in pair["differences"][0]["interval"])
        print(f"| {name} | {kl:.3g} | {kl / base - 1:+.1%} | {low:+.1%} to {high:+.1%} |")


if __name__ == "__main__":
    main()
