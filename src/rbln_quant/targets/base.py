"""What a runtime is asked. The answers given here are those of compressed-tensors, which two of them read."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from ..families import Architecture, Shape
from ..quant.formats import FORMATS, MXFP4, Grid, NumberFormat
from .scheme import QuantizationConfig

_BESIDE_MXFP4 = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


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


@dataclass(frozen=True)
class Contents:
    """What an output holds, as far as a target's spelling depends on it."""

    architecture: Architecture  # in which the projections that stay in float are marked so
    scheme: QuantizationConfig
    grid: Grid
    in_float: tuple[str, ...] = ()  # the linears that are not quantized, by their full names
    tied: bool = False  # the head is the embedding, and is not stored


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """The sizes that a model is served at."""

    max_seq_len: int
    num_devices: int = 1
    batch_size: int | None = None


@dataclass(frozen=True)
class Fold:
    """Static input scales that a runtime would mishandle move into what feeds the linears."""

    only_with_bias: bool
    fault: str  # what the runtime does with them


@dataclass(frozen=True)
class ProjectionKeys:
    """The tensors of one quantized projection."""

    codes: str
    scales: tuple[str, ...]  # each holds the same values
    scale_shape: Shape
    input_scale: str
    unpacked_shape: str | None = None  # only beside codes that are packed into words
    outer_scale: str | None = None


