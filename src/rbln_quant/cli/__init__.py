"""The command line. Each command calls one public function."""

from typing import Any

import click
from click.shell_completion import get_completion_class

from .. import api, workflow
from ..compiler.options import EAGER, FLASH
from ..recipe import EFFORTS
from ..reporting import summaries
from ..target import SDKS
from ..version import __version__
from . import options as shared
from .options import COUNT, PATH
from .terminal import Commands, say, show


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="rbln-quant")
def main() -> None:
    """Get language models onto Rebellions NPUs, quantized and checked.

    A SOURCE or CHECKPOINT is a folder, a .safetensors file beside its config, or a Hub id.

    \b
    Examples:
      rbln-quant convert someone/model-FP8 -o ready
      rbln-quant quantize HuggingFaceTB/SmolLM2-135M-Instruct -o ready --weights int4
      rbln-quant compile ready -o compiled --npu RBLN-CA22

    Exit status: 0 done, 1 refused input or a failed check, 2 usage, 3 the SDK is missing or failed.
    """


@main.command()
@click.argument("source", type=PATH)
@shared.together(shared.weights(), shared.target, shared.layout, shared.hub, shared.as_json)
def inspect(as_json: bool, **arguments: Any) -> None:
    """Show a checkpoint's format, and what converting would do.

    \b
    Examples:
      rbln-quant inspect someone/model-FP8
      rbln-quant inspect ./model --npu RBLN-CA22 --json
    """
    show(api.inspect(**arguments), summaries.inspected, as_json)


@main.command()
@click.argument("source", type=PATH)
@shared.together(shared.output, shared.weights(), shared.target, shared.layout)
@shared.together(shared.publishing, shared.hub, shared.as_json)
def convert(as_json: bool, **arguments: Any) -> None:
    """Make a third-party quantized checkpoint RBLN-ready.

    Codes that fit the NPU are kept bit for bit. Everything else is rounded, measured and noted.

    \b
    Examples:
      rbln-quant convert someone/model-FP8 -o ready
      rbln-quant convert ./model-gptq -o ready --npu RBLN-CA22
    """
    show(api.convert(**arguments), summaries.written, as_json)


@main.command()
@click.argument("source", type=PATH)
@shared.together(shared.output, shared.weights(required=True))
@click.option(
    "--effort",
    type=click.Choice(EFFORTS),
    help="fast rounds without data; balanced and best fit to text.  [default: balanced for int4, else fast]",
)
@shared.together(shared.target, shared.layout, shared.calibration, shared.publishing, shared.hub, shared.as_json)
def quantize(as_json: bool, **arguments: Any) -> None:
    """Quantize a float model, or requantize a quantized one.

    \b
    Examples:
      rbln-quant quantize HuggingFaceTB/SmolLM2-135M-Instruct -o ready --weights int8
      rbln-quant quantize ./model -o ready --weights int4 --data chats.jsonl
      rbln-quant quantize ./model -o ready --weights fp8 --activations fp8 --kv-cache fp8
    """
    show(api.quantize(**arguments), summaries.written, as_json)


@main.command()
@click.argument("source", type=PATH)
@shared.together(shared.output, shared.weights(), shared.target, shared.calibration)
@shared.together(shared.publishing, shared.hub, shared.as_json)
def calibrate(as_json: bool, **arguments: Any) -> None:
    """Measure activation and KV scales for a quantized checkpoint.

    Its codes stay. By default the KV cache becomes fp8, and so do the activations of fp8 weights.

    \b
    Examples:
      rbln-quant calibrate someone/model-FP8-dynamic -o ready --data text.txt
      rbln-quant calibrate ./model-int8 -o ready --activations int8 --static --npu RBLN-CA22
    """
    show(api.calibrate_scales(**arguments), summaries.written, as_json)


@main.command()
@click.argument("checkpoint", type=PATH)
@click.option("--data", type=PATH, required=True, help="Text to score; not the text used for calibration.")
@click.option("--reference", type=PATH, help="The float model, or the checkpoint that was converted.")
@click.option("--max-kl", type=float, help="Exit with status 1 if KL is above this.")
@click.option(
    "--samples", "--windows", type=COUNT, default=16, show_default=True, help="Evenly spaced windows to score."
)
@click.option("--seq-len", type=COUNT, help="Tokens in each.  [default: 512]")
@click.option("--save", is_flag=True, help="Record the result in the checkpoint, for its model card and report.")
@click.option("--reference-revision", help="A Hub reference's branch, tag or commit.")
@shared.together(shared.device, shared.max_memory, shared.hub, shared.as_json)
def evaluate(as_json: bool, **arguments: Any) -> None:
    """Measure quality under simulated NPU arithmetic.

    \b
    Examples:
      rbln-quant evaluate ready --data text.txt
      rbln-quant evaluate ready --reference ./model --data text.txt --max-kl 0.1 --save
    """
    show(api.evaluate(**arguments), summaries.evaluated, as_json)


