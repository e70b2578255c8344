"""Turn and scale each pair of key channels to where an fp8 cache disturbs attention least.

RoPE turns a pair's two channels together, so it commutes with any further turn and gain of that pair, which the
queries can undo. fp8's error in a channel follows that channel's size, and it reaches a score through the same channel
of the query. So it matters how the keys and the queries lie to the axes.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ..families import Role
from ..quant.formats import FP8
from ..quant.rounding import fake_quantize, scale_for
from ..runtime.block import Block
from ..runtime.ranks import Ranks

_ANGLES = [step / 8 * math.pi / 2 for step in range(8)]  # a quarter turn only swaps the channels
_GAINS = [2 ** (-step / 8) for step in range(8)]  # and an octave leaves the error as it is
_STRIDE = 4  # of the tokens that are tried


def _turned(heads: Tensor, cos: Tensor | float, sin: Tensor | float) -> Tensor:
    """A head's channels are the last dimension, and a pair is one from each half."""
    first, second = heads.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


def _score_noise(queries: Tensor, keys: Tensor) -> Tensor:
    """[angles * gains, key heads, pairs], from two of [B, heads, T, D]. The first token is unlike the others."""
    scale = scale_for(2 * keys.abs().max(), FP8).log2().ceil().exp2()  # with room for a pair in one channel
    queries, keys = queries[:, :, 1::_STRIDE].unflatten(1, (keys.shape[1], -1)), keys[:, :, 1::_STRIDE]
    noises = []
    for angle in _ANGLES:
        energies = _turned(queries, math.cos(angle), math.sin(angle)).square_().sum((0, 2, 3))
        turned = _turned(keys, math.cos(angle), math.sin(angle))
        for gain in _GAINS:
            errors = fake_quantize(turned, scale / gain, FP8).sub_(turned).square_().sum((0, 2))
            noises.append((errors * energies).unflatten(1, (2, -1)).sum(1))
    return torch.stack(noises) / max(1, keys.shape[0] * keys.shape[2])


def align_keys(block: Block, batches: Iterable[tuple[Tensor, Tensor]], ranks: Ranks) -> None:
    """`batches` are the float block's queries and keys after RoPE. The K scale must then be a power of two."""
    best = ranks.sum(torch.stack([_score_noise(queries, keys) for queries, keys in batches]).sum(0)).argmin(0).cpu()
    angles, gains = torch.tensor(_ANGLES)[best // len(_GAINS)], torch.tensor(_GAINS)[best % len(_GAINS)]
    factors = {Role.QUERY: 1 / gains, Role.KEY: gains}
    for name, linear in block.spec.linears.items():
        if linear.role not in factors:
            continue
        cos, sin = factors[linear.role] * angles.cos(), factors[linear.role] * angles.sin()
        block.projections[name].weight = _with_turned_rows(block.floats(name), cos, sin)
        if (bias := f"{name}.bias") in block.vectors:
            block.vectors[bias] = _with_turned_rows(block.vectors[bias][:, None], cos, sin)[:, 0]


def _with_turned_rows(weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`cos` and `sin` are [key heads, pairs], and the query heads that share a key head turn with it."""
    heads = weight.T.unflatten(1, (len(cos), -1, 2 * cos.shape[1]))
    return _turned(heads, cos[:, None].to(weight.device), sin[:, None].to(weight.device)).flatten(1).T.contiguous()
