"""From sums over the tokens that reach a group of linears to their codes and scales."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..families import InputGroup
from ..planning import Plan
from ..planning.steps import Solve
from ..quant.formats import Grid
from ..quant.matmul import add_inner_products, add_upper_strips
from ..quant.rounding import block_scales, code_dtype, outer_scale_for
from ..quant.solver import Solver, ridge_fit
from ..quant.two_sided import Sensitivity, solve_two_sided
from ..quant.weight import QuantizedWeight, from_codes
from ..results import FITTED, significant
from ..runtime.block import Block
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


# Damping that is added for each input channel per token. With no tokens at all, the solver rounds to the nearest.
_SCARCITY_DAMPING = 0.1
_ERROR_ROWS = 128  # on which the manifest's error is taken


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))


@dataclass(frozen=True, kw_only=True)
class GroupSolver:
    plan: Plan
    settings: Solve
    ranks: Ranks
    block: Block
    sensitivities: dict[str, Sensitivity]  # by linear, where known; they are used up

    def solve(
        self, feeds: Sequence[InputGroup], moments: Sequence[Moments], tokens: Sequence[int], *, are_exits: bool = False
    ) -> None:
        """Feeds of one shape, together. The fewer a feed's tokens, the more damping, and the less it is refitted.

        `cross` pairs the inputs with their error or, for exits, with the outputs that they should give.
        """
        first = self.block.projections[feeds[0].readers[0]]
        grid = first.grid
        if grid is None or first.treatment != FITTED:
            return
        hessians, crosses = _stacked([each.hessian for each in moments]), _stacked([each.cross for each in moments])
        counts = hessians.new_tensor(tokens).clamp(min=1)[:, None]
        targets = self._refitted(feeds, hessians=hessians, crosses=crosses, tokens=counts, are_exits=are_exits)
        dampings = self.settings.damping + _SCARCITY_DAMPING * hessians.shape[1] / counts
        solver = Solver.prepare(hessians, grid.format, dampings, self.block.full_name(feeds[0].readers[0]))
        boosted = (dampings * solver.boosts).where(solver.boosts > 1, 0)[:, 0].tolist()

        width = grid.block_size[1] if grid.block_size else None
        outers = [1.0] * len(feeds)
        if grid.format.group_scales:  # a feed's readers share theirs
            outers = [outer_scale_for(peak, grid.format) for peak in targets.abs().amax((1, 2)).tolist()]
        heights = [self.block.spec.linears[name].shape[0] for name in feeds[0].readers]
        by_reader = zip(*(feed.readers for feed in feeds), strict=True)
        for names, target in zip(by_reader, targets.split(heights, 1), strict=True):
            codes, scales = self._solve_readers(solver, names, target, grid, outers)
            errors = _output_errors(hessians, target, codes, scales, width=width)
            codes, scales = codes.to(code_dtype(grid.format)).cpu(), scales.cpu()
            for number, name in enumerate(names):
                reader = self.block.projections[name]
                reader.weight = QuantizedWeight(codes[number], scales[number], width or 0, outer=outers[number])
                reader.error, reader.damping = errors[number], boosted[number] or None

    def _refitted(
        self, feeds: Sequence[InputGroup], *, hessians: Tensor, crosses: Tensor, tokens: Tensor, are_exits: bool
    ) -> Tensor:
        """Each feed's readers' weights, one below the other."""
        block, refit, first = self.block, self.plan.method.refit, feeds[0]
        weights = _stacked([torch.cat([block.floats(name) for name in feed.readers]) for feed in feeds])
        if refit is None:
            return weights
        scarcity = (refit.reference_tokens * block.architecture.hidden / tokens).sqrt()
        name = block.full_name(first.readers[0])
        if are_exits:
            return ridge_fit(hessians, crosses, refit.exit_ridge * scarcity, name, priors=weights)
        if refit.entry_ridge is None:
            return weights
        return weights.add_(weights @ ridge_fit(hessians, crosses, refit.entry_ridge * scarcity, name))

    def _solve_readers(
        self, solver: Solver, names: Sequence[str], targets: Tensor, grid: Grid, outers: Sequence[float]
    ) -> tuple[Tensor, Tensor]:
        fixed = None  # scales that rows share, or that have few levels, are set beforehand
        if grid.format.group_scales:
            fixed = solver.group_scales(targets, outers)
        elif grid.shares_rows:
            size = grid.block_size or (targets.shape[1], targets.shape[2])
            fixed = self.ranks.max(block_scales(targets, grid.format, size))
        solve_rows = partial(self._solve_rows, solver, fixed, grid)
        if names[0] not in self.sensitivities:
            return solve_rows(targets)
        (name,) = names
        return solve_two_sided(targets, self.sensitivities.pop(name), solve_rows, self.block.full_name(name))

    def _solve_rows(self, solver: Solver, fixed: Tensor | None, grid: Grid, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each rank takes some of the rows."""
        height, width = targets.shape[1], grid.block_size[1] if grid.block_size else None
        rows = self.ranks.share(height)
        fixed = None if fixed is None else fixed[:, rows]
        codes, scales = solver.solve(targets[:, rows], trials=self.settings.trials, scale=fixed, group_size=width)
        return self.ranks.join(codes, height), self.ranks.join(scales, height)


def _output_errors(
    hessians: Tensor, targets: Tensor, codes: Tensor, scales: Tensor, *, width: int | None
) -> list[float]:
    """The rounding's relative error in each linear's output, on the calibration data."""
    step = max(1, targets.shape[1] // _ERROR_ROWS)
    targets, results = targets[:, ::step], from_codes(codes[:, ::step], scales[:, ::step], width)
    error, norm = (((rows @ hessians) * rows).sum((1, 2)).clamp(min=0) for rows in (results - targets, targets))
    return [significant(each) for each in (error / norm).sqrt().where(norm > 0, 0).tolist()]
