"""The sums over tokens that a least-squares fit needs."""

from collections.abc import Iterable

from torch import Tensor

from ..quant.matmul import product
from ..runtime.ranks import Ranks

_STRIPS, _THINNEST_STRIP = 8, 192


def weighted_moments(batches: Iterable[tuple[Tensor, Tensor, Tensor]], ranks: Ranks) -> tuple[Tensor, Tensor]:
    """x'x and y'x over every rank's batches of (x, y, root of each token's weight), each [B, T, channels]."""
    hessian = cross = None
    for x, y, weights in batches:
        x, y = ((values * weights).flatten(0, 1).T.contiguous() for values in (x, y))
        if hessian is None or cross is None:
            hessian, cross = x.new_zeros(len(x), len(x)), x.new_zeros(len(y), len(x))
        step = max(_THINNEST_STRIP, len(x) // _STRIPS)
        for start in range(0, len(x), step):  # symmetric, so only the upper half is summed
            hessian[start : start + step, start:] += product(x[start : start + step], x[start:])
        cross += product(y, x)
    assert hessian is not None and cross is not None
    return ranks.sum(hessian.triu_().add_(hessian.triu(1).T)), ranks.sum(cross)
