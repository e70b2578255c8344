"""Error-compensating rounding: the codes and scales that keep a linear's output, given its inputs' Hessian.

GPTQ (Frantar et al., 2022) rounds one column at a time and spreads its error over the columns still to come.
Coordinate descent then revisits each code with all the others fixed. Rows are independent throughout.
Inside, matrices are held as [in, rows], so that a column of the weight is contiguous.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import RblnQuantError
from ..scheme import CODE_RANGE
from . import kernels
from .matmul import product
from .rounding import SMALLEST_SCALE, fake_quantize, scale_for, to_codes

_BLOCK = 32  # columns rounded between two matrix products
_SMALLEST_SHARE = 2.0**-10  # of a row's widest scale, for a group of zeros
_WORK_VALUES = 1 << 24  # rows are solved in chunks of about this many values


def sweep_plain(
    values: Tensor, couplings: Tensor, steps: Tensor, codes: Tensor, moves: Tensor, dtype: str, descend: bool
) -> None:
    """Settle a block of columns in order, filling `codes` and `moves`. Each move updates the later `values`.

    For GPTQ, `values` are the weights and a move is the rounding error over the pivot. For descent, `values` are the
    loss's negative gradient and a move is the change of weight. `steps` is what a code is worth, for each column or
    once for all.
    """
    for j, step in enumerate(steps.expand_as(values)):
        pivot = couplings[j, j]
        level = to_codes(codes[j] + values[j] / (pivot * step) if descend else values[j] / step, dtype).float()
        moves[j] = (level - codes[j]) * step if descend else (values[j] - level * step) / pivot
        codes[j] = level
        values[j + 1 :] -= couplings[j, j + 1 :, None] * moves[j]


def sweep(
    values: Tensor, couplings: Tensor, steps: Tensor, codes: Tensor, moves: Tensor, dtype: str, descend: bool
) -> None:
    if values.is_cpu:
        kernels.sweep(values, couplings, steps, codes, moves, *CODE_RANGE[dtype], descend)
    else:
        sweep_plain(values, couplings, steps, codes, moves, dtype, descend)


def _of_block(steps: Tensor, block: slice) -> Tensor:
    return steps if len(steps) == 1 else steps[block]


def damped_cholesky(matrix: Tensor, damping: Tensor, name: str) -> tuple[Tensor, float]:
    """The lower factor of matrix + diag(damping) * boost, for the first boost of 1, 10, 100... that has one."""
    for boost in (10.0**power for power in range(8)):
        damped = matrix.clone()
        damped.diagonal().add_(damping * boost)
        lower, failed = torch.linalg.cholesky_ex(damped)
        if not failed and lower.diagonal().isfinite().all():
            return lower, boost
    raise RblnQuantError(f"The inputs of {name} are not finite on the calibration data. Check the model and the data.")


def mean_energy(hessian: Tensor) -> Tensor:
    """The mean of the diagonal, or 1 if the inputs were all zero."""
    mean = hessian.diagonal().mean()
    return mean.where(mean != 0, 1)


def ridge_fit(hessian: Tensor, cross: Tensor, ridge: float, name: str) -> Tensor:
    """The [out, in] map that best predicts a target from inputs x, given x'x and target'x, shrunk towards zero."""
    lower, _ = damped_cholesky(hessian, ridge * (hessian.diagonal() + mean_energy(hessian)) / 2, name)
    return torch.cholesky_solve(cross.T, lower).T


@dataclass(frozen=True)
class Solver:
    dtype: str
    order: Tensor  # columns, by falling input energy
    hessian: Tensor  # damped, in that order
    upper: Tensor  # upper' @ upper is the Hessian's inverse
    damping: float

    @classmethod
    def prepare(cls, hessian: Tensor, dtype: str, damping: float, name: str) -> "Solver":
        backwards = hessian.diagonal().argsort(stable=True)
        hessian = hessian[backwards[:, None], backwards].div_(mean_energy(hessian))
        lower, boost = damped_cholesky(hessian, hessian.new_tensor(damping), name)
        hessian.diagonal().add_(damping * boost)
        identity = torch.eye(len(hessian), device=hessian.device)
        inverse = torch.linalg.solve_triangular(lower, identity, upper=False, out=identity)
        del lower  # each of these is gigabytes in a large model
        hessian = hessian.flip(0, 1)
        return cls(dtype, backwards.flip(0), hessian, inverse.flip(0, 1), damping * boost)

    def solve(
        self, weight: Tensor, *, trials: int, passes: int, scale: float | None = None, group_size: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Codes [out, in] as floats, and scales [out, groups]: a row's best of `trials`, or else `scale`."""
        chunks = weight.split(max(1, _WORK_VALUES // (trials * weight.shape[1])))
        solved = (self._solve_rows(rows, trials, passes, scale, group_size or weight.shape[1]) for rows in chunks)
        codes, scales = zip(*solved, strict=True)
        return torch.cat(codes)[:, self.order.argsort()], torch.cat(scales)

    def _solve_rows(
        self, weight: Tensor, trials: int, passes: int, fixed: float | None, group_size: int
    ) -> tuple[Tensor, Tensor]:
        """A row's groups keep the proportions of their scales, and the trials and the refit move them together."""
        if not len(weight):
            return weight, weight[:, ::group_size]
        start = self._rounding_scales(weight, group_size) if fixed is None else weight.new_full((len(weight), 1), fixed)
        widest = start.amax(1, keepdim=True)
        shares = (start / widest).clamp(min=_SMALLEST_SHARE)
        steps = shares if shares.shape[1] == 1 else shares[:, self.order // group_size]
        scales = widest * self._factors(trials).to(weight.device)[:, None, None] if fixed is None else widest[None]

        weight = weight[:, self.order]
        codes, losses = self._round((weight / scales).flatten(0, 1), steps.repeat(len(scales), 1))
        best = (losses.view(scales.shape).sqrt() * scales).argmin(0)[:, 0], torch.arange(len(weight))
        codes, scale = codes.unflatten(0, scales.shape[:2])[best], scales[best]
        for done in range(passes + 1):
            scale = self._refit(weight, codes * steps, scale) if fixed is None else scale
            if done < passes:
                codes = self._descend(weight / scale, steps, codes)
        return codes, scale * shares

    def _rounding_scales(self, weight: Tensor, group_size: int) -> Tensor:
        """[out, groups], the best for rounding to the nearest level."""
        groups = weight.unflatten(1, (-1, group_size))
        scale = scale_for(groups.abs().amax(2), self.dtype)
        if self.dtype != "int4":
            return scale
        costs = (self.upper.diagonal() ** -2)[self.order.argsort()].view(-1, group_size)
        shrinks = torch.linspace(0.33 if len(costs) == 1 else 0.49, 0.93, 12, device=weight.device)
        scaled = groups / scale[..., None]
        errors = [(fake_quantize(scaled, shrink, "int4") - scaled).square_().mul_(costs).sum(2) for shrink in shrinks]
        return scale * shrinks[torch.stack(errors).argmin(0)]

    def _factors(self, trials: int) -> Tensor:
        """On those scales. Compensation widens a row, so they reach past plain rounding's best."""
        low, high = {"int4": (0.94, 1.16), "int8": (0.95, 1.1), "fp8": (1.1, 1.7)}[self.dtype]
        return torch.linspace(low, high, trials) if trials > 1 else torch.tensor([(low + high) / 2])

    def _round(self, scaled: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        """GPTQ on weights in units of their row's scale. Returns the codes and each row's loss."""
        targets, steps = scaled.T.contiguous(), steps.T.contiguous()
        codes, errors = torch.empty_like(targets), torch.empty_like(targets)
        for start in range(0, len(targets), _BLOCK):
            block = slice(start, start + _BLOCK)
            values = torch.addmm(targets[block], self.upper[:start, block].T, errors[:start], alpha=-1)
            couplings = self.upper[block, block]
            sweep(values, couplings, _of_block(steps, block), codes[block], errors[block], self.dtype, descend=False)
        return codes.T, errors.square_().sum(0)

    def _descend(self, scaled: Tensor, steps: Tensor, codes: Tensor) -> Tensor:
        codes, steps = codes.T.contiguous(), steps.T.contiguous()
        missing = scaled.T.contiguous() - codes * steps
        for start in range(0, len(codes), _BLOCK):
            block = slice(start, start + _BLOCK)
            pull = self.hessian[block] @ missing
            moves, couplings = torch.empty_like(pull), self.hessian[block, block]
            sweep(pull, couplings, _of_block(steps, block), codes[block], moves, self.dtype, descend=True)
            missing[block] -= moves
        return codes.T

    def _refit(self, weight: Tensor, codes: Tensor, scale: Tensor) -> Tensor:
        """The least-squares scale for fixed codes, where there is a positive one."""
        weighted = product(codes, self.hessian)
        best = (weighted * weight).sum(1, keepdim=True) / (weighted * codes).sum(1, keepdim=True)
        return best.where(best.isfinite() & (best > SMALLEST_SCALE), scale)
