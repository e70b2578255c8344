"""The sums over tokens that a least-squares fit needs."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from ..quant.matmul import add_inner_products, add_upper_strips
from ..runtime.ranks import Ranks

_STRIPS, _THINNEST_STRIP = 16, 192


class Moments(NamedTuple):
    hessian: Tensor  # x'x
    cross: Tensor  # y'x


def _strips(x: Tensor) -> list[slice]:
    """x'x is symmetric, so a CPU sums only its upper half, strip by strip. A GPU is quicker with one product."""
    size = x.shape[-1]
    step = max(_THINNEST_STRIP, size // _STRIPS) if x.is_cpu else size
    return [slice(start, start + step) for start in range(0, size, step)]


def weighted_moments(batches: Iterable[tuple[Tensor, Tensor, Tensor]], ranks: Ranks) -> Moments:
    """Over every rank's batches of (x, y, root of each token's weight), each [B, T, channels]."""
    sums = None
    for x, y, weights in batches:
        size = x.shape[-1]
        sums = sums or Moments(x.new_zeros(size, size), x.new_zeros(y.shape[-1], size))
        x, y = ((values * weights).flatten(0, 1) for values in (x, y))
        add_upper_strips(sums.hessian, x, _strips(x))
        add_inner_products(sums.cross, y, x)
    assert sums
    for strip in _strips(sums.hessian):
        sums.hessian[strip.stop :, strip] = sums.hessian[strip, strip.stop :].T
    return Moments(ranks.sum(sums.hessian), ranks.sum(sums.cross))
