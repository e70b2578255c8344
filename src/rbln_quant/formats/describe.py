"""Account for every tensor of a checkpoint, from headers and configs alone."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from ..errors import RblnQuantError, some
from ..families import Adjustment, Architecture, Role, Shape
from .checkpoint import Checkpoint, two_names
from .header import FLOAT_DTYPES, TensorInfo
from .lora import TrainedRows, Update, Updates, is_lora_tensor, resized_config
from .producers import KV_SPELLINGS, SETTINGS_FILES, Producer, Unquantized, declared_settings, detect
from .producers.base import undeclared_inputs
from .storage import CODES, INPUT_SCALES, Inputs, Module, Storage, contradiction, expect, stored_shape, take_stacks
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
    lora: Update | None = None  # merged in before the adjustment

    @property
    def shape(self) -> Shape:
        return (len(self.rows), self.storage.shape[1])

    @property
    def quantized(self) -> bool:
        return self.storage.format is not None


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
    passed_through: dict[str, TensorInfo] = field(default_factory=dict)  # read them with towers.read_passed
    recomputed: dict[str, Linear] = field(default_factory=dict)  # the modules among those that are decoded or merged
    stored_biases: dict[str, TensorInfo] = field(default_factory=dict)  # of these modules, where a LoRA adds to one
    stray_biases: list[TensorInfo] = field(default_factory=list)  # not in the architecture: they must be zero
    unused: list[str] = field(default_factory=list)
    updates: Updates | None = None  # the adapter's tensors, while they are given their places

    def projections(self) -> Iterator[tuple[str, Linear]]:
        """The linears that get quantized, by their full names."""
        for index, spec in enumerate(self.architecture.blocks):
            for name in spec.projections:
                yield self.architecture.names.in_block(index, name), self.blocks[index].linears[name]

    def float_linears(self) -> Iterator[tuple[str, Linear]]:
        """Those in the blocks that are never quantized, such as routers. Routed experts are not among them."""
        for index, spec in enumerate(self.architecture.blocks):
            for name in spec.float_linears:
                yield self.architecture.names.in_block(index, name), self.blocks[index].linears[name]

    def routed_experts(self) -> Iterator[Linear]:
        for spec, block in zip(self.architecture.blocks, self.blocks, strict=True):
            yield from (block.linears[name] for name in spec.routed)

    @property
    def widest(self) -> int:
        """The most inputs of any projection."""
        return max(linear.shape[1] for _, linear in self.projections())

    @property
    def quantized(self) -> bool:
        return any(linear.quantized for _, linear in self.projections())

    @property
    def embeds(self) -> bool:
        """Whether the last hidden states are an output of the model, so that their basis must stay."""
        return self.architecture.headless or self.checkpoint.declares_embeddings


@contextmanager
def malformed_config(checkpoint: Checkpoint) -> Iterator[None]:
    """Configs are free-form JSON; a value of the wrong type surfaces as one of these."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise RblnQuantError(
            f"The settings in {checkpoint.folder.where('config.json')} or the quantization config beside it are "
            f"malformed ({type(error).__name__}: {error}). Restore the producer's own files."
        ) from error


def has_leftover_settings(checkpoint: Checkpoint) -> bool:
    """Whether a config describes quantization of which the tensors show no trace, as after merging a QLoRA."""
    declared = declared_settings(checkpoint.config)
    if not declared and not any(checkpoint.folder.exists(file) for file in SETTINGS_FILES):
        return False
    # Such floats are in another basis, and need the runtime to transform their inputs.
    if any(isinstance(settings, dict) and settings.get("transform_config") for settings in declared):
        return False
    return all(
        tensor.dtype in FLOAT_DTYPES and not re.search("scale|quant|zero|max", name)
        for name, tensor in checkpoint.tensors.items()
    )


def identify(checkpoint: Checkpoint) -> Producer:
    with malformed_config(checkpoint):
        return Unquantized({}) if has_leftover_settings(checkpoint) else detect(checkpoint)


def describe(checkpoint: Checkpoint) -> Source:
    with malformed_config(checkpoint):
        producer, architecture = identify(checkpoint), _architecture(checkpoint)
        pool = _under_our_names(checkpoint, architecture)
        architecture = architecture.with_drafts(pool.keys())
        updates = Updates(checkpoint.adapter, architecture) if checkpoint.adapter else None
        if updates:
            updates.replace_in(pool)
        norm = Module(architecture.names.final_norm, (), pool).need("weight")
        source = Source(checkpoint, producer, architecture, final_norm=expect(norm, (architecture.hidden,)))
        source.updates = updates
        _take_tables(source, pool)
        source.blocks += [_block(source, index, pool) for index in range(len(architecture.blocks))]
        _take_outer_linears(source, pool)
        producer.kv_dtype()
    _take_the_rest(source, pool)
    if updates:
        updates.check_all_taken()
    return source


