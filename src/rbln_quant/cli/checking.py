"""The commands that describe, run, score and report on a model."""

from typing import Any

from .. import api
from ..reporting import summaries
from ..reporting.comparing import compared
from .parameters import command_for
from .terminal import say, show, write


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
      rbln-quant evaluate embedder --reference ./embedding-model --data text.txt --min-cosine 0.99
    """
    show(api.evaluate(**arguments), summaries.evaluated, as_json)


@command_for(api.compare)
def compare(as_json: bool, **arguments: Any) -> None:
    """Score several checkpoints, and say which is better.

    \b
    Examples:
      rbln-quant compare int4 int8 --reference ./model --save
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
