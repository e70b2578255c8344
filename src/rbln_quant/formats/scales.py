"""The few values that planning depends on: activation, KV and smoothing scales. Read and checked without torch."""

import math
from collections.abc import Container

from ..errors import RblnQuantError
from ..families import InputGroup
from .checkpoint import Checkpoint
from .describe import Linear, Source
from .header import TensorInfo

_REMEASURE = "Pass {flag} fp16 to do without it, or measure new scales with `rbln-quant calibrate`."


def _positive(checkpoint: Checkpoint, tensor: TensorInfo, advice: str) -> list[float]:
    values = checkpoint.numbers(tensor)
    bad = next((value for value in values if not (math.isfinite(value) and value > 0)), None)
    if bad is not None or not values:
        raise RblnQuantError(f"{tensor} holds {bad}, but a scale must be finite and above zero. {advice}")
    return values


def input_scale(checkpoint: Checkpoint, linear: Linear) -> float:
    assert linear.input_scale
    return max(_positive(checkpoint, linear.input_scale, _REMEASURE.format(flag="--activations")))


def has_input_offset(checkpoint: Checkpoint, linear: Linear) -> bool:
    zero = linear.input_zero
    return zero is not None and any(checkpoint.folder.read(zero.file, zero.offset, zero.size))


def cached_blocks(source: Source) -> list[int]:
    return [index for index, block in enumerate(source.architecture.blocks) if block.attention]


def has_kv_scales(source: Source, index: int) -> bool:
    return set("".join(x for x, _ in source.blocks[index].kv)) == {"k", "v"}


def kv_scales(source: Source, index: int) -> tuple[float, float]:
    """A layer's K and V scale. A separate scale beats a shared one; several (one per head) give their maximum."""
    separate: dict[str, float] = {}
    shared: dict[str, float] = {}
    for x, tensor in source.blocks[index].kv:
        values = _positive(source.checkpoint, tensor, _REMEASURE.format(flag="--kv-cache"))
        if x == "kv":
            shared = dict(zip("kv", values if len(values) == 2 else [max(values)] * 2, strict=True))
        elif separate.setdefault(x, max(values)) != max(values):
            raise RblnQuantError(
                f"{source.architecture.names.block(index)} has two different {x.upper()} scales, one in {tensor.name}. "
                + _REMEASURE.format(flag="--kv-cache")
            )
    found = shared | separate
    return found["k"], found["v"]


def pre_scale(checkpoint: Checkpoint, linear: Linear) -> list[float] | None:
    return _positive(checkpoint, linear.pre_scale, "Export the checkpoint again.") if linear.pre_scale else None


def pre_scale_folds(source: Source, index: int, feed: InputGroup) -> bool:
    """Whether what feeds these linears can take over their pre-scale exactly."""
    first, *others = (pre_scale(source.checkpoint, source.blocks[index].linears[name]) for name in feed.readers)
    if first is None or any(other != first for other in others):
        return False
    attention = source.architecture.blocks[index].attention
    if feed.through != "values" or attention is None:
        return True
    # Query heads that share a value head must ask the same of it.
    size, sharing = attention.head_dim, attention.heads // attention.kv_heads
    heads = [first[start : start + size] for start in range(0, len(first), size)]
    return all(head == heads[number - number % sharing] for number, head in enumerate(heads))


def check_carried(source: Source, *, inputs: Container[str], cache: bool) -> None:
    """Read, and so check, these projections' input scales, and the KV scales that will be used as they are."""
    for name, linear in source.projections():
        if name in inputs:
            input_scale(source.checkpoint, linear)
    if cache:
        for index in cached_blocks(source):
            kv_scales(source, index)


def check_stray_biases(source: Source) -> None:
    for bias in source.stray_biases:
        if any(source.checkpoint.numbers(bias)):
            raise RblnQuantError(
                f"{bias} is not zero, but config.json gives that layer no bias, so the SDK would drop it. "
                "Check attention_bias and mlp_bias in config.json."
            )
