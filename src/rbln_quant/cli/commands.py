"""The commands. Each calls one public function and prints its result."""

from typing import Any

import click
from click.shell_completion import get_completion_class

from .. import api, recipe
from ..reporting import summaries
from ..reporting.comparing import compared
from ..reporting.hardware import recorded, selftested, verified
from ..reporting.recipes import ran
from ..reporting.summaries import planned
from .parameters import command_for, json_flag
from .terminal import say, show, write


@command_for(api.plan)
def plan(as_json: bool, **arguments: Any) -> None:
    """Say which schemes fit which NPUs, from config.json alone.

    \b
    Examples:
      rbln-quant plan someone/model-70B --npu RBLN-CA22 --max-seq-len 8192 --batch-size 4
      rbln-quant plan ./model/config.json --npu RBLN-CR03 --num-devices 1 --json
    """
    show(api.plan(**arguments), planned, as_json)


@command_for(api.convert)
def convert(as_json: bool, **arguments: Any) -> None:
    """Make a third-party quantized checkpoint RBLN-ready.

    Codes that fit the NPU are kept bit for bit. Everything else is rounded, measured and noted.

    \b
    Examples:
      rbln-quant convert someone/model-FP8 -o ready
      rbln-quant convert ./model-gptq -o ready --npu RBLN-CA22
    """
    show(api.convert(**arguments), summaries.written, as_json)


@command_for(api.quantize)
def quantize(as_json: bool, **arguments: Any) -> None:
    """Quantize a float model, or requantize a quantized one.

    \b
    Examples:
      rbln-quant quantize HuggingFaceTB/SmolLM2-135M-Instruct -o ready --weights int8
      rbln-quant quantize ./model -o ready --weights int4 --data chats.jsonl
      rbln-quant quantize ./model -o ready --weights fp8 --activations fp8 --kv-cache fp8
    """
    show(api.quantize(**arguments), summaries.written, as_json)


@command_for(api.calibrate_scales)
def calibrate(as_json: bool, **arguments: Any) -> None:
    """Measure activation and KV scales for a quantized checkpoint.

    Its codes stay. By default the KV cache becomes fp8, and so do the activations of fp8 weights.

    \b
    Examples:
      rbln-quant calibrate someone/model-FP8-dynamic -o ready --data text.txt
      rbln-quant calibrate ./model-int8 -o ready --activations int8 --static --npu RBLN-CA22
    """
    show(api.calibrate_scales(**arguments), summaries.written, as_json)


@command_for(api.inspect)
def inspect(as_json: bool, **arguments: Any) -> None:
    """Show a checkpoint's format, and what converting would do.

    \b
    Examples:
      rbln-quant inspect someone/model-FP8
      rbln-quant inspect ./model --npu RBLN-CA22 --json
    """
    show(api.inspect(**arguments), summaries.inspected, as_json)


@command_for(api.evaluate)
def evaluate(as_json: bool, **arguments: Any) -> None:
    """Measure quality under simulated NPU arithmetic.

    \b
    Examples:
      rbln-quant evaluate ready --reference ./model
      rbln-quant evaluate ready --reference ./model --data text.txt --max-kl 0.1 --save
      rbln-quant evaluate ready --reference ./model --answers 64 --tasks gsm8k --chat --max-task-drop 2
      rbln-quant evaluate embedder --reference ./embedding-model --data text.txt --min-cosine 0.99
    """
    show(api.evaluate(**arguments), summaries.evaluated, as_json)


@command_for(api.compare)
def compare(as_json: bool, **arguments: Any) -> None:
    """Score several checkpoints, and say which is better.

    \b
    Examples:
      rbln-quant compare int4 int8 --reference ./model --save
      rbln-quant compare int4 int8 fp8 --reference ./model --max-kl 0.1 --choose
      rbln-quant compare ours someone/model-GPTQ --reference ./model --data text.txt --no-worse
    """
    show(api.compare(**arguments), compared, as_json)


@command_for(api.generate)
def generate(as_json: bool, **arguments: Any) -> None:
    """Generate text in the simulator.

    \b
    Examples:
      rbln-quant generate ready "The capital of France is"
      rbln-quant generate ready "What is an NPU?" --chat --max-new-tokens 100
      rbln-quant generate ready "What does this chart show?" --chat --image chart.png
    """
    stream = None if as_json else write
    result = api.generate(**arguments, stream=stream)
    show(result, lambda _: [], as_json)
    if not as_json:  # stdout holds the text alone
        write("\n")
        say(*summaries.generated(result), err=True)


@command_for(api.report)
def report(as_json: bool, **arguments: Any) -> None:
    """Write one HTML page on what was done and what it cost.

    \b
    Example:
      rbln-quant report ready -o report.html
    """
    show(api.report(**arguments), summaries.reported, as_json)


@command_for(api.compile)
def compile(as_json: bool, **arguments: Any) -> None:
    """Check the options, then have the SDK write .rbln files.

    \b
    Examples:
      rbln-quant compile ready --npu RBLN-CA22 --dry-run
      rbln-quant compile ready -o compiled --npu RBLN-CR03 --max-seq-len 65536 --sdk-python sdk/bin/python
    """
    show(api.compile(**arguments), summaries.compiled, as_json)


@command_for(recipe.run)
def run(as_json: bool, **arguments: Any) -> None:
    """Run a recipe file's steps, skipping what is up to date.

    \b
    Example:
      rbln-quant run examples/atom-int4.toml
    """
    result = recipe.run(**arguments)
    notes = [f"[{step['step']}] {note}" for step in result["steps"] for note in step["result"].get("notes", [])]
    show({**result, "notes": notes}, ran, as_json)


@click.command(params=[click.Argument(["shell"], type=click.Choice(["bash", "zsh", "fish"])), json_flag()])
def completion(shell: str, as_json: bool) -> None:
    """Print a shell's completion script.

    \b
    Examples:
      eval "$(rbln-quant completion bash)"
      rbln-quant completion fish | source
    """
    kind = get_completion_class(shell)
    assert kind
    script = kind(click.get_current_context().find_root().command, {}, "rbln-quant", "_RBLN_QUANT_COMPLETE").source()
    show({"shell": shell, "script": script}, lambda result: result["script"].splitlines(), as_json)


@command_for(api.verify)
def verify(as_json: bool, **arguments: Any) -> None:
    """Say whether a running server computes this folder's model.

    Give the folder as it was before any compiling, since the simulator needs its weights.

    \b
    Examples:
      rbln-quant verify ready --url http://localhost:8000 --save
      rbln-quant verify compiled --url http://localhost:8000 --record answers.json
      rbln-quant verify ready --recording answers.json
    """
    show(api.verify(**arguments), recorded if arguments["record"] else verified, as_json, "verification")


@command_for(api.selftest)
def selftest(as_json: bool, **arguments: Any) -> None:
    """Check on a real NPU what rbln-quant could only infer.

    \b
    Example:
      rbln-quant selftest --npu RBLN-CA22 --sdk-python sdk/bin/python
    """
    show(api.selftest(**arguments), selftested, as_json, "selftest")
