"""AMD Quark, in its own config dialect and in its `custom_mode="fp8"` one."""

from fnmatch import fnmatchcase
from typing import Any, ClassVar

from ...errors import RblnQuantError
from ...families import Shape
from ..checkpoint import CONFIG, Checkpoint
from ..header import FLOAT_DTYPES
from ..storage import Field, Inputs, Module, Storage, expect
from .base import Producer, byte_storage, e2m1_storage, group_block, square_block, with_zero_point
from .settings import RUN_TIME_TRANSFORM, Keys

_DTYPES = {"fp8_e4m3": "fp8", "fp8_e5m2": "e5m2", "fp4": "e2m1", "uint4": "int4"}

# Quark 0.8 to 0.13.
_SPEC = Keys(
    read=("dtype", "qscheme", "ch_axis", "group_size", "block_size", "symmetric", "is_dynamic"),
    inert=("observer_cls", "scale_type", "scale_calculation_mode", "enable_buffer_reuse", "max_input_numel"),
)
_WEIGHT = _SPEC | Keys(
    inert=("round_method",),
    only={
        "is_dynamic": (),
        "is_scale_quant": (),
        "mx_element_dtype": (),
        "scale_format": ("float32", "e8m0"),
        "zero_point_type": ("int32",),
    },
    weights=True,
)
_ACTIVATION = _SPEC | Keys(
    inert=("mx_element_dtype", "scale_format", "zero_point_type", "is_scale_quant"),
    dropped={"round_method": ("half_even", "round")},
)
_ENTRY = Keys(
    inert=("target_device",),
    only={"bias": ()},
    dropped={"output_tensors": ()},
    nested={"weight": _WEIGHT, "input_tensors": _ACTIVATION},
)
_KV_ENTRY = _ENTRY | Keys(nested={"output_tensors": _ACTIVATION})
EXPORT = Keys(
    inert=("kv_cache_group", "min_kv_scale", "weight_merge_groups"),
    only={"pack_method": ("order", "reorder"), "weight_format": ("real_quantized",)},
    weights=True,
)
# These only choose the codes, or fold their factors into the weights.
_CALIBRATION_ALGORITHMS = ("awq", "gptq", "gptaq", "qronos", "smooth", "autosmoothquant", "autoround")
_ONLINE_ROTATIONS = ("r3", "r4", "online_r1_rotation")
_ROTATION = Keys(
    read=("name",),
    inert=(
        *("r1", "r2", "scaling_layers", "rotation_size", "random", "random_r1", "random_r2", "backbone", "v_proj"),
        *("o_proj", "model_decoder_layers", "self_attn", "mlp", "trainable", "train_smooth", "smooth_positions"),
    ),
    only=dict.fromkeys(_ONLINE_ROTATIONS, ()),
    reasons=dict.fromkeys(_ONLINE_ROTATIONS, RUN_TIME_TRANSFORM),
    nested={
        "online_config": Keys(
            inert=("shared_parallel",),
            only={"online_rotation_layers": (), "use_input_prescale": ()},
            reasons={"online_rotation_layers": RUN_TIME_TRANSFORM},
            weights=True,
        )
    },
    weights=True,
)


def _algorithm_keys(_: str, algorithm: dict[str, Any]) -> Keys:
    if algorithm.get("name") == "rotation":
        return _ROTATION
    if "name" not in algorithm:
        return Keys(weights=True)
    return Keys(inert=tuple(key for key in algorithm if key != "name"), only={"name": _CALIBRATION_ALGORITHMS})


def _is_cached(pattern: str) -> bool:
    """Whether a rule is for K or V, whose quantized output is the KV cache."""
    return any(name in pattern for name in ("k_proj", "v_proj"))


def _entry_keys(pattern: str, _: dict[str, Any]) -> Keys:
    return _KV_ENTRY if _is_cached(pattern) else _ENTRY


def _activation_dtype(spec: dict[str, Any]) -> str:
    kind = "asymmetric " if spec.get("symmetric") is False else ""
    return kind + _DTYPES.get(spec["dtype"], spec["dtype"])


def _matches(pattern: str, module: Module) -> bool:
    return any(fnmatchcase(name, pattern) for name in module.names)


def _meaning(spec: object) -> object:
    return {key: spec.get(key) for key in _SPEC.read} if isinstance(spec, dict) else spec


def pack_method(settings: dict[str, Any]) -> str | None:
    """How nibbles are ordered in a word. The AWQ export says it twice."""
    outer, inner = settings.get("pack_method"), (settings.get("export") or {}).get("pack_method")
    if outer and inner and outer != inner:
        raise RblnQuantError(
            f"{CONFIG} sets pack_method to {outer!r} and export.pack_method to {inner!r}. Remove the stale one."
        )
    method = outer or inner
    return method.lower() if method else None


