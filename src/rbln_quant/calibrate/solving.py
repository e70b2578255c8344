"""From the moments of a feed's inputs to its readers' codes and scales."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..families import Feed
from ..planning import Plan, steps
from ..quant.factor import ridge_fit
from ..quant.rounding import TORCH_DTYPE, scale_for
from ..quant.solver import Solver
from ..quant.two_sided import Sensitivity, solve_two_sided
from ..quant.weight import QuantizedWeight, from_codes
from ..results import significant
from ..runtime.block import Block
from ..runtime.ranks import Ranks
from .moments import Moments

# Damping that is added for each input channel per token. With no tokens at all, the solver rounds to the nearest.
_SCARCITY_DAMPING = 0.1
_ERROR_ROWS = 128  # on which the manifest's error is taken


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))


@dataclass(frozen=True, kw_only=True)
class FeedSolver:
    plan: Plan
    settings: steps.Solve
    ranks: Ranks
    block: Block
    sensitivities: dict[str, Sensitivity]  # by linear, where known; they are used up

    def solve(self, feeds: Sequence[Feed], moments: Sequence[Moments], tokens: Sequence[int]) -> None:
        """Feeds of one shape, together. The fewer a feed's tokens, the more damping, and the less it is refitted.

        `cross` pairs an entry's inputs with their error, and an exit's with the outputs that it should give.
        """
        hessians, crosses = _stacked([each.hessian for each in moments]), _stacked([each.cross for each in moments])
        counts = hessians.new_tensor(tokens).clamp(min=1)[:, None]
        targets = self._refitted(feeds, hessians=hessians, crosses=crosses, tokens=counts)
        dampings = self.settings.damping + _SCARCITY_DAMPING * hessians.shape[1] / counts
        solver = Solver.prepare(hessians, self.plan.grid.dtype, dampings, self.block.full_name(feeds[0].readers[0]))
        boosted = (dampings * solver.boosts).where(solver.boosts > 1, 0)[:, 0].tolist()

        heights = [self.block.spec.linears[name].shape[0] for name in feeds[0].readers]
        by_reader = zip(*(feed.readers for feed in feeds), strict=True)
        for names, target in zip(by_reader, targets.split(heights, 1), strict=True):
            codes, scales = self._solve_readers(solver, names, target)
            errors = _output_errors(hessians, target, codes, scales)
            codes, scales = codes.to(TORCH_DTYPE[self.plan.grid.dtype]).cpu(), scales.cpu()
            for number, name in enumerate(names):
                reader = self.block.projections[name]
                reader.weight = QuantizedWeight(codes[number], scales[number], self.plan.grid.group_size or 0)
                reader.error, reader.damping = errors[number], boosted[number] or None

    def _refitted(self, feeds: Sequence[Feed], *, hessians: Tensor, crosses: Tensor, tokens: Tensor) -> Tensor:
        """Each feed's readers' weights, one below the other."""
        block, refit, first = self.block, self.plan.step(steps.Refit), feeds[0]
        weights = _stacked([torch.cat([block.floats(name) for name in feed.readers]) for feed in feeds])
        if refit is None:
            return weights
        scarcity = (refit.reference_tokens * block.architecture.hidden / tokens).sqrt()
        name = block.full_name(first.readers[0])
        if first.through != "norm" and all(first != branch.entry for branch in block.spec.branches):
            return ridge_fit(hessians, crosses, refit.exit_ridge * scarcity, name, priors=weights)
        if refit.entry_ridge is None:
            return weights
        return weights.add_(weights @ ridge_fit(hessians, crosses, refit.entry_ridge * scarcity, name))

    def _solve_readers(self, solver: Solver, names: Sequence[str], targets: Tensor) -> tuple[Tensor, Tensor]:
        grid = self.plan.grid
        fixed = self.ranks.max(scale_for(targets.abs().amax((1, 2)), grid.dtype)) if grid.per_tensor else None
        solve_rows = partial(self._solve_rows, solver, fixed)
        if names[0] not in self.sensitivities:
            return solve_rows(targets)
        (name,) = names
        return solve_two_sided(targets, self.sensitivities.pop(name), solve_rows, self.block.full_name(name))

    def _solve_rows(self, solver: Solver, fixed: Tensor | None, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each rank takes some of the rows."""
        height, group_size = targets.shape[1], self.plan.grid.group_size
        rows = targets[:, self.ranks.share(height)]
        codes, scales = solver.solve(rows, trials=self.settings.trials, scale=fixed, group_size=group_size)
        return self.ranks.join(codes, height), self.ranks.join(scales, height)


def _output_errors(hessians: Tensor, targets: Tensor, codes: Tensor, scales: Tensor) -> list[float]:
    """The rounding's relative error in each linear's output, on the calibration data."""
    step = max(1, targets.shape[1] // _ERROR_ROWS)
    targets, results = targets[:, ::step], from_codes(codes[:, ::step], scales[:, ::step])
    error, norm = (((rows @ hessians) * rows).sum((1, 2)).clamp(min=0) for rows in (results - targets, targets))
    return [significant(each) for each in (error / norm).sqrt().where(norm > 0, 0).tolist()]
