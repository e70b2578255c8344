"""Error-compensating rounding: the codes and scales that keep a linear's output, given its inputs' Hessian.

GPTQ (Frantar et al., 2022) rounds one column at a time and spreads its error over the columns still to come. It is
written here as LDLQ (Chee et al., 2023), which gives the same codes from the Hessian's factor, with no inverse.

Every tensor's first dimension is a batch of linears of one shape, such as a block's experts. Inside, matrices are held
as [in, rows], so that a column of the weight is contiguous.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .factor import damped_cholesky, mean_energy
from .formats import NumberFormat
from .rounding import fake_quantize, scale_for
from .sweep import BLOCK, sweep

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
        if fixed is None:
            start, factors = self._rounding_scales(weights, group_size), self._factors(trials)
        else:
            start, factors = fixed, fixed.new_ones(1)
        widest = start.amax(2, keepdim=True)
        shares = (start / widest).clamp(min=_SMALLEST_SHARE)
        steps = shares.mT if shares.shape[2] == 1 else _picked(shares.mT, self.order // group_size)
        scales = widest.mT * factors[:, None]  # [batch, trials, rows]

        columns = _picked(weights.mT.contiguous(), self.order)[:, :, None] / scales[:, None]
        codes, losses = self._round(columns.flatten(2), steps.repeat(1, 1, len(factors)))
        best = (losses.view_as(scales).sqrt() * scales).argmin(1, keepdim=True)
        codes = codes.view_as(columns).gather(2, best[:, None].expand(-1, codes.shape[1], -1, -1))[:, :, 0]
        return _picked(codes, self.order.argsort()).mT, scales.gather(1, best).mT * shares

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