class Quark(Producer):
    format = "quark"
    name = "Quark"
    methods = ("quark",)
    kv_spellings: ClassVar[dict[str, str]] = {"k_proj.output_scale": "k", "v_proj.output_scale": "v"}
    unused = ("_proj.output_scale", "prob_output_scale", "output_zero_point")
    keys = Keys(
        read=("quant_method", "exclude", "kv_cache_post_rope", "kv_cache_scheme", "weight_block_size"),
        inert=("version", "quant_mode", "ignored_layers", "modules_to_not_convert"),
        only={"activation_scheme": ("static", "dynamic"), "pack_method": ("order", "reorder")},
        dropped={"softmax_quant_spec": ()},
        nested={
            "global_quant_config": _ENTRY,
            "layer_type_quant_config": Keys(each=_ENTRY),
            "layer_quant_config": Keys(each=Keys(choose=_entry_keys)),
            "kv_cache_quant_config": Keys(each=_KV_ENTRY),
            "algo_config": Keys(choose=_algorithm_keys),
            "export": EXPORT,
        },
    )

    @classmethod
    def from_config(cls, settings: dict[str, Any], checkpoint: Checkpoint) -> Producer | None:
        method = settings.get("quant_method")
        if method == "quark" or (method == "fp8" and "export" in settings):
            return cls(settings, {CONFIG: settings})
        return None

    @classmethod
    def claims(cls, tensor: str) -> bool:
        return tensor.endswith((".kv_scale", ".kv_scales", ".output_scale"))

    def _entry(self, module: Module, role: str) -> dict[str, Any]:
        """An exclusion beats an exact name, then come patterns, the type and the global entry. Entries never merge."""
        if any(_matches(pattern, module) for pattern in self.settings.get("exclude") or []):
            return {}
        by_name = {pattern: entry for pattern, entry in self.rules("layer_quant_config").items() if entry}
        if name := module.rule_in(by_name):
            return by_name[name]
        outcomes = {
            pattern: _meaning(entry.get(role)) for pattern, entry in by_name.items() if _matches(pattern, module)
        }
        if pattern := self.first_match("layer_quant_config", module, outcomes):
            return by_name[pattern]
        if entry := (self.settings.get("layer_type_quant_config") or {}).get(module.kind):
            return entry
        if module.kind == "Embedding":
            return {}
        return self.settings.get("global_quant_config") or {}

    def _spec(self, module: Module, role: str) -> dict[str, Any]:
        """The settings for a module's `weight` or `input_tensors`."""
        entry = self._entry(module, role)
        if isinstance(spec := entry.get(role) or {}, list):
            raise self.unsupported(f"two-stage quantization for {module.name}")
        return spec

    def _block(self, spec: dict[str, Any], shape: Shape) -> Shape | None:
        match spec.get("qscheme"):
            case None:
                size = self.settings.get("weight_block_size")
                return square_block(size) if size else None
            case "per_tensor":
                return shape
            case "per_channel" if spec.get("ch_axis", 0) in (0, -2):
                return (1, shape[1])
            case "per_group" if spec.get("ch_axis", -1) in (1, -1):
                return group_block(spec.get("group_size"), shape)
            case "per_block":
                return square_block(spec.get("block_size"))
        raise self.unsupported(f"{spec['qscheme']} weight scales along axis {spec.get('ch_axis')}")

    def storage(self, module: Module) -> Storage:
        spec = self._spec(module, "weight")
        dtype = spec.get("dtype")
        block, symmetric = self._block(spec, module.shape), spec.get("symmetric") is not False
        if spec.get("scale_format") == "e8m0" and dtype != "fp4":
            raise self.unsupported(f"the scale_format e8m0 for {dtype} weights")
        if dtype in ("int4", "uint4"):
            if spec.get("qscheme") != "per_group" or block is None:
                raise self.unsupported(f"{dtype} weights that are not in groups")
            return self._packed(module, block, unsigned=dtype == "uint4", symmetric=symmetric and dtype == "int4")
        if dtype == "fp4":
            return e2m1_storage(module, module.need("weight"), None)
        if dtype not in (None, "int8", "fp8_e4m3", "fp8_e5m2") or (dtype == "int8" and spec["qscheme"] == "per_group"):
            raise self.unsupported(f"{spec.get('qscheme')} {dtype} weights")
        storage = byte_storage(module, dtype and ("int8" if dtype == "int8" else "fp8"), block, "weight_scale_inv")
        return with_zero_point(storage, module.take("weight_zero_point"), symmetric if spec else None)

    def _packed(self, module: Module, block: Shape, unsigned: bool, symmetric: bool) -> Storage:
        method = pack_method(self.settings)
        if method not in ("order", "reorder"):
            raise self.unsupported(f"export.pack_method {method!r}")
        rows, columns = module.shape
        groups, words = -(-columns // block[1]), -(-rows // 8)

        def field(name: str, length: int) -> Field:
            tensor = expect(module.need(name), (length, words), ["I32"])
            return Field(tensor, True, "out", interleaved=method == "reorder", unsigned=unsigned)

        codes = field("weight", columns)
        scale = Field(expect(module.scale_of(codes.tensor), (groups, rows), FLOAT_DTYPES), transposed=True)
        zero = field("weight_zero_point", groups) if module.peek("weight_zero_point") or not symmetric else None
        return Storage(module.shape, codes, "int4", scale, block, zero, symmetric)

    def inputs(self, module: Module) -> Inputs | None:
        if scheme := self.settings.get("activation_scheme"):
            return Inputs("fp8", dynamic=scheme.lower() == "dynamic")
        spec = self._spec(module, "input_tensors")
        if not spec:
            return None
        return Inputs(_activation_dtype(spec), bool(spec.get("is_dynamic")))

    def kv_dtype(self) -> str | None:
        entries = list((self.settings.get("kv_cache_quant_config") or {}).values())
        entries += [entry for pattern, entry in self.rules("layer_quant_config").items() if _is_cached(pattern)]
        entries = entries or [self.settings.get("global_quant_config")]
        specs = [entry["output_tensors"] for entry in entries if entry and entry.get("output_tensors")]
        if specs:
            return " and ".join(sorted({_activation_dtype(spec) for spec in specs}))
        return "fp8" if self.settings.get("kv_cache_scheme") else None

    def kv_before_rope(self) -> bool:
        return not self.settings.get("kv_cache_post_rope")
