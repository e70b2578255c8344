"""Changes of basis that leave a block's function as it is, and make it easier to round and to store.

fp8 is a floating format, so a power of two can move between codes and their scale at the cost of the smallest codes
alone. Integers leave no such choice.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..families import InputGroup
from ..quant.formats import FP8
from ..quant.rounding import to_codes
from ..quant.weight import QuantizedWeight, widen
from ..results import CARRIED, significant
from ..runtime.block import Block

_GAIN_LIMIT = 1e3


@dataclass(frozen=True)
class OuterMaps:
    """What the transforms ask of the tensors outside the blocks."""

    rotation: Tensor | None = None  # of all that writes to the residual stream
    head: Tensor | None = None  # of the head's rows; it includes the final norm's weight


def random_rotation(size: int, seed: int) -> Tensor:
    """An orthogonal matrix that spreads every channel over all the others."""
    q, r = torch.linalg.qr(torch.randn(size, size, generator=torch.Generator().manual_seed(seed)))
    return (q * r.diagonal().sign()).contiguous()


def head_rotation(size: int, seed: int) -> Tensor:
    """A Hadamard matrix with random signs, where the size has one by doubling."""
    if size & (size - 1):
        return random_rotation(size, seed)
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    signs = torch.randint(2, (size,), generator=torch.Generator().manual_seed(seed)) * 2 - 1
    return matrix * signs / math.sqrt(size)


def rotate_residual(block: Block, rotation: Tensor) -> None:
    """Make the block work on h @ rotation.T. RMSNorm commutes with that once its weight has moved into the readers."""
    offset = block.architecture.spec.norm_offset
    for branch in block.spec.branches:
        norm = f"{branch.norm}.weight"
        block.map_inputs(branch.stream_readers, rotation * (block.vectors[norm] + offset).to(rotation.device))
        block.vectors[norm] = torch.full_like(block.vectors[norm], 1 - offset)
        block.map_outputs(branch.stream_writers, rotation)


def rotate_values(block: Block, rotation: Tensor) -> None:
    """Rotate every value head, and undo it in the output projection."""
    size = len(rotation)
    for feed in block.spec.feeds:
        if feed.through != "values":
            continue
        heads = block.floats(feed.source).unflatten(0, (-1, size))
        block.projections[feed.source].weight = (rotation @ heads).flatten(0, 1)
        for name in feed.readers:
            block.projections[name].weight = (block.floats(name).unflatten(1, (-1, size)) @ rotation.T).flatten(1)
        bias = f"{feed.source}.bias"
        if bias in block.vectors:
            block.vectors[bias] = (block.vectors[bias].view(-1, size) @ rotation.cpu().T).flatten()


def _foldable(energy: Tensor, block: Block, feed: InputGroup) -> Tensor:
    """Average a per-channel quantity over the query heads that share a value head, as they must share its gains."""
    attention = block.spec.attention
    if feed.through != "values" or attention is None:
        return energy
    heads = energy.unflatten(-1, (attention.kv_heads, -1, attention.head_dim))
    return heads.mean(-2, keepdim=True).expand_as(heads).flatten(-3)


def centred(gain: Tensor) -> Tensor:
    """Gains around 1, and bounded; a channel whose gain is undefined gets 1."""
    known = gain.isfinite() & (gain > 0)
    middle = gain.where(known, torch.nan).nanmedian()
    return (gain / middle).where(known, 1).clamp(1 / _GAIN_LIMIT, _GAIN_LIMIT)


def balance_columns(block: Block, feed: InputGroup) -> None:
    """With one scale per row, every column should use the same share of its range."""
    weight = torch.cat([block.floats(name) for name in feed.readers])
    gain = weight.new_ones(weight.shape[1])
    for _ in range(3):
        energy = F.normalize(weight / gain, dim=1).square_().mean(0)
        gain = centred(gain * _foldable(energy, block, feed).sqrt())
    block.rescale(feed, gain)


SMALLEST_NORMAL = 2.0**-14
_MOST_FOR_WEIGHTS = 2.0**9  # a row's peak is then still near 1, six octaves above fp8's own subnormals
_MOST_FOR_INPUTS = 2.0**6  # inputs have outliers, so less of their range is free


def keep_scales_normal(block: Block, feed: InputGroup) -> None:
    """Call before the feed's measured input scale is folded. Codes that were carried over stay as they are."""
    readers = [block.projections[name] for name in feed.readers]
    input_scale = readers[0].input_scale
    if readers[0].grid is None or not readers[0].grid.format.is_float or input_scale is None:
        return
    shortfall = 1.0
    for reader in readers:
        assert isinstance(reader.weight, QuantizedWeight)
        codes, scale = reader.weight.codes, reader.weight.scale
        missing = torch.exp2(torch.log2(SMALLEST_NORMAL / (scale * input_scale)).ceil()).clamp(min=1)
        shift = missing.clamp(max=1 if reader.treatment == CARRIED else _MOST_FOR_WEIGHTS)
        if shift.max() > 1:
            reader.weight = QuantizedWeight(to_codes(widen(codes) / shift, FP8), scale * shift)
        in_use = (widen(codes) != 0).any(1, keepdim=True)
        shortfall = max(shortfall, float((missing / shift).where(in_use, 1).max()))
    if shortfall == 1 or math.isnan(shortfall):
        return
    for reader in readers:
        reader.input_scale = input_scale * min(shortfall, _MOST_FOR_INPUTS)
        if reader.input_range:
            reader.input_range["limit"] = significant(reader.input_scale * FP8.high)
