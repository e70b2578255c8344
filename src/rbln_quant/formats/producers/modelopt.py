"""NVIDIA ModelOpt (TensorRT Model Optimizer)."""

from typing import Any

from ...errors import RblnQuantError
from ..checkpoint import CONFIG, Checkpoint
from ..storage import Field, Inputs, Module, Storage, expect
from .base import Producer, block_of, byte_storage, e2m1_storage, group_block, square_block
from .settings import Keys, lower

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
_PRESET_BLOCK = 128  # 0.47 records no size for block fp8

# ModelOpt 0.40 to 0.49. Whether a module has a pre_quant_scale is read from its tensors.
_LAYER = Keys(
    read=("quant_algo", "group_size"),
    inert=("pre_quant_scale",),
    only=dict.fromkeys(("has_zero_point", "lora_rank", "packing", "block_payload_bytes", "effective_bits"), ()),
)
# config_groups is derived from quant_algo, not always rightly, so only a block size is taken from it.
_ARGUMENTS = Keys(read=("block_structure",), inert=("dynamic", "num_bits", "type", "group_size", "strategy"))
_GROUP = _LAYER | Keys(
    inert=("targets",),
    nested={"weights": _ARGUMENTS | Keys(weights=True), "input_activations": _ARGUMENTS},
)
_QUANTIZATION = _LAYER | Keys(
    read=("quant_method", "kv_cache_quant_algo"),
    inert=("producer", "exclude_modules", "ignore", "kv_cache_deployment_supported", "quant_library"),
    only={"kv_cache_schema_version": (1,)},
    nested={
        "quantized_layers": Keys(each=_LAYER | Keys(weights=True)),
        "kv_cache_quantized_layers": Keys(each=Keys(read=("quant_algo",))),
        "kv_cache_scheme": _ARGUMENTS,
        "config_groups": Keys(each=_GROUP),
    },
)


class ModelOpt(Producer):
    format = "tensorrt"
    name = "ModelOpt"
    methods = ("modelopt", "modelopt_fp4", "modelopt_mixed")
    keys = _QUANTIZATION | Keys(nested={"quantization": _QUANTIZATION})
    settings_files = (_SETTINGS,)
    unused = ("q_proj.q_scale",)

    @classmethod
    def from_config(cls, settings: dict[str, Any], checkpoint: Checkpoint) -> Producer | None:
        method = settings.get("quant_method")
        if method is not None and method not in cls.methods:
            return None
        side = checkpoint.folder.json(_SETTINGS) if checkpoint.folder.exists(_SETTINGS) else {}
        files = {CONFIG: settings, _SETTINGS: side}
        inline, side = settings.get("quantization", settings), side.get("quantization", side)
        if len({lower(source["quant_algo"]) for source in (inline, side) if source.get("quant_algo")}) > 1:
            raise RblnQuantError(f"config.json and {_SETTINGS} disagree on quant_algo. Remove the stale one.")
        merged = inline | {key: value for key, value in side.items() if value is not None or key not in inline}
        if not method and "quant_algo" not in merged:
            return None
        if checkpoint.config.get("sparse_attention_config"):
            return cls(merged, files, (f"{CONFIG} has a sparse_attention_config, but attention stays dense.",))
        return cls(merged, files)

    @classmethod
    def claims(cls, tensor: str) -> bool:
        return tensor.endswith((".k_proj.k_scale", ".weight_scale_2"))

    def _entry(self, module: Module) -> dict[str, Any]:
        if lower(self.settings.get("quant_algo")) == "mixed_precision":
            layers = self.settings.get("quantized_layers") or {}
            block, among_experts, _ = module.name.partition(".experts.")  # which may share one entry
            return layers.get(module.rule_in(layers) or (among_experts and f"{block}.experts"), {})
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
        if lower(self._entry(module).get("quant_algo")) == "fp8_pb_wo":
            return self._blocks(module)
        return byte_storage(module, dtype, None)

    def _blocks(self, module: Module) -> Storage:
        """Block fp8. The last block may be short, so the shapes alone cannot tell the size."""
        size = self._entry(module).get("group_size")
        if size:
            block = square_block([size, size])
        else:
            groups = (self.settings.get("config_groups") or {}).values()
            sizes = [(group.get("weights") or {}).get("block_structure") for group in groups]
            block = square_block(next(filter(None, sizes), [_PRESET_BLOCK, _PRESET_BLOCK]))
        scale = module.peek("weight_scale")
        if scale is None or len(scale.shape) != 4:
            return byte_storage(module, "fp8", block)
        weight = expect(module.need("weight"), module.shape, ["F8_E4M3"])
        storage = Storage(module.shape, Field(weight), "fp8", Field(module.scale_of(weight)), block)
        expect(scale, (storage.scale_shape[0], 1, storage.scale_shape[1], 1))
        return storage

    def inputs(self, module: Module) -> Inputs | None:
        return self._algorithm(module)[1]

    def kv_dtype(self) -> str | None:
        if layers := self.settings.get("kv_cache_quantized_layers"):
            return " and ".join(sorted({layer["quant_algo"].lower() for layer in layers.values()}))
        declared = self.settings.get("kv_cache_quant_algo") or self.settings.get("kv_cache_scheme")
        if isinstance(declared, dict):
            kind = "fp" if declared.get("type") == "float" else "int"
            return f"{kind}{declared.get('num_bits')}"
        return declared.lower() if declared else None