@main.command()
@click.argument("checkpoint", type=PATH)
@click.argument("prompt")
@click.option("--max-new-tokens", type=COUNT, default=64, show_default=True, help="Stop after this many.")
@click.option("--chat", is_flag=True, help="Send the prompt as a user's message, through the chat template.")
@click.option("--temperature", type=float, default=0.0, help="Sample at this temperature.  [default: 0, greedy]")
@shared.together(shared.seed, shared.device, shared.hub, shared.as_json)
def generate(as_json: bool, **arguments: Any) -> None:
    """Generate text in the simulator.

    \b
    Examples:
      rbln-quant generate ready "The capital of France is"
      rbln-quant generate ready "What is an NPU?" --chat --max-new-tokens 100
    """
    stream = None if as_json else lambda text: say(text, end="")
    result = api.generate(**arguments, stream=stream)
    show(result, lambda _: [], as_json)
    if not as_json:  # stdout holds the text alone
        say("\n".join(summaries.generated(result)), err=True)


@main.command()
@click.argument("checkpoint", type=PATH)
@click.option("-o", "--output", type=PATH, help="The folder to write; not used by a dry run.")
@click.option("--npu", metavar="NAME", required=True, help=shared.NPU_HELP)
@click.option("--dry-run", is_flag=True, help="Check everything that needs no closed compiler, and write nothing.")
@click.option("--max-seq-len", type=COUNT, help="[default: the model's, up to what eager attention takes]")
@click.option("--batch-size", type=COUNT, help="[default: 1]")
@click.option("--num-devices", "--tensor-parallel-size", type=COUNT, help="NPUs to share the model.  [default: 1]")
@click.option("--attn-impl", type=click.Choice([EAGER, FLASH]), help="[default: eager where the length allows]")
@click.option("--kvcache-partition-len", type=COUNT, help="For flash attention.  [default: the largest valid one]")
@click.option("--kvcache-block-size", type=COUNT, help="[default: the only valid one]")
@click.option("--prefill-chunk-size", type=COUNT, help="[default: the NPU's]")
@click.option("--use-attention-mask", is_flag=True, help="Compile with an explicit attention mask.")
@click.option("--sdk", type=click.Choice(list(SDKS)), help="optimum-rbln release.  [default: the installed one]")
@click.option("--sdk-python", type=PATH, help="The Python that has the SDK.  [default: this one]")
@shared.together(shared.overwrite, shared.hub, shared.as_json)
def compile(as_json: bool, **arguments: Any) -> None:
    """Check the options, then have the SDK write .rbln files.

    \b
    Examples:
      rbln-quant compile ready --npu RBLN-CA22 --dry-run
      rbln-quant compile ready -o compiled --npu RBLN-CR03 --max-seq-len 65536 --sdk-python sdk/bin/python
    """
    show(api.compile(**arguments), summaries.compiled, as_json)


@main.command()
@click.argument("checkpoint", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, help="The page to write.")
@click.option("--overwrite", is_flag=True, help="Replace a file that is not a report.")
@shared.as_json
def report(as_json: bool, **arguments: Any) -> None:
    """Write one HTML page on what was done and what it cost.

    \b
    Example:
      rbln-quant report ready -o report.html
    """
    show(api.report(**arguments), summaries.reported, as_json)


@main.command()
@click.argument("recipe", type=PATH)
@shared.together(shared.overwrite, shared.as_json)
def run(as_json: bool, **arguments: Any) -> None:
    """Run a recipe file's steps, skipping what is up to date.

    \b
    Example:
      rbln-quant run examples/atom-int4.toml
    """
    result = workflow.run(**arguments)
    notes = [f"[{step['step']}] {note}" for step in result["steps"] for note in step["result"].get("notes", [])]
    show(result | {"notes": notes}, summaries.ran, as_json)


@main.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@shared.as_json
def completion(shell: str, as_json: bool) -> None:
    """Print a shell's completion script.

    \b
    Examples:
      eval "$(rbln-quant completion bash)"
      rbln-quant completion fish | source
    """
    kind = get_completion_class(shell)
    assert kind
    script = kind(main, {}, "rbln-quant", "_RBLN_QUANT_COMPLETE").source()
    show({"shell": shell, "script": script}, lambda result: [result["script"]], as_json)
