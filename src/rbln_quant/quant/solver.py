"""Error-compensating rounding: the codes and scales that keep a linear's output, given its inputs' Hessian.

One Hessian is gigabytes in a large model, so its factor takes one buffer and no copies.

GPTQ (Frantar et al., 2022) rounds one column at a time and spreads its error over the columns still to come. It is
written here as LDLQ (Chee et al., 2023), which gives the same codes from the Hessian's factor, with no inverse.

Every tensor's first dimension is a batch of linears of one shape, such as a block's experts. Inside, matrices are held
as [in, rows], so that a column of the weight is contiguous.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from ..errors import RblnQuantError
from ..progress import log
from . import kernels
from .formats import INT4, NumberFormat
from .rounding import fake_quantize, round_groups_searched, scale_for, to_codes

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


BLOCK = 128  # the most columns in one sweep


def sweep_plain(
    values: Tensor, feedback: Tensor, steps: Tensor, codes: Tensor, errors: Tensor, format: NumberFormat
) -> None:
    """Round a block of columns [batch, columns, rows] from the last to the first, and fill `codes`.

    `errors` come in as the weights and leave as what their codes miss. `values` come in as the weights with the
    feedback of other blocks, and leave as what rounding took off. `steps` is what a code is worth, for each column or
    once for all. `feedback[:, k, j]` is the share of column j's error that goes to the earlier column k.
    """
    steps = steps.expand_as(values)
    for j in reversed(range(values.shape[1])):
        codes[:, j] = to_codes(values[:, j] / steps[:, j], format).float()
        rounded = codes[:, j] * steps[:, j]
        values[:, j] -= rounded
        errors[:, j] -= rounded
        values[:, :j] += feedback[:, :j, j, None] * errors[:, j, None]


@cache
def _triton_works(device: torch.device) -> bool:
    """CUDA builds of torch bring it, but its first launch needs a C compiler, which slim images lack."""
    if find_spec("triton") is None:
        return False
    try:
        from . import triton_sweep

        values, feedback, steps, codes, errors = torch.ones(5, 1, 1, 1, device=device)
        triton_sweep.sweep(values, feedback, steps, codes, errors, INT4)
    except Exception as error:  # its own, the compiler's and the driver's
        log.warning("Triton cannot run (%s), so fitting is slower, with the same result. Install a C compiler.", error)
        return False
    return True


def sweep(values: Tensor, feedback: Tensor, steps: Tensor, codes: Tensor, errors: Tensor, format: NumberFormat) -> None:
    if values.is_cpu:
        for linear in zip(values, feedback, steps, codes, errors, strict=True):
            kernels.sweep(*linear, format)
    elif values.is_cuda and _triton_works(values.device):
        from . import triton_sweep

        triton_sweep.sweep(values, feedback, steps, codes, errors, format)
    else:
        sweep_plain(values, feedback, steps, codes, errors, format)


_SMALLEST_SHARE = 2.0**-10  # of a row's widest scale, for a group of zeros
_CACHED_VALUES = 1 << 17  # that a CPU takes through every candidate scale at once


def work_values(*, on_cpu: bool) -> int:
    """About how many values are solved at once. A GPU takes an 8B model's matrices whole, with all their trials."""
    return 1 << 24 if on_cpu else 1 << 28


def _picked(matrices: Tensor, rows: Tensor) -> Tensor:
    """[batch, m, n] and [batch, k] to [batch, k, n]."""
    return matrices[torch.arange(len(rows), device=rows.device)[:, None], rows]


