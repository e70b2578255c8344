"""Options that several commands share."""

from collections.abc import Callable
from typing import Any

import click

from ..recipe import DEFAULT_SAMPLES, DEFAULT_SEQ_LEN, OBSERVERS
from ..scheme import ACTIVATIONS, KV_CACHES, WEIGHTS
from ..target import ATOM, DEFAULT_SDK, LAYOUTS, REBEL, SDKS

Decorator = Callable[[Any], Any]
PATH = click.Path(readable=False)  # completes as a path; the library explains what is wrong with one
COUNT = click.IntRange(min=1)
NPU_HELP = f"The target NPU, such as {ATOM.example} (ATOM, no fp8) or {REBEL.example} (REBEL)."


def together(*decorators: Decorator) -> Decorator:
    def apply(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def weights(required: bool = False) -> Decorator:
    text = "The weights' format." if required else "The weights' format.  [default: the nearest to the source's]"
    return click.option("--weights", type=click.Choice(WEIGHTS), required=required, help=text)


output = click.option("-o", "--output", type=PATH, required=True, help="The folder to write.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
overwrite = click.option("--overwrite", is_flag=True, help="Replace an output that rbln-quant wrote.")
device = click.option("--device", metavar="cpu|cuda[:N]", help="Where the model runs.  [default: cpu]")
seed = click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True, help="For any random choice.")
max_memory = click.option(
    "--max-memory", metavar="SIZE", help="Hidden states spill to disk beyond this, e.g. 8GB.  [default: half of RAM]"
)
layout = click.option(
    "--layout",
    type=click.Choice(LAYOUTS),
    default=LAYOUTS[0],
    show_default=True,
    help="optimum: for compile and transformers. vllm: packed, for vllm-rbln's native path and GPUs.",
)
hub = together(
    click.option("--revision", help="A Hub model's branch, tag or commit."),
    click.option("--cache-dir", type=PATH, help="Where Hub downloads are kept."),
    click.option("--local-files-only", is_flag=True, help="Use the Hub cache and never the network."),
)
target = together(
    click.option("--activations", type=click.Choice(ACTIVATIONS), help="[default: the source's, where they can run]"),
    click.option("--kv-cache", type=click.Choice(KV_CACHES), help="[default: the source's, where it can run]"),
    click.option("--npu", metavar="NAME", help=NPU_HELP),
    click.option(
        "--sdk", type=click.Choice(list(SDKS)), default=DEFAULT_SDK, show_default=True, help="optimum-rbln release."
    ),
)
calibration = together(
    click.option(
        "--data", type=PATH, help=".txt, .jsonl, .json, .csv, .parquet, a folder, or hf:NAME.  [default: built-in text]"
    ),
    click.option("--data-column", metavar="NAME", help="The column to read, if not text, messages or input_ids."),
    click.option(
        "--samples",
        type=COUNT,
        help=f"Sequences to use.  [default: up to {DEFAULT_SAMPLES['balanced']}; {DEFAULT_SAMPLES['best']} for best]",
    ),
    click.option("--seq-len", type=COUNT, help=f"Tokens in each.  [default: {DEFAULT_SEQ_LEN}]"),
    click.option(
        "--observer",
        type=click.Choice(OBSERVERS),
        help="How a static scale is chosen.  [default: minmax for fp8, mse for int8]",
    ),
    click.option("--static", is_flag=True, help="Measure int8 input scales even where dynamic ones would run."),
    seed,
    device,
    max_memory,
)
publishing = together(
    overwrite,
    click.option("--push-to-hub", metavar="REPO", help="Upload the output to this Hub repository, as private."),
    click.option("--public", is_flag=True, help="Make that repository public."),
)
