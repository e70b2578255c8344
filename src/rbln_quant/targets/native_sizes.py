"""The sizes that vllm-rbln's native path takes: each linear's part on a device, and the cache's blocks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ..families import Role
from .base import Contents
from .npus import CHUNK_MULTIPLE, REBEL

_USUAL_BLOCK = 1024  # which the vendor's own tests use
_LARGEST_BLOCK = 16384  # that vllm-rbln 0.12.1a8 takes
_SPLIT_BY_INPUT = (Role.ATTENTION_OUTPUT, Role.DOWN)
_FUSED_BEFORE_ANOTHER = (Role.QUERY, Role.KEY, Role.GATE)  # vLLM stacks q, k and v, and gate and up


@dataclass(frozen=True)
class Paging:
    block: int
    chunk: int
    slides: bool  # false where no sequence outgrows the window, which is then switched off


def paging(contents: Contents, length: int) -> Paging | None:
    """None if no block size suits this length.

    A block divides the length, and holds whole sliding windows. A prefill chunk must not span two blocks, which only
    the layers without a window could do. An fp8 cache needs the flash kernel, and so more than one block.
    """
    windows = contents.architecture.windows
    window = max(window or 0 for window in windows)
    slides = 0 < window < length
    if slides and all(windows):
        sizes = range(window, _LARGEST_BLOCK + 1, window)
    else:
        step = math.lcm(CHUNK_MULTIPLE, window if slides else 1)
        sizes = range(step, min(length, _LARGEST_BLOCK) + 1, step)
    blocks = [size for size in sizes if size >= CHUNK_MULTIPLE and (length % size == 0 or (slides and all(windows)))]
    if contents.scheme.quantizes_cache:
        blocks = [size for size in blocks if size != length]
    if not blocks:
        return None
    block = next((size for size in blocks if size >= _USUAL_BLOCK), blocks[-1])
    chunks = range(CHUNK_MULTIPLE, REBEL.limits.default_chunk + 1, CHUNK_MULTIPLE)
    chunk = max((size for size in chunks if block % size == 0), default=CHUNK_MULTIPLE)
    return Paging(block=block, chunk=chunk, slides=slides)


def _parts(contents: Contents, devices: int) -> Iterator[tuple[str, Role, tuple[float, float]]]:
    """Each kind of linear, with its shape on one device. Experts are dealt out whole."""
    for block in contents.architecture.with_distinct_blocks().blocks:
        for name, linear in block.projections.items():
            rows, columns = linear.shape
            ways = 1 if name in block.routed else devices
            if linear.role in (Role.KEY, Role.VALUE) and block.attention:  # a KV head is copied, never split
                ways = min(devices, block.attention.kv_heads)
            part = (rows, columns / ways) if linear.role in _SPLIT_BY_INPUT else (rows / ways, columns)
            yield name.rpartition(".")[2], linear.role, part


def width_obstacle(contents: Contents, devices: int) -> str | None:
    grid, place = contents.grid, "" if devices == 1 else f" on each of {devices} devices"
    if grid.group_size and devices > 1:
        return f"vllm-rbln's kernel for groups of {grid.group_size} fails on more than one device"
    for block in contents.architecture.blocks:
        if block.experts and len(block.experts.routed) % devices:
            return f"{devices} devices cannot share out {len(block.experts.routed)} experts evenly"
    for name, role, (rows, columns) in _parts(contents, devices):
        if rows % 1 or columns % 1:
            return f"{devices} devices cannot share out {name} evenly"
        if not grid.format.is_float:
            per_word = 32 // grid.format.bits
            if devices > 1 and columns % per_word:
                return f"{name} has {columns:.0f} inputs{place}, which are not whole words of {per_word} codes"
            continue
        assert grid.block_size
        height, width = grid.block_size
        must_be_whole = role in _FUSED_BEFORE_ANOTHER or (devices > 1 and role not in _SPLIT_BY_INPUT)
        if columns % width or (must_be_whole and rows % height):
            return f"{name} is {rows:.0f} x {columns:.0f}{place}, and block fp8 needs whole blocks of {width} there"
        if role in _SPLIT_BY_INPUT and rows <= height and columns <= width:
            return f"{name} is a single fp8 block{place}, which the vendor's tests say does not compile"
    return None