@dataclass(frozen=True)
class Solver:
    format: NumberFormat
    order: Tensor  # columns, by rising input energy
    feedback: Tensor  # the damped Hessian, in that order, is feedback' @ diag(costs) @ feedback
    costs: Tensor
    boosts: Tensor  # on the damping, above 1 where a Hessian had no factor with less

    @classmethod
    def prepare(cls, hessians: Tensor, format: NumberFormat, dampings: Tensor, name: str) -> "Solver":
        """`dampings` [batch, 1] are shares of a Hessian's mean diagonal."""
        order, energy = hessians.diagonal(dim1=1, dim2=2).argsort(stable=True), mean_energy(hessians)
        lower, boosts = damped_cholesky(hessians, dampings * energy, name, order)
        pivots = lower.diagonal(dim1=1, dim2=2).clone()
        return cls(format, order, lower.div_(pivots[:, None]).mT, pivots.square() / energy, boosts)

    def solve(
        self, weights: Tensor, *, trials: int, scale: Tensor | None = None, group_size: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Codes [batch, out, in] as floats, and scales [batch, out, groups].

        A row's scale is its best of `trials`, unless `scale` [batch, out, groups] gives them.
        """
        batch, _, columns = weights.shape
        height = max(1, work_values(on_cpu=weights.is_cpu) // (batch * trials * columns))
        codes, scales = torch.empty_like(weights), []
        for start in range(0, max(1, weights.shape[1]), height):
            rows = slice(start, start + height)
            fixed = None if scale is None else scale[:, rows]
            codes[:, rows], chosen = self._solve_rows(weights[:, rows], trials, fixed, group_size or columns)
            scales.append(chosen)
        return codes, torch.cat(scales, 1)

    def _solve_rows(self, weights: Tensor, trials: int, fixed: Tensor | None, group_size: int) -> tuple[Tensor, Tensor]:
        """A row's groups keep the proportions of their scales, and the trials move them together."""
        if not weights.shape[1]:
            return weights, weights[..., ::group_size]
        columns = _picked(weights.mT.contiguous(), self.order)
        if fixed is not None:
            codes, _ = self._round(columns, _picked(fixed.mT, self.order // group_size))
            return _picked(codes, self.order.argsort()).mT, fixed
        start, factors = self._rounding_scales(weights, group_size), self._factors(trials)
        widest = start.amax(2, keepdim=True)
        shares = (start / widest).clamp(min=_SMALLEST_SHARE)
        steps = shares.mT if shares.shape[2] == 1 else _picked(shares.mT, self.order // group_size)
        scales = widest.mT * factors[:, None]  # [batch, trials, rows]

        columns = columns[:, :, None] / scales[:, None]
        codes, losses = self._round(columns.flatten(2), steps.repeat(1, 1, len(factors)))
        best = (losses.view_as(scales).sqrt() * scales).argmin(1, keepdim=True)
        codes = codes.view_as(columns).gather(2, best[:, None].expand(-1, codes.shape[1], -1, -1))[:, :, 0]
        return _picked(codes, self.order.argsort()).mT, scales.gather(1, best).mT * shares

    def group_scales(self, weights: Tensor, outers: Sequence[float]) -> Tensor:
        """[batch, out, groups], for a format that has them."""
        each = zip(weights, outers, self.costs.gather(1, self.order.argsort()), strict=True)
        return torch.stack(
            [round_groups_searched(rows, self.format, outer, costs)[0].scale for rows, outer, costs in each]
        )

    def _rounding_scales(self, weights: Tensor, group_size: int) -> Tensor:
        """[batch, out, groups], the best for rounding to the nearest level."""
        groups = weights.unflatten(2, (-1, group_size))
        scale = scale_for(torch.maximum(groups.amax(3), -groups.amin(3)), self.format)
        if not self.format.clipping:
            return scale
        costs = self.costs.gather(1, self.order.argsort()).view(len(weights), 1, -1, group_size)
        shrinks = torch.linspace(0.33 if costs.shape[2] == 1 else 0.49, 0.93, 12)
        height = max(1, _CACHED_VALUES // weights[:, 0].numel()) if weights.is_cpu else weights.shape[1]
        best = []
        for rows, row_scale in zip(groups.split(height, 1), scale.split(height, 1), strict=True):
            scaled = rows / row_scale[..., None]
            errors = (fake_quantize(scaled, shrink, self.format).sub_(scaled) for shrink in shrinks.tolist())
            best.append(torch.stack([error.square_().mul_(costs).sum(3) for error in errors]).argmin(0))
        return scale * shrinks.to(scale.device, non_blocking=True)[torch.cat(best, 1)]

    def _factors(self, trials: int) -> Tensor:
        """On those scales. Compensation widens a row, so they reach past plain rounding's best."""
        if self.format.top_levels:
            top, *codes = self.format.top_levels
            spaced = codes[:: math.ceil(len(codes) / trials)]
            return torch.tensor([top / code for code in spaced]).to(self.order.device, non_blocking=True)
        low, high = self.format.trial_span
        return torch.linspace(low if trials > 1 else (low + high) / 2, high, trials, device=self.order.device)

    def _round(self, columns: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        """`columns` are in units of their row's scale, and are used up. Returns the codes and each row's loss."""
        errors, codes, losses = columns, torch.empty_like(columns), torch.zeros_like(columns[:, :1])
        parts = (each.split(BLOCK, 1) for each in (self.feedback, codes, errors))
        starts, cost_rows = range(0, columns.shape[1], BLOCK), self.costs[:, None].split(BLOCK, 2)
        blocks = list(zip(starts, cost_rows, *parts, strict=True))
        for start, costs, feedback, block_codes, block_errors in reversed(blocks):
            end = start + BLOCK
            block_steps = steps if steps.shape[1] == 1 else steps[:, start:end]
            values = torch.baddbmm(block_errors, feedback[..., end:], errors[:, end:])
            sweep(values, feedback[..., start:end], block_steps, block_codes, block_errors, self.format)
            losses.baddbmm_(costs, values.square_())
        return codes, losses
