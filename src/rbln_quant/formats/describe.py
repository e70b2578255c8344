"""Account for every tensor of a checkpoint, from headers and configs alone."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from ..errors import RblnQuantError, some
from ..families import Adjustment, Architecture, Role, Shape
from .checkpoint import Checkpoint
from .header import FLOAT_DTYPES, TensorInfo
from .producers import KV_SPELLINGS, Producer, detect
from .stored import INPUT_SCALES, Inputs, Module, Storage, contradiction, expect
from .tokenizer_files import splits_otherwise

Pool = dict[str, TensorInfo]  # the tensors that have no role yet, by our names for them


@dataclass(frozen=True, kw_only=True)
class Linear:
    """One matrix of the model: all of a stored one, or some rows of a fused one."""

    storage: Storage
    rows: range
    adjustment: Adjustment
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
class StoredBlock:
    linears: dict[str, Linear]
    vectors: dict[str, TensorInfo]
    kv: list[tuple[str, TensorInfo]]  # each scale, and whether it is for "k", "v" or "kv"


@dataclass
class Source:
    """A checkpoint whose every tensor has a known role."""

    checkpoint: Checkpoint
    producer: Producer
    architecture: Architecture
    final_norm: TensorInfo
    blocks: list[StoredBlock] = field(default_factory=list)
    tables: dict[str, Linear] = field(default_factory=dict)  # the embedding, and the head if there is one
    tied_head: bool = False  # the head is the embedding's tensor
    passed_through: dict[str, TensorInfo] = field(default_factory=dict)
    stray_biases: list[TensorInfo] = field(default_factory=list)  # not in the architecture: they must be zero
    unused: list[str] = field(default_factory=list)

    def projections(self) -> Iterator[tuple[str, Linear]]:
        """The linears that get quantized, by their full names."""
        for index, spec in enumerate(self.architecture.blocks):
            for name in spec.projections:
                yield self.architecture.names.in_block(index, name), self.blocks[index].linears[name]

    def routers(self) -> Iterator[tuple[str, Linear]]:
        for index, spec in enumerate(self.architecture.blocks):
            if spec.experts:
                name = spec.experts.router
                yield self.architecture.names.in_block(index, name), self.blocks[index].linears[name]

    @property
    def quantized(self) -> bool:
        return any(linear.quantized for _, linear in self.projections())

    @property
    def embeds(self) -> bool:
        """Whether the last hidden states are an output of the model, so that their basis must stay."""
        return self.architecture.headless or bool(self.checkpoint.sentence_modules.pooling)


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
        producer, architecture = detect(checkpoint), _architecture(checkpoint)
        pool = _under_our_names(checkpoint, architecture)
        norm = Module(architecture.names.final_norm, (), pool).need("weight")
        source = Source(checkpoint, producer, architecture, final_norm=expect(norm, (architecture.hidden,)))
        _take_tables(source, pool)
        source.blocks += [_block(source, index, pool) for index in range(len(architecture.blocks))]
        producer.kv_dtype()
    _take_the_rest(source, pool)
    return source


def _architecture(checkpoint: Checkpoint) -> Architecture:
    architecture = Architecture(checkpoint.config)
    split = architecture.spec.forced_split
    if architecture.relabelling and split and splits_otherwise(checkpoint, split):
        return Architecture(checkpoint.config, second_choice=True)

    # sentence-transformers saves the base class's weights, and may leave the causal class's name in the config.
    head = architecture.names.head
    if head is None or not checkpoint.sentence_modules.pooling:
        return architecture
    has_head = any(name.startswith(f"{head}.") for name in checkpoint.tensors)
    has_prefix = any(name.startswith(f"{architecture.names.decoder}.") for name in checkpoint.tensors)
    if has_head or (architecture.tied and has_prefix):
        return architecture
    return Architecture(checkpoint.config, saved_headless=True)


def _under_our_names(checkpoint: Checkpoint, architecture: Architecture) -> Pool:
    pool: Pool = {}
    for tensor in checkpoint.tensors.values():
        name = architecture.our_name(tensor.name)
        if name in pool:
            raise RblnQuantError(
                f"{pool[name].name} and {tensor.name} are two names for the same tensor, so it is unclear which one "
                "counts. Remove one, or save the model again."
            )
        pool[name] = tensor
    return pool


def _take_tables(source: Source, pool: Pool) -> None:
    architecture, names = source.architecture, source.architecture.names
    shape = (architecture.vocabulary, architecture.hidden)
    embedding = _linear(source, Module(names.embedding, shape, pool, kind="Embedding"), Role.EMBEDDING)
    source.tables[names.embedding] = embedding
    if names.head is None:
        return
    source.tied_head = architecture.tied and not any(name.startswith(f"{names.head}.") for name in pool)
    if source.tied_head:
        source.tables[names.head] = replace(embedding, adjustment=architecture.adjustment(Role.HEAD))
    else:
        source.tables[names.head] = _linear(source, Module(names.head, shape, pool), Role.HEAD)


def _take_the_rest(source: Source, pool: Pool) -> None:
    architecture, unknown = source.architecture, []
    for name, tensor in pool.items():
        if architecture.is_unused(name) or name.endswith(source.producer.unused):
            source.unused.append(tensor.name)
        elif architecture.passes_through(name) and tensor.dtype in (*FLOAT_DTYPES, "I64", "BOOL"):
            source.passed_through[name] = tensor
        else:
            unknown.append(tensor.name)
    if unknown:
        raise RblnQuantError(
            f"{some(sorted(unknown))}: no such tensor belongs to a {len(architecture.blocks)}-layer "
            f"{architecture.source_type} model in {source.producer.name} format, and dropping it could change the "
            "result. Check that config.json belongs to these weights, or remove the tensor if it is not needed."
        )


def _block(source: Source, index: int, pool: Pool) -> StoredBlock:
    architecture = source.architecture
    spec, names = architecture.blocks[index], architecture.names
    block = Module(names.block(index), (), pool)
    stored = {name: shape for name, shape in spec.vectors.items() if name not in architecture.zero_biases}
    vectors = {name: expect(block.need(name), shape) for name, shape in stored.items()}
    kv = []
    if spec.attention:
        for spelling, cached in KV_SPELLINGS.items():
            if scale := block.take(f"{spec.attention.module}.{spelling}"):
                kv.append((cached, scale))

    split = {}
    for name, parts in architecture.fused.items():
        heights = [spec.linears[part].shape[0] for part in parts]
        module = Module(names.in_block(index, name), (sum(heights), architecture.hidden), pool)
        whole, start = _linear(source, module, spec.linears[parts[0]].role), 0
        for part, height in zip(parts, heights, strict=True):
            adjustment = architecture.adjustment(spec.linears[part].role)
            split[part] = replace(whole, rows=range(start, start + height), adjustment=adjustment)
            start += height
    linears = {
        name: split.get(name) or _linear(source, Module(names.in_block(index, name), linear.shape, pool), linear.role)
        for name, linear in spec.linears.items()
    }
    return StoredBlock(linears, vectors, kv)


def _linear(source: Source, module: Module, role: Role) -> Linear:
    storage = module.float_storage() or source.producer.storage(module)
    if bias := module.take("bias"):
        source.stray_biases.append(expect(bias, module.shape[:1]))
    scale = module.take(*INPUT_SCALES)
    if scale and (scale.dtype not in FLOAT_DTYPES or not scale.count):
        raise contradiction(scale, "a float")
    inputs = source.producer.inputs(module) if storage.dtype != "float" else None
    if scale and not inputs:  # undeclared, so of the weights' own kind if they have 8 bits
        inputs = Inputs({"fp8": "fp8", "e4m3fnuz": "fp8", "int8": "int8"}.get(storage.dtype, "unknown"))
    pre_scale = module.take("pre_quant_scale")
    return Linear(
        storage=storage,
        rows=range(module.shape[0]),
        adjustment=source.architecture.adjustment(role),
        inputs=inputs,
        input_scale=scale,
        input_zero=module.take("input_zero_point"),
        pre_scale=pre_scale and expect(pre_scale, module.shape[1:]),
    )
