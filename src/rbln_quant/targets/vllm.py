"""vllm-rbln's native path, and vLLM on GPUs: packed integers per channel or group, and block fp8."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ..errors import RblnQuantError, some
from ..families import Architecture, Shape
from ..scheme import Grid, QuantizationConfig
from .base import Contents, ProjectionKeys, Target
from .compressed_tensors import compressed_tensors_config
from .experts import experts_obstacle, loading_obstacle
from .npus import npu_named

GROUP_SIZES = (128, 64)
_FP8_BLOCK = (128, 128)


def _has_fp8_experts(contents: Contents) -> bool:
    """vllm-rbln runs those only under `quant_method: fp8`, not as compressed-tensors."""
    return contents.grid.dtype == "fp8" and contents.architecture.has_experts


def _ragged_block_notes(contents: Contents) -> Iterator[str]:
    """The format lets the last block of a row or column be short, but not every reader does."""
    if contents.grid.dtype != "fp8":
        return
    blocks = contents.architecture.blocks
    sizes = {size for block in blocks for linear in block.projections.values() for size in linear.shape}
    ragged = sorted(size for size in sizes if size % _FP8_BLOCK[1])
    if ragged:
        yield (
            f"Some projections are {some(map(str, ragged))} wide, so their last fp8 block is short. vllm-rbln's "
            f"kernels need whole blocks of {_FP8_BLOCK[1]}, and vLLM may refuse this folder too."
        )
    if _has_fp8_experts(contents) and any(size > _FP8_BLOCK[1] for size in ragged):
        yield "On a CPU, transformers takes all blocks to be equal and would misread them: use `rbln_quant.load`."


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
            grids += [Grid(dtype, block_size=(1, size)) for size in GROUP_SIZES]
        return [*grids, Grid("fp8", block_size=_FP8_BLOCK)]

    def rounding_grid(self, dtype: str) -> Grid:
        return Grid(dtype, block_size=_FP8_BLOCK if dtype == "fp8" else None)

    def check_model(self, architecture: Architecture, npu: str | None) -> None:
        if npu and not npu_named(npu).fp8:
            way_out = "drop --layout vllm"
            if architecture.has_experts:
                way_out = "quantized experts need a REBEL NPU, and without --layout vllm they stay in float"
            raise RblnQuantError(f"vllm-rbln refuses its native path on ATOM ({npu}): {way_out}.")

    def npu_obstacle(self, architecture: Architecture, weights: str) -> str | None:
        if architecture.sees_images:
            return "vllm-rbln 0.12.0 has no image encoder on its native path, so such a model needs the default layout"
        return experts_obstacle(architecture, weights)

    def serving_flags(self, architecture: Architecture, scheme: QuantizationConfig) -> list[str]:
        is_fp8_method = architecture.has_experts and scheme.weights == "fp8"
        return ["--kv-cache-dtype", "fp8"] if is_fp8_method and scheme.kv_caches == "fp8" else []

    def notes(self, contents: Contents) -> list[str]:
        architecture, config = contents.architecture, contents.architecture.config
        notes, unloadable = [], loading_obstacle(architecture)
        if obstacle := self.npu_obstacle(architecture, contents.grid.dtype):
            places = (
                "with vLLM on a GPU, or through `rbln_quant.load`"
                if unloadable
                else "in transformers or with vLLM on a GPU"
            )
            notes.append(f"This folder runs only {places}, and not on an NPU: {obstacle}.")
        notes += [*filter(None, [unloadable]), *_ragged_block_notes(contents)]
        if _has_fp8_experts(contents) and contents.scheme.kv_caches == "fp8":
            notes.append("Under quant_method fp8, vLLM uses the KV scales only if it is given --kv-cache-dtype fp8.")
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
        blocks = tuple(math.ceil(size / step) for size, step in zip(shape, _FP8_BLOCK, strict=True))
        keys = replace(keys, scale_shape=blocks)
        if _has_fp8_experts(contents):
            return replace(keys, scales=(f"{name}.weight_scale_inv",))
        return keys

    def config_entries(self, contents: Contents) -> dict[str, Any]:
        grid, ignored = contents.grid, list(contents.in_float)
        if _has_fp8_experts(contents):
            settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": grid.block_size}
            if contents.scheme.kv_caches == "fp8":
                settings["kv_cache_scheme"] = "static"  # as AutoFP8 spells it
            return {"quantization_config": settings | {"ignored_layers": ignored, "modules_to_not_convert": ignored}}
        packed = grid.dtype != "fp8"
        return {"quantization_config": compressed_tensors_config(contents.scheme, grid, ignored, packed=packed)}


VLLM = Vllm(sdk="0.12")
