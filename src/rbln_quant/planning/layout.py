"""The output's files, tensor names, dtypes and shapes, known in full before anything is computed."""

import math
from dataclasses import dataclass

from ..families import ATTENTION, EMBEDDING, HEAD, Shape, layer_prefix
from ..formats.describe import Linear
from ..formats.header import TensorInfo
from ..scheme import BITS
from .plan import Plan
from .weights import FLOAT

Tensors = dict[str, tuple[str, Shape]]


@dataclass(frozen=True)
class Layout:
    """One shard per decoder layer, then one for the embedding and one for the final norm and the head."""

    plan: Plan

    @property
    def shards(self) -> int:
        return len(self.plan.source.layers) + 2

    def file(self, shard: int) -> str:
        return f"model-{shard + 1:05d}-of-{self.shards:05d}.safetensors"

    def table(self, shard: int) -> str | None:
        return {self.shards - 2: EMBEDDING, self.shards - 1: HEAD}.get(shard)

    @property
    def packed(self) -> bool:
        return self.plan.recipe.layout == "vllm" and self.plan.grid.dtype != "fp8"

    @property
    def native_fp8(self) -> bool:
        """vllm-rbln runs fp8 experts only under `quant_method: fp8`, not as compressed-tensors."""
        return bool(self.plan.source.architecture.family.experts) and self.plan.grid.dtype == "fp8"

    def codes_key(self, name: str) -> str:
        return f"{name}.weight_packed" if self.packed else f"{name}.weight"

    def scale_keys(self, name: str) -> list[str]:
        if self.native_fp8:
            return [f"{name}.weight_scale_inv"]
        key = "weight_scale" if self.plan.grid.dtype == "fp8" else self.plan.sdk.int_scale_name
        # SDK 0.8 takes a checkpoint for unquantized unless its index names some weight_scale.
        spare = key != "weight_scale" and name == next(iter(self.plan.treatments))
        return [f"{name}.{key}"] + [f"{name}.weight_scale"] * spare

    def kv_keys(self) -> list[str]:
        return [f"{ATTENTION}.{f'{x}_proj.' * self.plan.sdk.legacy}{x}_scale" for x in "kv"]

    def float_dtype(self, linear: Linear) -> str:
        stored = linear.storage.codes.tensor.dtype
        return "F32" if linear.quantized or linear.pre_scale or stored == "F64" or self.plan.sdk.legacy else stored

    def tensors(self, shard: int) -> Tensors:
        source = self.plan.source
        if table := self.table(shard):
            vectors = {name: ("F32", info.shape) for name, info in source.vectors.items() if table == HEAD}
            return vectors | {f"{table}.weight": (self.float_dtype(source.tables[table]), source.tables[table].shape)}

        layer, prefix = source.layers[shard], layer_prefix(shard)
        tensors: Tensors = {prefix + name: ("F32", info.shape) for name, info in layer.vectors.items()}
        for name, linear in (layer.projections | layer.routers).items():
            if self.plan.treatments.get(prefix + name, FLOAT) == FLOAT:
                tensors[f"{prefix}{name}.weight"] = (self.float_dtype(linear), linear.shape)
            else:
                tensors |= self._projection(prefix + name, linear.shape)
        if self.plan.scheme.kv_caches == "fp8":
            tensors |= {prefix + key: ("F32", self._scalar) for key in self.kv_keys()}
        return tensors

    @property
    def _scalar(self) -> Shape:
        return () if self.plan.sdk.legacy else (1,)

    def _projection(self, name: str, shape: Shape) -> Tensors:
        grid, (rows, columns) = self.plan.grid, shape
        tensors: Tensors = {self.codes_key(name): ("F8_E4M3" if grid.dtype == "fp8" else "I8", shape)}
        if self.packed:
            words = math.ceil(columns * BITS[grid.dtype] / 32)
            tensors = {self.codes_key(name): ("I32", (rows, words)), f"{name}.weight_shape": ("I64", (2,))}
        scale_shape: Shape = (
            () if grid.per_tensor else (rows,) if self.plan.sdk.int_scale_name == "scales" else (rows, 1)
        )
        if grid.block_size:
            scale_shape = (math.ceil(rows / grid.block_size[0]), columns // grid.block_size[1])
        tensors |= dict.fromkeys(self.scale_keys(name), ("F32", scale_shape))
        if self.plan.scheme.static_activations:
            tensors[f"{name}.input_scale"] = ("F32", self._scalar)
        return tensors

    def shard_size(self, shard: int) -> int:
        return sum(TensorInfo(name, *spec).size for name, spec in self.tensors(shard).items())

    @property
    def size(self) -> int:
        return sum(map(self.shard_size, range(self.shards)))

    def index(self) -> dict:
        places = {name: self.file(shard) for shard in range(self.shards) for name in self.tensors(shard)}
        return {"metadata": {"total_size": self.size}, "weight_map": dict(sorted(places.items()))}
