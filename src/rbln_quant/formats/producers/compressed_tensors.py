"""llm-compressor's compressed-tensors. Also reads checkpoints that have scales but no quantization config."""

import re
from dataclasses import replace
from typing import Any

from ...errors import RblnQuantError
from ...families import Shape
from ..checkpoint import Checkpoint
from ..header import TensorInfo
from ..stored import (
    Field,
    Inputs,
    Module,
    Storage,
    block_of,
    byte_storage,
    contradiction,
    e2m1_storage,
    expect,
    group_block,
    square_block,
    with_zero_point,
)
from .base import Producer


def _dtype(spec: dict[str, Any]) -> str:
    return f"{'fp' if spec.get('type') == 'float' else 'int'}{spec.get('num_bits', 8)}"


class CompressedTensors(Producer):
    name = "compressed-tensors"
    methods = ("compressed-tensors", "compressed_tensors", "sparseml")
    unused = ("input_global_scale", "q_scale", "q_zero_point", "k_zero_point", "v_zero_point")

    @classmethod
    def from_config(cls, settings: dict[str, Any], checkpoint: Checkpoint) -> Producer | None:
        producer = super().from_config(settings, checkpoint)
        if producer:
            for group in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
                for use in group.get("apply") or []:
                    if use.get("location") not in ("weight_input", "weight_output"):
                        raise producer.unsupported(f"a run-time transform (at {use.get('location')}); the NPU has none")
            if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
                raise producer.unsupported(f"the sparse format {sparse}")
        return producer

    def _group(self, module: Module) -> dict[str, Any]:
        """The config group for a module. As in the library, a name beats a pattern, and a pattern beats a class."""
        groups = [group for group in (self.settings.get("config_groups") or {}).values() if isinstance(group, dict)]
        targets = [(target, group) for group in groups for target in group.get("targets") or []]
        found = [group for target, group in targets if target == module.name]
        found += [group for target, group in targets if target.startswith("re:") and re.match(target[3:], module.name)]
        found += [group for target, group in targets if target == module.kind]
        return found[0] if found else {}

    def _block(self, spec: dict[str, Any], shape: Shape) -> Shape | None:
        match spec.get("strategy"):
            case None:
                return None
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

        index = module.need("weight_g_idx") if spec.get("actorder") in ("group", True) else module.take("weight_g_idx")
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
        kind = "" if spec.get("symmetric", True) else "asymmetric "
        return Inputs(kind + _dtype(spec), bool(spec.get("dynamic")))

    def kv_dtype(self) -> str | None:
        spec = self.settings.get("kv_cache_scheme")
        return _dtype(spec) if spec else None
