"""AMD Quark, in its own config dialect and in its `custom_mode="fp8"` one."""

from fnmatch import fnmatchcase
from typing import Any, ClassVar

from ...families import Shape
from ..checkpoint import Checkpoint
from ..header import FLOAT_DTYPES
from ..stored import (
    Field,
    Inputs,
    Module,
    Storage,
    byte_storage,
    e2m1_storage,
    expect,
    group_block,
    square_block,
    with_zero_point,
)
from .base import Producer

_DTYPES = {"fp8_e4m3": "fp8", "fp8_e5m2": "e5m2", "fp4": "e2m1", "uint4": "int4"}


class Quark(Producer):
    format = "quark"
    name = "Quark"
    methods = ("quark",)
    kv_spellings: ClassVar[dict[str, str]] = {"k_proj.output_scale": "k", "v_proj.output_scale": "v"}
    unused = ("q_proj.output_scale", "prob_output_scale", "output_zero_point")

    @classmethod
    def from_config(cls, settings: dict[str, Any], checkpoint: Checkpoint) -> Producer | None:
        method = settings.get("quant_method")
        return cls(settings) if method == "quark" or (method == "fp8" and "export" in settings) else None

    @classmethod
    def claims(cls, tensor: str) -> bool:
        return tensor.endswith((".kv_scale", ".kv_scales", ".output_scale"))

    def _spec(self, module: Module, role: str) -> dict[str, Any]:
        """The settings for a module's `weight` or `input_tensors`: by name, then by type, then the global ones."""
        by_name = self.settings.get("layer_quant_config") or {}
        entries = [entry for pattern, entry in by_name.items() if fnmatchcase(module.name, pattern)]
        entries += [(self.settings.get("layer_type_quant_config") or {}).get("Linear")]
        entry = next((entry for entry in entries if entry), self.settings.get("global_quant_config") or {})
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
        method = (self.settings.get("export") or {}).get("pack_method")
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
            return Inputs("fp8", dynamic=scheme == "dynamic")
        spec = self._spec(module, "input_tensors")
        if not spec:
            return None
        kind = "asymmetric " if spec.get("symmetric") is False else ""
        return Inputs(kind + _DTYPES.get(spec["dtype"], spec["dtype"]), bool(spec.get("is_dynamic")))

    def kv_dtype(self) -> str | None:
        for key in ("kv_cache_quant_config", "layer_quant_config"):
            for entry in (self.settings.get(key) or {}).values():
                if spec := entry.get("output_tensors"):
                    return _DTYPES.get(spec["dtype"], spec["dtype"])
        return "fp8" if self.settings.get("kv_cache_scheme") else None

    def kv_before_rope(self) -> bool:
        return not self.settings.get("kv_cache_post_rope")
