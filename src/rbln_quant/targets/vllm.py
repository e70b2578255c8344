"""vllm-rbln's native path, and vLLM on GPUs: packed integers per channel or group, and block fp8."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ..errors import RblnQuantError
from ..families import Architecture, Shape
from ..scheme import Grid
from .base import Contents, ProjectionKeys, Target
from .compressed_tensors import compressed_tensors_config
from .npus import npu_named

_GROUP_SIZES = (128, 64)
_FP8_BLOCK = (128, 128)


def _has_fp8_experts(contents: Contents) -> bool:
    """vllm-rbln runs those only under `quant_method: fp8`, not as compressed-tensors."""
    return contents.grid.dtype == "fp8" and contents.architecture.has_experts


@dataclass(frozen=True, kw_only=True)
class Vllm(Target):
    layout: ClassVar[str] = "vllm"
    quantizes_activations: ClassVar[bool] = False
    has_ignore_list: ClassVar[bool] = True
    fp8_per_channel: ClassVar[bool] = False
    packs_integers: ClassVar[bool] = True
    serve_flags: ClassVar[tuple[str, ...]] = ("--model-impl", "vllm")
    compile_obstacle: ClassVar[str | None] = (
        "has the vllm layout, whose packed weights optimum-rbln would load wrongly. vllm-rbln compiles it itself "
        "(vllm serve --model-impl vllm). To compile it here, convert it again without --layout vllm."
    )

    @property
    def name(self) -> str:
        return "--layout vllm"

    @property
    def carrying_grids(self) -> list[Grid]:
        grids = []
        for dtype in ("int4", "int8"):
            grids.append(Grid(dtype))
            grids += [Grid(dtype, block_size=(1, size)) for size in _GROUP_SIZES]
        return [*grids, Grid("fp8", block_size=_FP8_BLOCK)]

    def rounding_grid(self, dtype: str) -> Grid | None:
        return None if dtype == "fp8" else Grid(dtype)

    def check_model(self, architecture: Architecture, npu: str | None) -> None:
        if npu and not npu_named(npu).fp8:
            way_out = "experts need a REBEL NPU" if architecture.has_experts else "drop --layout vllm"
            raise RblnQuantError(f"vllm-rbln refuses its native path on ATOM ({npu}): {way_out}.")

    def notes(self, contents: Contents) -> list[str]:
        architecture, config, notes = contents.architecture, contents.architecture.config, []
        if architecture.has_experts and not _has_fp8_experts(contents):
            notes.append(
                "vllm-rbln 0.12.0 has no kernel of its own for integer experts: this folder suits vLLM on GPUs, "
                "and may not load on an NPU."
            )
        if architecture.model_type == "qwen2" and config.heads * config.head_dim != config.hidden:
            notes.append(
                "vLLM's own Qwen2 class may not load this folder: releases of it ignore head_dim, and this model "
                "needs it. The default layout has no such limit."
            )
        return notes

    def projection_keys(self, contents: Contents, name: str, shape: Shape) -> ProjectionKeys:
        keys = super().projection_keys(contents, name, shape)
        if contents.grid.dtype != "fp8":
            return replace(keys, codes=f"{name}.weight_packed", unpacked_shape=f"{name}.weight_shape")
        if _has_fp8_experts(contents):
            return replace(keys, scales=(f"{name}.weight_scale_inv",))
        return keys

    def config_entries(self, contents: Contents) -> dict[str, Any]:
        grid, ignored = contents.grid, list(contents.in_float)
        if _has_fp8_experts(contents):
            settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": grid.block_size}
            return {"quantization_config": settings | {"ignored_layers": ignored, "modules_to_not_convert": ignored}}
        packed = grid.dtype != "fp8"
        return {"quantization_config": compressed_tensors_config(contents.scheme, grid, ignored, packed=packed)}


VLLM = Vllm(sdk="0.12")
