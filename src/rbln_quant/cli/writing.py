"""The commands that write a model."""

from typing import Any

from .. import api
from ..reporting import summaries
from .parameters import command_for
from .terminal import show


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
