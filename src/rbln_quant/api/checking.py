"""The functions that describe, run and score a model."""

from typing import Any

from ..options.adapter import AdapterOptions
from ..options.commands import GenerateOptions, InspectOptions, LoadOptions
from ..options.declaration import as_flags
from ..options.groups import HubOptions, JobOptions
from ..planning.overview import overview
from ..results import Generation, Inspection
from ..targets.scheme import QuantizationConfig
from .command import command, open_model


@command(InspectOptions)
def inspect(options: InspectOptions) -> Inspection:
    """A checkpoint's format, scheme, scales and size, and what `convert` would do with these options."""
    result = overview(open_model(options.source, options), options.part(JobOptions))
    which_model = as_flags(options.part(AdapterOptions).changed() | options.part(HubOptions).changed())
    result["options"] += which_model
    if result["quantize_options"]:
        result["quantize_options"] += which_model
    return result


@command(LoadOptions)
def load(options: LoadOptions) -> Any:
    """A float32 transformers model with quantized linears and KV scales in place, or only its first `layers`.

    A producer's checkpoint is loaded as `convert` would write it: by default, or for `quantization`.
    """
    checkpoint, scheme = open_model(options.source, options), options.quantization

    from ..runtime.loading import Runnable

    if scheme is None:
        return Runnable.as_stored(checkpoint).load(options.layers)
    if not isinstance(scheme, QuantizationConfig):
        scheme = QuantizationConfig.from_dict(scheme)
    return Runnable.as_scheme(checkpoint, scheme).load(options.layers)


@command(GenerateOptions)
def generate(options: GenerateOptions) -> Generation:
    """Continue a prompt in the simulator, greedily at temperature 0. `stream` is called with each new piece of text."""
    checkpoint = open_model(options.checkpoint, options)

    from ..compiler.generation import generate_text
    from ..runtime.device import resolve_device
    from ..runtime.loading import Runnable

    resolve_device(options.device)
    return generate_text(Runnable.as_stored(checkpoint), options)
