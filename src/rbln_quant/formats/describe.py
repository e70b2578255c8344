"""Account for every tensor of a checkpoint, from headers and configs alone."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from ..errors import RblnQuantError, some
from ..families import ATTENTION, EMBEDDING, FINAL_NORM, HEAD, Architecture, Shape, layer_prefix
from .checkpoint import Checkpoint
from .header import FLOAT_DTYPES, TensorInfo
from .producers import PRODUCERS, Producer, detect
from .stored import INPUT_SCALES, Inputs, Module, Storage, contradiction, expect

_KV_SPELLINGS = {
    f"{owner}{x}_scale{plural}": x
    for x in ("k", "v", "kv")
    for owner in ("", "attn.", "qkv_proj.", *([f"{x}_proj."] if x != "kv" else []))
    for plural in ("", "s")
} | {name: x for producer in PRODUCERS for name, x in producer.kv_spellings.items()}
_RECOMPUTED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")


@dataclass(frozen=True)
class Linear:
    """One matrix of the model: all of a stored one, or some rows of a fused one."""

    storage: Storage
    rows: range
    inputs: Inputs | None = None
    input_scale: TensorInfo | None = None
    input_zero: TensorInfo | None = None
    pre_scale: TensorInfo | None = None  # multiplies the input, channel by channel

    @property
    def shape(self) -> Shape:
        return (len(self.rows), self.storage.shape[1])

    @property
    def quantized(self) -> bool:
        return self.storage.dtype != "float"


@dataclass(frozen=True)
class StoredLayer:
    projections: dict[str, Linear]
    routers: dict[str, Linear]
    vectors: dict[str, TensorInfo]
    kv: list[tuple[str, TensorInfo]]  # each scale, and whether it is for "k", "v" or "kv"


@dataclass
class Source:
    """A checkpoint whose every tensor has a known role."""

    checkpoint: Checkpoint
    producer: Producer
    architecture: Architecture
    layers: list[StoredLayer] = field(default_factory=list)
    tables: dict[str, Linear] = field(default_factory=dict)  # the embedding and the head
    vectors: dict[str, TensorInfo] = field(default_factory=dict)  # the final norm
    stray_biases: list[TensorInfo] = field(default_factory=list)  # not in the architecture: they must be zero
    unused: list[str] = field(default_factory=list)

    def projections(self) -> Iterator[tuple[str, Linear]]:
        for index, layer in enumerate(self.layers):
            for name, linear in layer.projections.items():
                yield layer_prefix(index) + name, linear

    @property
    def quantized(self) -> bool:
        return any(linear.quantized for _, linear in self.projections())


@contextmanager
def _malformed_config(checkpoint: Checkpoint) -> Iterator[None]:
    """Configs are free-form JSON; a value of the wrong type surfaces as one of these."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise RblnQuantError(
            f"The settings in {checkpoint.folder.where('config.json')} or the quantization config beside it are "
            f"malformed ({type(error).__name__}: {error}). Restore the producer's own files."
        ) from error


def identify(checkpoint: Checkpoint) -> Producer:
    with _malformed_config(checkpoint):
        return detect(checkpoint)


def describe(checkpoint: Checkpoint) -> Source:
    with _malformed_config(checkpoint):
        source = Source(checkpoint, detect(checkpoint), Architecture(checkpoint.config))
        pool, architecture = dict(checkpoint.tensors), source.architecture
        shape = (architecture.vocabulary, architecture.hidden)
        source.tables[EMBEDDING] = _linear(source, Module(EMBEDDING, shape, pool))
        shared = architecture.tied and not any(name.startswith(f"{HEAD}.") for name in pool)
        source.tables[HEAD] = source.tables[EMBEDDING] if shared else _linear(source, Module(HEAD, shape, pool))
        source.vectors[f"{FINAL_NORM}.weight"] = expect(Module(FINAL_NORM, (), pool).need("weight"), shape[1:])
        for index in range(architecture.layers):
            source.layers.append(_layer(source, index, pool))
        source.producer.kv_dtype()

    source.unused += [name for name in pool if name.endswith((*_RECOMPUTED, *source.producer.unused))]
    if unknown := sorted(pool.keys() - set(source.unused)):
        raise RblnQuantError(
            f"{some(unknown)}: no such tensor belongs to a {architecture.layers}-layer {architecture.model_type} model "
            f"in {source.producer.name} format, and dropping it could change the result. Check that config.json "
            "belongs to these weights, or remove the tensor if it is not needed."
        )
    return source


def _layer(source: Source, index: int, pool: dict[str, TensorInfo]) -> StoredLayer:
    architecture, prefix = source.architecture, layer_prefix(index)
    layer = Module(prefix.rstrip("."), (), pool)
    vectors = {name: expect(layer.need(name), shape) for name, shape in architecture.vectors(index).items()}
    kv = [(x, found) for name, x in _KV_SPELLINGS.items() if (found := layer.take(f"{ATTENTION}.{name}"))]

    shapes, projections = architecture.projections(index), {}
    for name, parts in architecture.family.fused.items():
        shape = (sum(shapes[part][0] for part in parts), architecture.hidden)
        whole, start = _linear(source, Module(prefix + name, shape, pool)), 0
        for part in parts:
            projections[part] = replace(whole, rows=range(start, start := start + shapes[part][0]))
    projections = {
        name: projections.get(name) or _linear(source, Module(prefix + name, shape, pool))
        for name, shape in shapes.items()
    }
    routers = {
        name: _linear(source, Module(prefix + name, shape, pool)) for name, shape in architecture.routers(index).items()
    }
    return StoredLayer(projections, routers, vectors, kv)


def _linear(source: Source, module: Module) -> Linear:
    storage = module.float_storage() or source.producer.storage(module)
    if bias := module.take("bias"):
        source.stray_biases.append(expect(bias, module.shape[:1]))
    scale, zero, pre = module.take(*INPUT_SCALES), module.take("input_zero_point"), module.take("pre_quant_scale")
    if scale and (scale.dtype not in FLOAT_DTYPES or not scale.count):
        raise contradiction(scale, "a float")
    inputs = source.producer.inputs(module) if storage.dtype != "float" else None
    if scale and not inputs:  # undeclared, so of the weights' own kind if they have 8 bits
        inputs = Inputs(storage.dtype if storage.dtype in ("fp8", "int8") else "unknown")
        inputs = Inputs("fp8") if storage.dtype == "e4m3fnuz" else inputs
    return Linear(storage, range(module.shape[0]), inputs, scale, zero, pre and expect(pre, module.shape[1:]))
