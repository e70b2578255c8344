"""NVIDIA ModelOpt (TensorRT Model Optimizer)."""

from typing import Any

from ...errors import RblnQuantError
from ..checkpoint import Checkpoint
from ..stored import (
    Field,
    Inputs,
    Module,
    Storage,
    block_of,
    byte_storage,
    e2m1_storage,
    expect,
    group_block,
)
from .base import Producer

_SETTINGS = "hf_quant_config.json"

# quant_algo: the weights' number format, and the activations.
_ALGORITHMS = {
    "FP8": ("fp8", Inputs("fp8")),
    "FP8_PER_CHANNEL_PER_TOKEN": ("fp8", Inputs("fp8", dynamic=True)),
    "FP8_PB_WO": ("fp8", None),
    "W8A8_SQ_PER_CHANNEL": ("int8", Inputs("int8")),
    "W8A16": ("int8", None),
    "W4A16_AWQ": ("int4", None),
    "W4A16_NVFP4": ("e2m1", None),
    "NVFP4": ("e2m1", Inputs("fp4")),
    "NVFP4_AWQ": ("e2m1", Inputs("fp4")),
}


class ModelOpt(Producer):
    format = "tensorrt"
    name = "ModelOpt"
    methods = ("modelopt", "modelopt_fp4", "modelopt_mixed")
    settings_files = (_SETTINGS,)
    unused = ("q_proj.q_scale",)

    @classmethod
    def from_config(cls, settings: dict[str, Any], checkpoint: Checkpoint) -> Producer | None:
        method = settings.get("quant_method")
        if method is not None and method not in cls.methods:
            return None
        side = checkpoint.folder.json(_SETTINGS) if checkpoint.folder.exists(_SETTINGS) else {}
        inline, side = settings.get("quantization", settings), side.get("quantization", side)
        if len({source["quant_algo"] for source in (inline, side) if source.get("quant_algo")}) > 1:
            raise RblnQuantError(f"config.json and {_SETTINGS} disagree on quant_algo. Remove the stale one.")
        merged = inline | side
        return cls(merged) if method or "quant_algo" in merged else None

    @classmethod
    def claims(cls, tensor: str) -> bool:
        return tensor.endswith((".k_proj.k_scale", ".weight_scale_2"))

    def _entry(self, module: Module) -> dict[str, Any]:
        if self.settings.get("quant_algo") == "MIXED_PRECISION":
            return (self.settings.get("quantized_layers") or {}).get(module.name, {})
        return self.settings

    def _algorithm(self, module: Module) -> tuple[str | None, Inputs | None]:
        name = self._entry(module).get("quant_algo")
        if name is None:
            return None, None
        if name.upper() not in _ALGORITHMS:
            raise self.unsupported(f"quant_algo {name}")
        return _ALGORITHMS[name.upper()]

    def storage(self, module: Module) -> Storage:
        (rows, columns), (dtype, _) = module.shape, self._algorithm(module)
        weight = module.peek("weight")
        if dtype == "e2m1" or (dtype is None and module.peek("weight_scale_2")):
            return e2m1_storage(module, module.need("weight"), module.need("weight_scale_2"))
        if dtype == "int4" or (dtype is None and weight and weight.dtype == "U8"):
            weight = expect(module.need("weight"), (rows // 2, columns), ["U8"])
            scale, size = module.scale_of(weight), self._entry(module).get("group_size")
            block = block_of(scale, module.shape, group_block(size, module.shape) if size else None)
            return Storage(module.shape, Field(weight, packed_along="out"), "int4", Field(scale), block)
        return byte_storage(module, dtype, None)

    def inputs(self, module: Module) -> Inputs | None:
        return self._algorithm(module)[1]

    def kv_dtype(self) -> str | None:
        declared = self.settings.get("kv_cache_quant_algo") or self.settings.get("kv_cache_scheme")
        if isinstance(declared, dict):
            kind = "fp" if declared.get("type") == "float" else "int"
            return f"{kind}{declared.get('num_bits')}"
        return declared.lower() if declared else None
