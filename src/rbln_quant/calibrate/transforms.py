"""Changes of basis that leave a float layer's function as it is, and make its weights easier to round."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..families import Architecture, Feed, O, V
from ..quant.matmul import product
from ..runtime.block import Layer

_GAIN_LIMIT = 1e3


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


def rotate_residual(layer: Layer, rotation: Tensor) -> None:
    """Make the layer work on h @ rotation.T. RMSNorm commutes with that once its weight has moved into the readers."""
    offset = layer.architecture.family.norm_offset
    for branch in layer.architecture.branches:
        key = f"{branch.entry.source}.weight"
        folded = rotation * (layer.vectors[key] + offset).to(rotation.device)
        layer.vectors[key] = torch.full_like(layer.vectors[key], 1 - offset)
        for name in branch.entry.readers:
            layer.projections[name].set_floats(product(layer.projections[name].floats(), folded))
        writer = layer.projections[branch.writer]
        writer.set_floats(product(rotation, writer.floats().T))
        if (bias := f"{branch.writer}.bias") in layer.vectors:
            layer.vectors[bias] = rotation.cpu() @ layer.vectors[bias]


def rotate_values(layer: Layer, rotation: Tensor) -> None:
    """Rotate every value head, and undo it in the output projection."""
    values, output, size = layer.projections[V], layer.projections[O], len(rotation)
    values.set_floats((rotation @ values.floats().unflatten(0, (-1, size))).flatten(0, 1))
    output.set_floats((output.floats().unflatten(1, (-1, size)) @ rotation.T).flatten(1))
    if (bias := f"{V}.bias") in layer.vectors:
        layer.vectors[bias] = (layer.vectors[bias].view(-1, size) @ rotation.cpu().T).flatten()


def _foldable(energy: Tensor, feed: Feed, architecture: Architecture) -> Tensor:
    """Average a per-channel quantity over the query heads that share a value head, as they must share its gains."""
    if feed.source != V:
        return energy
    heads = energy.unflatten(-1, (architecture.kv_heads, -1, architecture.head_dim))
    return heads.mean(-2, keepdim=True).expand_as(heads).flatten(-3)


def centred(gain: Tensor) -> Tensor:
    """Gains around 1, and bounded; a channel whose gain is undefined gets 1."""
    known = gain.isfinite() & (gain > 0)
    middle = gain[known].median() if known.any() else 1
    return (gain / middle).where(known, 1).clamp(1 / _GAIN_LIMIT, _GAIN_LIMIT)


def balance_columns(layer: Layer, feed: Feed) -> None:
    """With one scale per row, every column should use the same share of its range."""
    weight = torch.cat([layer.projections[name].floats() for name in feed.readers])
    gain = weight.new_ones(weight.shape[1])
    for _ in range(3):
        energy = F.normalize(weight / gain, dim=1).square_().mean(0)
        gain = centred(gain * _foldable(energy, feed, layer.architecture).sqrt())
    layer.rescale(feed, gain)