@dataclass(frozen=True, kw_only=True)
class Target(ABC):
    sdk: str  # as --sdk names it

    layout: ClassVar[str]  # as --layout names it
    quantizes_activations: ClassVar[bool] = True
    pads_heads: ClassVar[bool] = False  # whether devices may share the query heads unevenly
    has_ignore_list: ClassVar[bool] = False  # whether a producer's float projections stay so unasked
    fp8_per_channel: ClassVar[bool] = True
    packs_integers: ClassVar[bool] = False
    float_dtype: ClassVar[str | None] = None  # of every float matrix; None for the source's
    scalar_shape: ClassVar[Shape] = (1,)
    keeps_ties: ClassVar[bool] = False  # whether a head that is the embedding need not be stored
    compiles_itself: ClassVar[bool] = False  # then a folder is served as it is, and `compile` cannot take it

    @property
    def name(self) -> str:
        return f"SDK {self.sdk}"

    @property
    @abstractmethod
    def carrying_grids(self) -> list[Grid]:
        """The grids to prefer, in order, if one of them holds all of a source's codes as they are."""

    def rounding_grid(self, format: NumberFormat) -> Grid:
        """The grid that weights of this format are rounded to."""
        return Grid(format, block_size=(1, format.group_scales.size) if format.group_scales else None)

    @abstractmethod
    def check_model(self, architecture: Architecture, npu: str | None) -> None:
        """Refuse a model or an NPU that this runtime cannot run, whatever the scheme."""

    def quantizes_experts(self, architecture: Architecture) -> bool:
        return True

    def lacks_family(self, architecture: Architecture) -> bool:
        """Whether it has no class for this family, whatever the model's settings."""
        return False

    def unsupported_weights(self, architecture: Architecture, format: NumberFormat | None) -> str | None:
        """Why this runtime cannot take the model in this format, or in float, with a way out."""
        name, is_gpt_oss = architecture.class_name, architecture.model_type == "gpt_oss"
        if is_gpt_oss and format != MXFP4:
            return f"The RBLN runtimes read the experts of {name} only as MXFP4: quantize it with --weights mxfp4."
        if format and format.for_experts and not architecture.has_experts:
            return f"{format} is for routed experts, and {name} has none: use --weights int4."
        if format == MXFP4 and not is_gpt_oss:
            return f"The RBLN runtimes read MXFP4 only for GPT-OSS, not for {name}: use --weights nvfp4."
        return None

    def grid_beside(self, grid: Grid) -> Grid | None:
        """That of the other projections, if routed experts have this one. None leaves them in float."""
        if not grid.format.for_experts:
            return grid
        return self.rounding_grid(grid.format.beside) if grid.format.beside else None

    def unsupported_scheme(self, scheme: QuantizationConfig) -> str | None:
        """Why this runtime cannot run the scheme, with a way out."""
        return None

    def unsupported_dynamic_inputs(self, architecture: Architecture) -> str | None:
        """Why integer inputs cannot have a scale for each token."""
        return None

    def fold(self, scheme: QuantizationConfig, architecture: Architecture) -> Fold | None:
        return None

    def unsupported_float(self, architecture: Architecture) -> str | None:
        """Why no projection can stay in float, with a way out."""
        return None

    def unsupported_cache(self, architecture: Architecture, weights: str) -> str | None:
        """Why there can be no fp8 KV cache."""
        if any(architecture.windows):
            return "the model has a sliding window, with which the SDK cannot keep an fp8 cache"
        if any(attention.latent for attention in architecture.attentions):
            return "no runtime takes scales for the cache of latent attention"
        return None

    def keeps_class(self, architecture: Architecture) -> bool:
        """Whether a family that others need relabelled is written under its own class."""
        return False

    def takes(self, architecture: Architecture) -> Architecture:
        """The model as this runtime is given it. Routed experts are projections only if it can quantize them."""
        if architecture.has_experts and not self.quantizes_experts(architecture):
            return architecture.with_float_experts()
        return architecture.with_own_class() if self.keeps_class(architecture) else architecture

    def needs_tie(self, architecture: Architecture) -> bool:
        """Whether this runtime's class has no head but the embedding."""
        return False

    def unsupported_on_npu(self, contents: Contents) -> str | None:
        """Why the output runs on no NPU, at any size."""
        return None

    def ragged_projections(self, contents: Contents) -> tuple[str, ...]:
        """Those beside the experts that would be served only in float, as patterns for --keep-float."""
        return ()

    def unsupported_deployment(self, contents: Contents, deployment: Deployment) -> str | None:
        """Why it cannot be served at these sizes, with a way out. The rules of `compile` hold those of the SDK."""
        return None

    def serving_obstacle(self, class_name: str) -> str | None:
        """Why `vllm serve` would not take a model that does run on an NPU."""
        return None

    def serving_flags(self, contents: Contents, deployment: Deployment) -> list[str]:
        """What `vllm serve` must be told, where there is no reason. A compiled folder tells it everything."""
        return []

    def route_name(self, architecture: Architecture) -> str | None:
        """The SDK's call by which `compile` hands the model over, if it does."""
        return None

    def notes(self, contents: Contents) -> list[str]:
        return []

    def usable_memory(self, architecture: Architecture, *, total: int, weights: int, devices: int) -> int:
        """Of a device's `total`, the most that its `weights` and one copy of its cache may take together."""
        return total

    def layer_bytes(self, architecture: Architecture, format: NumberFormat | None) -> int:
        """What the blocks that are run take on the devices, with floats at 16 bits."""
        blocks = architecture.blocks[: architecture.layers]
        routed, projections, rest = map(sum, zip(*(block.sizes for block in blocks), strict=True))
        of_experts = format if self.quantizes_experts(architecture) else None
        of_others = format.beside if format and format.for_experts else format
        parts = ((routed, of_experts), (projections, of_others), (rest, None))
        return int(sum(values * (each.bits_with_scales if each else 16) for values, each in parts)) // 8

    def projection_keys(self, contents: Contents, name: str, shape: Shape, grid: Grid) -> ProjectionKeys:
        rows, columns = shape
        scale_shape: Shape = (rows, 1)
        if grid.per_tensor:
            scale_shape = ()
        elif grid.block_size:
            scale_shape = (math.ceil(rows / grid.block_size[0]), columns // grid.block_size[1])
        return ProjectionKeys(
            codes=f"{name}.weight",
            scales=(f"{name}.weight_scale",),
            scale_shape=scale_shape,
            input_scale=f"{name}.input_scale",
        )

    def cache_keys(self, attention: str) -> tuple[str, str]:
        """The names of an attention module's K and V scales."""
        return f"{attention}.k_scale", f"{attention}.v_scale"

    def config_entries(self, contents: Contents) -> dict[str, Any]:
        """What config.json needs beside the float model's settings. A nested config gets only what it lacks."""
        if contents.grid.format == MXFP4:
            return {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": _BESIDE_MXFP4}}
        return {"quantization_config": compressed_tensors_config(contents.scheme, contents.grid, contents.in_float)}
