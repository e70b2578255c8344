"""A quantization_config as compressed-tensors spells it, by which transformers and vLLM load an output."""

from collections.abc import Sequence
from typing import Any

from ..quant.formats import FORMATS, Grid
from .scheme import QuantizationConfig


def _arguments(dtype: str, strategy: str, *, dynamic: bool = False, **more: Any) -> dict[str, Any]:
    kind = "float" if dtype == "fp8" else "int"
    return {
        "num_bits": FORMATS[dtype].bits,
        "type": kind,
        "symmetric": True,
        "strategy": strategy,
        "dynamic": dynamic,
        **more,
    }


def compressed_tensors_config(
    scheme: QuantizationConfig, grid: Grid, ignored: Sequence[str], *, packed: bool = False
) -> dict[str, Any]:
    weights, inputs = _arguments(grid.format.name, "channel"), None
    if grid.block_size and grid.format.is_float:
        weights = _arguments("fp8", "block", block_structure=list(grid.block_size))
        # vLLM recognises its block kernels by these activations.
        inputs = _arguments("fp8", "group", dynamic=True, group_size=grid.block_size[1])
    elif grid.block_size:
        weights = _arguments(grid.format.name, "group", group_size=grid.block_size[1])
    if scheme.input_format:
        inputs = _arguments(scheme.activations, "token" if scheme.dynamic else "tensor", dynamic=scheme.dynamic)

    kind = "float-quantized" if grid.format.is_float else "int-quantized"
    if packed:
        kind = "pack-quantized"
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs, "format": kind}
    return {
        "quant_method": "compressed-tensors",
        "format": kind,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": list(ignored),
        "kv_cache_scheme": _arguments("fp8", "tensor") if scheme.quantizes_cache else None,
    }
