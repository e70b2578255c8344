"""Damped Cholesky factors of batches of Hessians.

One Hessian is gigabytes in a large model, so its factor takes one buffer and no copies.
"""

import torch
from torch import Tensor

from ..errors import RblnQuantError

_GATHER_VALUES = 1 << 24
_BOOSTS = 8


def mean_energy(hessians: Tensor) -> Tensor:
    """[batch, 1]: the mean of the diagonal, or 1 if the inputs were all zero."""
    mean = hessians.diagonal(dim1=1, dim2=2).mean(1, keepdim=True)
    return mean.where(mean != 0, 1)


def _reorder(matrices: Tensor, order: Tensor, out: Tensor) -> None:
    rows = max(1, _GATHER_VALUES // order.numel())
    for chosen, part in zip(order.split(rows, 1), out.split(rows, 1), strict=True):
        picked = matrices.gather(1, chosen[..., None].expand_as(part))
        torch.gather(picked, 2, order[:, None].expand_as(part), out=part)


def damped_cholesky(matrices: Tensor, damping: Tensor, name: str, order: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The lower factor of each matrix + diag(damping) * boost, and the first boost of 1, 10, 100... that has one.

    Rows and columns are taken in `order`.
    """
    buffer = matrices.new_empty(matrices.shape)
    lower, diagonal = buffer.mT, buffer.diagonal(dim1=1, dim2=2)  # LAPACK works in place on columns
    status, boosts = matrices.new_empty(len(matrices), dtype=torch.int32), matrices.new_ones(len(matrices), 1)
    damping = damping if order is None else damping.expand_as(order).gather(1, order)
    for _ in range(_BOOSTS):
        if order is None:
            buffer.copy_(matrices)
        else:
            _reorder(matrices, order, buffer)
        diagonal.add_(damping * boosts)
        torch.linalg.cholesky_ex(lower, out=(lower, status))
        factored = (status == 0) & diagonal.isfinite().all(1)
        if factored.all():
            return lower, boosts
        boosts = boosts.where(factored[:, None], boosts * 10)
    raise RblnQuantError(f"The inputs of {name} are not finite on the calibration data. Check the model and the data.")


def ridge_fit(
    hessians: Tensor, crosses: Tensor, ridge: Tensor | float, name: str, *, priors: Tensor | None = None
) -> Tensor:
    """The [batch, out, in] maps that best predict a target from inputs x, given x'x and target'x.

    They are shrunk towards `priors`, or else towards zero, and take the place of `crosses`.
    """
    ridges = ridge * (hessians.diagonal(dim1=1, dim2=2) + mean_energy(hessians)) / 2
    lower, boosts = damped_cholesky(hessians, ridges, name)
    fitted = (crosses if priors is None else crosses.addcmul_(priors, (ridges * boosts)[:, None])).mT
    torch.linalg.solve_triangular(lower, fitted, upper=False, out=fitted)
    return torch.linalg.solve_triangular(lower.mT, fitted, upper=True, out=fitted).mT
