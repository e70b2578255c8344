"""llm-compressor's compressed-tensors. Also reads checkpoints that have scales but no quantization config."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

from ...errors import RblnQuantError
from ...families import Shape
from ..checkpoint import CONFIG
from ..header import TensorInfo
from ..storage import Field, Inputs, Module, Storage, contradiction, expect
from .base import (
    AUTOROUND_FILE,
    Producer,
    block_of,
    byte_storage,
    e2m1_storage,
    group_block,
    square_block,
    with_zero_point,
)
from .settings import AUTOROUND, RUN_TIME_TRANSFORM, Keys, lower, refusal, stated

# compressed-tensors 0.3 to 0.21.
_FORMATS = (
    *("dense", "fakequant", "mixed-precision", "int-quantized", "float-quantized", "naive-quantized"),
    *("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)
_ARGUMENTS = Keys(
    read=("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic", "actorder"),
    inert=("observer", "observer_kwargs", "zp_dtype", "scale_dtype"),
)
_WEIGHTS = _ARGUMENTS | Keys(
    only={
        "type": ("int", "float"),
        "dynamic": (),
        "actorder": ("weight", "static", "group", "dynamic", True),
        "sub_block_structure": (),
        "scale_block_structure": (),
    },
    weights=True,
)
_GROUP = Keys(
    read=("targets",),
    only={"format": _FORMATS},
    dropped={"output_activations": ()},
    nested={"weights": _WEIGHTS, "input_activations": _ARGUMENTS},
)
_SPARSITY = Keys(
    inert=("targets", "ignore", "global_sparsity", "sparsity_structure", "registry_requires_subclass"),
    only={"format": ("dense",)},
    reasons={"format": "a sparse layout that cannot be read"},
)
# A transform at a weight is folded into it, unless it is still being trained.
_TRANSFORM_USE = Keys(
    inert=("targets", "inverse", "ignore"),
    only={"location": ("weight_input", "weight_output")},
    reasons={"location": RUN_TIME_TRANSFORM},
    weights=True,
)
_TRANSFORM = Keys(
    inert=("type", "randomize", "head_dim", "precision"),
    only={"requires_grad": ()},
    nested={"apply": _TRANSFORM_USE},
    weights=True,
)

# A group may be a preset's name with a list of targets.
_FP8, _INT8 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 8}
_INT4_GROUPS = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
_W8A8 = {"weights": _INT8 | {"strategy": "channel"}, "input_activations": _INT8 | {"dynamic": True}}
_PRESETS: dict[str, dict[str, Any]] = {
    "UNQUANTIZED": {},
    "FP8": {"weights": _FP8 | {"strategy": "tensor"}, "input_activations": _FP8},
    "FP8_DYNAMIC": {"weights": _FP8 | {"strategy": "channel"}, "input_activations": _FP8 | {"dynamic": True}},
    "FP8_BLOCK": {
        "weights": _FP8 | {"strategy": "block", "block_structure": [128, 128]},
        "input_activations": _FP8 | {"dynamic": True},
    },
    "W8A8": _W8A8,
    "INT8": _W8A8,
    "W8A16": {"weights": _INT8},  # per channel or in groups, depending on the release; the scale's shape tells
    "W4A16": {"weights": _INT4_GROUPS},
    "W4A16_ASYM": {"weights": _INT4_GROUPS | {"symmetric": False}},
}


def _dtype(spec: dict[str, Any]) -> str:
    return f"{'fp' if lower(spec.get('type')) == 'float' else 'int'}{spec.get('num_bits', 8)}"


def _activation_dtype(spec: dict[str, Any]) -> str:
    kind = "" if spec.get("symmetric", True) else "asymmetric "
    return kind + _dtype(spec)


class _Targets:
    """Names, patterns after `re:`, and classes. A list may hold a name for each of thousands of experts."""

    def __init__(self, targets: Iterable[str]) -> None:
        self._plain = frozenset(targets)
        self._patterns = sorted(target for target in self._plain if target.startswith("re:"))

    def first_for(self, module: Module) -> str | None:
        """As in the library: a name comes before patterns, in alphabetical order, and those before classes."""
        patterns = (pattern for pattern in self._patterns if module.matches(pattern[3:]))
        candidates = itertools.chain(module.names, patterns, sorted((module.kind, "Module")))
        return next((target for target in candidates if target in self._plain), None)


class CompressedTensors(Producer):
    name = "compressed-tensors"
    methods = ("compressed-tensors", "compressed_tensors", "sparseml")
    settings_files = (AUTOROUND_FILE,)
    unused = (
        *("input_global_scale", "q_scale", "q_zero_point", "k_zero_point", "v_zero_point"),
        *("_proj.output_scale", "_proj.output_zero_point"),
    )
    keys = AUTOROUND | Keys(
        read=("quant_method", "ignore"),
        inert=(
            *("version", "global_compression_ratio", "quantization_status"),
            *("run_compressed", "dequantize", "use_optimized_inference"),  # transformers' options for loading
        ),
        only={"format": _FORMATS, "moe_sparsity_config": (), "fp8_dtype_flavor": ("float8_e4m3fn", "float8_e4m3fnuz")},
        dropped={"attention_input_activations": ()},
        nested={
            "config_groups": Keys(each=_GROUP),
            "kv_cache_scheme": _ARGUMENTS,
            "sparsity_config": _SPARSITY,
            "transform_config": Keys(nested={"config_groups": Keys(each=_TRANSFORM)}, weights=True),
        },
    )

    @cached_property
    def _ignored(self) -> _Targets:
        return _Targets(self.settings.get("ignore") or [])

    @cached_property
    def _targeted(self) -> _Targets:
        return _Targets(self._groups_by_target)

    @cached_property
    def _groups_by_target(self) -> dict[str, dict[str, Any]]:
        groups: dict[str, dict[str, Any]] = {}
        for name, group in (self.settings.get("config_groups") or {}).items():
            if isinstance(group, list):
                if name.upper() not in _PRESETS:
                    raise refusal(stated(CONFIG, f"config_groups.{name}", group), "a preset that cannot be read")
                groups |= dict.fromkeys(group, _PRESETS[name.upper()])
            else:
                groups |= dict.fromkeys(group.get("targets") or [], group)  # the last group wins a repeated target
        return groups

    def _group(self, module: Module) -> dict[str, Any]:
        if self._ignored.first_for(module):
            return {}
        groups = self._groups_by_target
        return groups.get(module.rule_in(groups) or self._targeted.first_for(module) or "", {})

    def _block(self, spec: dict[str, Any], shape: Shape) -> Shape | None:
        match lower(spec.get("strategy")):
            case None:
                return group_block(spec["group_size"], shape) if spec.get("group_size") else None
            case "tensor":
                return shape
            case "channel":
                return (1, shape[1])
            case "group" | "tensor_group":
                return group_block(spec.get("group_size"), shape)
            case "block":
                return square_block(spec.get("block_structure"))
        raise self.unsupported(f"the weight strategy {spec['strategy']}")

    def storage(self, module: Module) -> Storage:
        if module.peek("qweight") and not self.settings:
            raise RblnQuantError(
                f"{module.name}.qweight is GPTQ or AWQ, whose zero points and packing order only the quantization "
                "config tells. Restore quantization_config in config.json."
            )
        spec = self._group(module).get("weights") or {}
        dtype, block = _dtype(spec) if spec else None, self._block(spec, module.shape)
        symmetric = spec.get("symmetric", True) if spec else None
        packed = module.take("weight_packed")
        if packed is None:
            if dtype not in (None, "fp8", "int8", "int4"):
                raise self.unsupported(f"unpacked {dtype} weights")
            storage = byte_storage(module, dtype, block, "weight_scale_inv")
            storage = with_zero_point(storage, module.take("weight_zero_point"), symmetric)
        elif dtype == "fp4" or (dtype is None and packed.dtype == "U8"):
            scale = module.peek("weight_scale")
            nvfp4 = scale is not None and scale.dtype == "F8_E4M3"
            storage = e2m1_storage(module, packed, module.need("weight_global_scale") if nvfp4 else None, divides=True)
        else:
            storage = self._packed(module, packed, dtype, block, symmetric)

        reordered = lower(spec.get("actorder")) in ("group", "dynamic", True)
        index = module.need("weight_g_idx") if reordered else module.take("weight_g_idx")
        index = index and expect(index, module.shape[1:], ["I32", "I64"])
        return replace(storage, group_index=index, reordered=bool(index), recorded_shape=module.take("weight_shape"))

    def _packed(
        self, module: Module, packed: TensorInfo, dtype: str | None, block: Shape | None, symmetric: bool | None
    ) -> Storage:
        rows, columns = module.shape
        dtype = dtype or ("int8" if packed.count * 4 >= rows * columns else "int4")
        if dtype not in ("int2", "int4", "int8"):
            raise self.unsupported(f"packed {dtype} weights")
        per_word = 32 // int(dtype[3:])
        codes = Field(expect(packed, (rows, -(-columns // per_word)), ["I32"]), packed_along="in", unsigned=True)
        scale = module.scale_of(packed)
        storage = Storage(module.shape, codes, dtype, Field(scale), block_of(scale, module.shape, block))
        zero = module.need("weight_zero_point") if symmetric is False else module.take("weight_zero_point")
        if zero is None or zero.dtype == "I8":  # older releases did not pack zero points
            return with_zero_point(storage, zero, symmetric)
        if storage.block_size[0] != 1:
            raise contradiction(zero, "one zero point for the tensor")
        expect(zero, (-(-rows // per_word), storage.scale_shape[1]), ["I32"])
        return replace(storage, zero=Field(zero, packed_along="out", unsigned=True), symmetric=bool(symmetric))

    def inputs(self, module: Module) -> Inputs | None:
        spec = self._group(module).get("input_activations")
        if not spec:
            return None
        return Inputs(_activation_dtype(spec), bool(spec.get("dynamic")))

    def kv_dtype(self) -> str | None:
        spec = self.settings.get("kv_cache_scheme")
        return _activation_dtype(spec) if spec else None