def _architecture(checkpoint: Checkpoint) -> Architecture:
    config = checkpoint.config
    if checkpoint.adapter:
        config = resized_config(config, checkpoint.adapter, Architecture(config))
    architecture = Architecture(config)
    split = architecture.spec.forced_split
    if architecture.relabelling and split and splits_otherwise(checkpoint, split):
        return Architecture(config, second_choice=True)

    # sentence-transformers saves the base class's weights, and may leave the causal class's name in the config.
    head = architecture.names.head
    if head is None or not checkpoint.sentence_modules.pooling:
        return architecture
    has_head = any(name.startswith(f"{head}.") for name in checkpoint.tensors)
    has_prefix = any(name.startswith(f"{architecture.names.decoder}.") for name in checkpoint.tensors)
    if has_head or (architecture.tied and has_prefix):
        return architecture
    return Architecture(config, saved_headless=True)


def _under_our_names(checkpoint: Checkpoint, architecture: Architecture) -> Pool:
    pool: Pool = {}
    for tensor in checkpoint.tensors.values():
        name = architecture.our_name(tensor.name)
        if name in pool:
            raise two_names(pool[name].name, tensor.name)
        if is_lora_tensor(name):
            raise RblnQuantError(
                f"{tensor} belongs to a LoRA adapter that was saved among the model's weights, without its scaling. "
                "Save the adapter with peft's save_pretrained and pass it as --adapter with the original base, or "
                "call merge_and_unload before saving."
            )
        pool[name] = tensor
    return pool


def _take_tables(source: Source, pool: Pool) -> None:
    architecture, names = source.architecture, source.architecture.names
    shape = (architecture.vocabulary, architecture.hidden)
    embedding = _linear(source, Module(names.embedding, shape, pool, kind="Embedding"), Role.EMBEDDING)
    source.tables[names.embedding] = _adapted(source, names.embedding, embedding)
    if names.head is None:
        return
    source.tied_head = architecture.tied and not any(name.startswith(f"{names.head}.") for name in pool)
    if source.tied_head:
        update = source.tables[names.embedding].lora  # peft ties trained rows, but not a LoRA
        shared = update if isinstance(update, TrainedRows) else None
        head = replace(embedding, adjustment=architecture.adjustment(Role.HEAD), lora=shared)
    else:
        head = _linear(source, Module(names.head, shape, pool), Role.HEAD)
    source.tables[names.head] = _adapted(source, names.head, head)


def _take_outer_linears(source: Source, pool: Pool) -> None:
    """The matrices that pass through do so in float, whatever a producer or an adapter did to them."""
    architecture = source.architecture
    for name, tensor in list(pool.items()):
        prefix, _, part = name.rpartition(".")
        is_matrix = part in CODES and len(tensor.shape) == 2 and name in pool
        if not is_matrix or not architecture.passes_through(name) or architecture.is_unused(name):
            continue
        module = Module(prefix, (), pool, kind="Embedding" if architecture.is_token_table(name) else "Linear")
        module.shape = stored_shape(module, source.checkpoint.folder)
        linear = _adapted(source, prefix, _linear(source, module, Role.OTHER), has_bias=f"{prefix}.bias" in pool)
        source.unused += [scale.name for scale in (linear.input_scale, linear.input_zero) if scale]
        if linear.quantized or linear.lora or linear.pre_scale:
            source.recomputed[prefix] = linear
            tensor = TensorInfo(tensor.name, "F32", linear.shape)
        source.passed_through[f"{prefix}.weight"] = tensor
        if linear.lora and linear.lora.bias:
            bias = source.stored_biases[prefix] = expect(module.need("bias"), linear.shape[:1])
            source.passed_through[f"{prefix}.bias"] = TensorInfo(bias.name, "F32", bias.shape)


def _adapted(source: Source, name: str, linear: Linear, *, has_bias: bool = False) -> Linear:
    is_embedding = name == source.architecture.names.embedding or source.architecture.is_token_table(f"{name}.weight")
    lora = source.updates.take(name, linear.shape, embedding=is_embedding) if source.updates else None
    if lora is None:
        return linear
    if lora.bias and not has_bias:
        raise RblnQuantError(
            f"{lora.bias} comes from lora_bias, but {name} has no bias to merge it into. Train without lora_bias."
        )
    if linear.pre_scale:
        raise RblnQuantError(
            f"{name} has a pre_quant_scale, and it is unclear whether the adapter takes the input before or after it. "
            "Give the float model as the source, with --adapter."
        )
    return replace(linear, lora=lora)


