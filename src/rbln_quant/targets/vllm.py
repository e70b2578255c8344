"""vllm-rbln's native path, and vLLM on GPUs: packed integers, block fp8, and experts in four bits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ..errors import RblnQuantError
from ..families import Architecture, Shape
from ..quant.formats import FP8, INT4, INT8, MXFP4, NVFP4, Grid, NumberFormat
from .base import Contents, Deployment, ProjectionKeys, Target, compressed_tensors_config
from .native import has_own_class, paging, ragged_projections, unsupported_family, unsupported_model, unsupported_width
from .npus import npu_named
from .optimum import OPTIMUM_0_12

# As vllm-rbln budgets a REBEL. Each chiplet holds as many KV heads as the fullest, so a few are copied.
_USED_SHARE, _BUFFERS, _CHIPLETS = 0.93, 2 << 30, 4

# transformers stacks these families' experts as it loads them. For the others it knows only stacks, in float.
_STACKED_ON_LOADING = (
    "qwen2_moe",
    "qwen3_moe",
    "mixtral",
    "minimax_m2",
    "deepseek_v2",
    "deepseek_v3",
    "deepseek_v32",
    "axk2",
)


def unsupported_loading(architecture: Architecture, format: NumberFormat) -> str | None:
    if format == NVFP4:
        return "transformers' from_pretrained cannot read ModelOpt's layout. `rbln_quant.load` gives the model."
    if format == MXFP4:
        return None
    if not architecture.has_experts or architecture.model_type in _STACKED_ON_LOADING:
        return None
    return (
        f"transformers' from_pretrained cannot read quantized experts into a {architecture.class_name}, and would "
        "leave them random. `rbln_quant.load` gives that class with these weights."
    )


GROUP_SIZES = (128, 64)
_FP8_BLOCK = (128, 128)


def _has_fp8_experts(contents: Contents) -> bool:
    """vllm-rbln runs those only under `quant_method: fp8`, not as compressed-tensors."""
    return contents.grid.format == FP8 and contents.architecture.has_experts


def _ragged_block_notes(contents: Contents) -> Iterator[str]:
    """The format lets the last block of a row or column be short, but not every reader does."""
    sizes = {
        size for block in contents.architecture.blocks for each in block.projections.values() for size in each.shape
    }
    if _has_fp8_experts(contents) and any(size > _FP8_BLOCK[1] and size % _FP8_BLOCK[1] for size in sizes):
        yield "On a CPU, transformers takes all blocks to be equal and would misread them: use `rbln_quant.load`."


def _modelopt_mixed(contents: Contents) -> dict[str, Any]:
    """The one spelling in which vllm-rbln reads NVFP4 experts. A linear that it does not list is in float."""
    architecture, layers, ignored = contents.architecture, dict[str, Any](), []
    for index, block in enumerate(architecture.blocks):
        for name in block.projections:
            if name not in block.routed:
                layers[architecture.published_name(architecture.names.in_block(index, name))] = {
                    "quant_algo": "FP8_PB_WO"
                }
        if block.experts is None:
            continue
        # Under the name of their tensors, and under vLLM's for their module.
        for module in dict.fromkeys((block.experts.stacks[0].rpartition(".")[0], block.experts.module)):
            name = architecture.names.in_block(index, module)
            if block.experts.linears[0] in block.projections:
                layers[name] = {"quant_algo": "W4A16_NVFP4", "group_size": contents.grid.group_size}
            else:  # or vLLM would give them the format of a shared expert
                ignored.append(name)
    settings = {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": layers,
        "ignore": ignored,
    }
    if contents.scheme.quantizes_cache:
        return settings | {"kv_cache_scheme": {"type": "float", "num_bits": 8, "dynamic": False}}
    return settings


@dataclass(frozen=True, kw_only=True)
class Vllm(Target):
    layout: ClassVar[str] = "vllm"
    quantizes_activations: ClassVar[bool] = False
    has_ignore_list: ClassVar[bool] = True
    fp8_per_channel: ClassVar[bool] = False
    packs_integers: ClassVar[bool] = True
    keeps_ties: ClassVar[bool] = True
    compiles_itself: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return "--layout vllm"

    @property
    def carrying_grids(self) -> list[Grid]:
        grids = []
        for format in (INT4, INT8):
            grids.append(Grid(format))
            grids += [Grid(format, block_size=(1, size)) for size in GROUP_SIZES]
        return [*grids, Grid(FP8, block_size=_FP8_BLOCK)]

    def rounding_grid(self, format: NumberFormat) -> Grid:
        return Grid(FP8, block_size=_FP8_BLOCK) if format == FP8 else super().rounding_grid(format)

    def lacks_family(self, architecture: Architecture) -> bool:
        return unsupported_family(architecture) is not None

    def check_model(self, architecture: Architecture, npu: str | None) -> None:
        if npu and not npu_named(npu).fp8:
            way_out = "drop --layout vllm, or use a REBEL NPU"
            if architecture.has_experts and not OPTIMUM_0_12.quantizes_experts(architecture):
                way_out = "quantized experts need a REBEL NPU, and without --layout vllm they stay in float"
            if OPTIMUM_0_12.lacks_family(architecture):
                way_out = "use a REBEL NPU, since optimum-rbln lacks this family"
            raise RblnQuantError(f"vllm-rbln refuses its native path on ATOM ({npu}): {way_out}.")

    def keeps_class(self, architecture: Architecture) -> bool:
        return has_own_class(architecture)

    def needs_tie(self, architecture: Architecture) -> bool:
        return architecture.model_type == "gemma2" and not architecture.headless

    def unsupported_on_npu(self, contents: Contents) -> str | None:
        architecture = contents.architecture
        if reason := unsupported_model(architecture, contents.scheme.weight_format):
            return reason
        if self.needs_tie(architecture) and not contents.tied:
            return f"it has a head of its own, for which vLLM's {architecture.class_name} has no place"
        return unsupported_width(contents, self.grid_beside(contents.grid), devices=1)

    def ragged_projections(self, contents: Contents) -> tuple[str, ...]:
        grid = self.grid_beside(contents.grid)
        return ragged_projections(contents.architecture, grid) if grid and contents.architecture.has_experts else ()

    def unsupported_deployment(self, contents: Contents, deployment: Deployment) -> str | None:
        length, context = deployment.max_seq_len, contents.architecture.context
        if length > context:
            return f"vLLM takes no length beyond the model's {context} positions: lower --max-seq-len"
        if reason := unsupported_width(contents, self.grid_beside(contents.grid), deployment.num_devices):
            return f"{reason}: change --num-devices"
        if paging(contents, length) is None:
            return f"no cache block that vllm-rbln takes suits {length} tokens of this model: change --max-seq-len"
        return None

    def usable_memory(self, architecture: Architecture, *, total: int, weights: int, devices: int) -> int:
        on_host = 2 * architecture.vocabulary * architecture.hidden // devices  # the embedding
        left = int(_USED_SHARE * total) - _BUFFERS - (weights - on_host)
        kv_heads = {1 if each.latent else math.ceil(each.kv_heads / devices) for each in architecture.attentions}
        copies = max((_CHIPLETS * math.ceil(heads / _CHIPLETS) / heads for heads in kv_heads), default=1)
        return weights + int(left / copies if left > 0 else left)

    def serving_flags(self, contents: Contents, deployment: Deployment) -> list[str]:
        pages, devices = paging(contents, deployment.max_seq_len), deployment.num_devices
        assert pages
        flags = ["--model-impl", "vllm", "--max-model-len", deployment.max_seq_len, "--block-size", pages.block]
        flags += ["--max-num-batched-tokens", pages.chunk]
        if deployment.batch_size:
            flags += ["--max-num-seqs", deployment.batch_size]
        if any(contents.architecture.windows) and not pages.slides:
            flags.append("--disable-sliding-window")
        if _has_fp8_experts(contents) and contents.scheme.quantizes_cache:
            flags += ["--kv-cache-dtype", "fp8"]
        if devices > 1:
            flags += ["--tensor-parallel-size", devices]
        if devices > 1 and contents.architecture.has_experts:  # so that no block of an expert is split
            flags.append("--enable-expert-parallel")
        return list(map(str, flags))

    def notes(self, contents: Contents) -> list[str]:
        notes = [
            *filter(None, [unsupported_loading(contents.architecture, contents.grid.format)]),
            *_ragged_block_notes(contents),
        ]
        if _has_fp8_experts(contents) and contents.scheme.quantizes_cache:
            notes.append("Under quant_method fp8, vLLM uses the KV scales only if it is given --kv-cache-dtype fp8.")
        if contents.grid.has_integer_groups:
            notes.append(
                "The vendor's own tests expect groups not to compile on REBEL, and their kernel fails on more than one "
                "device. `rbln-quant selftest` shows whether your SDK compiles them; one scale for each row does."
            )
        return notes

    def projection_keys(self, contents: Contents, name: str, shape: Shape, grid: Grid) -> ProjectionKeys:
        keys = super().projection_keys(contents, name, shape, grid)
        if not grid.format.is_float:
            return replace(keys, codes=f"{name}.weight_packed", unpacked_shape=f"{name}.weight_shape")
        if grid.format == NVFP4:
            return replace(keys, outer_scale=f"{name}.weight_scale_2")
        rows, columns = (math.ceil(size / step) for size, step in zip(shape, _FP8_BLOCK, strict=True))
        keys = replace(keys, scale_shape=(rows, 1, columns, 1) if contents.grid.format == NVFP4 else (rows, columns))
        if _has_fp8_experts(contents):
            return replace(keys, scales=(f"{name}.weight_scale_inv",))
        return keys

    def config_entries(self, contents: Contents) -> dict[str, Any]:
        grid, ignored = contents.grid, list(contents.in_float)
        if grid.format == NVFP4:
            return {"quantization_config": _modelopt_mixed(contents)}
        if grid.format == MXFP4:
            return super().config_entries(contents)
        if _has_fp8_experts(contents):
            settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": grid.block_size}
            if contents.scheme.quantizes_cache:
                settings["kv_cache_scheme"] = "static"  # as AutoFP8 spells it
            return {"quantization_config": settings | {"ignored_layers": ignored, "modules_to_not_convert": ignored}}
        packed = not grid.format.is_float
        return {"quantization_config": compressed_tensors_config(contents.scheme, grid, ignored, packed=packed)}


VLLM = Vllm(sdk="0.12")