def _take_the_rest(source: Source, pool: Pool) -> None:
    architecture, unknown = source.architecture, []
    for name, tensor in pool.items():
        is_towers_scale = architecture.passes_through(name) and name.rpartition(".")[2] in KV_SPELLINGS
        if architecture.is_unused(name) or name.endswith(source.producer.unused) or is_towers_scale:
            source.unused.append(tensor.name)
        elif architecture.passes_through(name) and tensor.dtype in (*FLOAT_DTYPES, "I64", "BOOL"):
            source.passed_through[name] = tensor
        else:
            unknown.append(tensor.name)
    if unknown:
        raise RblnQuantError(
            f"{some(sorted(unknown))}: no such tensor belongs to a {architecture.layers}-layer "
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

    split = _stacked_experts(source, index, pool)
    for name, parts in architecture.fused.items():
        heights = [spec.linears[part].shape[0] for part in parts]
        module = Module(names.in_block(index, name), (sum(heights), architecture.hidden), pool)
        whole = _adapted(source, names.in_block(index, name), _linear(source, module, spec.linears[parts[0]].role))
        start = 0
        for part, height in zip(parts, heights, strict=True):
            adjustment = architecture.adjustment(spec.linears[part].role)
            split[part] = replace(whole, rows=range(start, start + height), adjustment=adjustment)
            start += height
    linears = {}
    for name, wanted in spec.linears.items():
        if name in split:
            linears[name] = split[name]
            continue
        full_name = names.in_block(index, name)
        linear = _linear(source, Module(full_name, wanted.shape, pool), wanted.role)
        linears[name] = _adapted(source, full_name, linear, has_bias=wanted.bias)
    return StoredBlock(linears | _adapted_experts(source, index, linears), vectors, kv)


def _adapted_experts(source: Source, index: int, linears: dict[str, Linear]) -> dict[str, Linear]:
    """peft adapts transformers' stacks, however the checkpoint stores the experts."""
    experts, adapted = source.architecture.blocks[index].experts, dict[str, Linear]()
    if experts is None or experts.interleaved or source.updates is None:  # an update that is not taken is refused
        return adapted
    for stack, parts in zip(experts.stacks, (slice(0, 2), slice(2, 3)), strict=True):
        first = experts.routed[0][parts]
        height, width = linears[first[0]].shape
        name = source.architecture.names.in_block(index, stack)
        for lora in source.updates.take_stack(name, (len(first) * height, width), experts=len(experts.routed)):
            for place, part in enumerate(experts.routed[lora.expert][parts]):
                own = replace(lora, first_row=place * height - linears[part].rows.start)
                adapted[part] = replace(linears[part], lora=own)
    return adapted


def _stacked_experts(source: Source, index: int, pool: Pool) -> dict[str, Linear]:
    spec, names = source.architecture.blocks[index], source.architecture.names
    experts, linears = spec.experts, dict[str, Linear]()
    if experts is None:
        return linears
    width, hidden = spec.linears[experts.routed[0][0]].shape
    entries, exits = (names.in_block(index, name) for name in experts.stacks)
    shapes: dict[str, Shape] = {entries: (2 * width, hidden), exits: (hidden, width)}
    stacks = take_stacks(pool, shapes, count=len(experts.routed), may_be_transposed=experts.may_be_transposed)
    for stack, parts in zip(stacks, (slice(0, 2), slice(2, 3)), strict=False):
        for number, expert in enumerate(experts.routed):
            module, left = stack.part(number)
            whole = _linear(source, module, spec.linears[expert[parts][0]].role)
            pool |= left  # whatever the producer did not take is refused with the rest
            for place, name in enumerate(expert[parts]):
                height = spec.linears[name].shape[0]
                rows = range(place * height, (place + 1) * height)
                if experts.interleaved:
                    rows = range(place, len(expert[parts]) * height, len(expert[parts]))
                linears[name] = replace(whole, storage=stack.upright(whole.storage), rows=rows)
    return linears


def _linear(source: Source, module: Module, role: Role) -> Linear:
    module.also_known_as(source.architecture.aliases(module.prefix))
    storage = module.float_storage() or source.producer.storage(module)
    if not source.architecture.passes_through(f"{module.prefix}.bias") and (bias := module.take("bias")):
        source.stray_biases.append(expect(bias, module.shape[:1]))
    scale = module.take(*INPUT_SCALES)
    if scale and (scale.dtype not in FLOAT_DTYPES or not scale.count):
        raise contradiction(scale, "a float")
    inputs = source.producer.inputs(module) if storage.format else None
    if scale and not inputs:  # undeclared, so of the weights' own kind if they have 8 bits
        inputs = undeclared_inputs(storage)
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
