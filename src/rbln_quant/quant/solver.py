"""Error-compensating rounding: the codes and row scales that keep a linear's output, given its inputs' Hessian.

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
_WORK_VALUES = 1 << 24  # rows are solved in chunks of about this many values


def sweep_plain(values: Tensor, couplings: Tensor, codes: Tensor, moves: Tensor, dtype: str, descend: bool) -> None:
    """Settle a block of columns in order, filling `codes` and `moves`. Each move updates the later `values`.

    For GPTQ, `values` are the weights and a move is the rounding error over the pivot. For descent, `values` are the
    loss's negative gradient and a move is the change of code.
    """
    for j in range(len(values)):
        level = to_codes(codes[j] + values[j] / couplings[j, j] if descend else values[j], dtype).float()
        moves[j] = level - codes[j] if descend else (values[j] - level) / couplings[j, j]
        codes[j] = level
        values[j + 1 :] -= couplings[j, j + 1 :, None] * moves[j]


def sweep(values: Tensor, couplings: Tensor, codes: Tensor, moves: Tensor, dtype: str, descend: bool) -> None:
    if values.is_cpu:
        kernels.sweep(values, couplings, codes, moves, *CODE_RANGE[dtype], descend)
    else:
        sweep_plain(values, couplings, codes, moves, dtype, descend)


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

    def solve(self, weight: Tensor, *, trials: int, passes: int, scale: float | None = None) -> tuple[Tensor, Tensor]:
        """Codes [out, in] as floats, and scales [out, 1]: the best of `trials` per row, unless `scale` is given."""
        chunks = weight[:, self.order].split(max(1, _WORK_VALUES // (trials * weight.shape[1])))
        codes, scales = zip(*(self._solve_rows(rows, trials, passes, scale) for rows in chunks), strict=True)
        return torch.cat(codes)[:, self.order.argsort()], torch.cat(scales)

    def _solve_rows(self, weight: Tensor, trials: int, passes: int, fixed: float | None) -> tuple[Tensor, Tensor]:
        if not len(weight):
            return weight, weight[:, :1]
        scales = self._candidates(weight, trials) if fixed is None else weight.new_full((1, len(weight), 1), fixed)
        codes, losses = self._round((weight / scales).flatten(0, 1))
        best = (losses.view(scales.shape).sqrt() * scales).argmin(0)[:, 0], torch.arange(len(weight))
        codes, scale = codes.unflatten(0, scales.shape[:2])[best], scales[best]
        for done in range(passes + 1):
            scale = self._refit(weight, codes, scale) if fixed is None else scale
            if done < passes:
                codes = self._descend(weight / scale, codes)
        return codes, scale

    def _candidates(self, weight: Tensor, trials: int) -> Tensor:
        """Scales to try, [trials, out, 1]. Compensation widens a row, so they reach past plain rounding's best."""
        scale = scale_for(weight.abs().amax(1, keepdim=True), self.dtype)
        low, high = {"int4": (0.94, 1.16), "int8": (0.95, 1.1), "fp8": (1.1, 1.7)}[self.dtype]
        if self.dtype == "int4":
            costs, shrinks = self.upper.diagonal() ** -2, torch.linspace(0.33, 0.93, 12, device=weight.device)
            scaled = weight / scale
            errors = torch.stack(
                [(fake_quantize(scaled, shrink, "int4") - scaled).square_() @ costs for shrink in shrinks]
            )
            scale = scale * shrinks[errors.argmin(0), None]
        factors = torch.linspace(low, high, trials) if trials > 1 else torch.tensor([(low + high) / 2])
        return scale * factors.to(weight.device)[:, None, None]

    def _round(self, scaled: Tensor) -> tuple[Tensor, Tensor]:
        """GPTQ on weights in units of their scale. Returns the codes and each row's loss."""
        targets = scaled.T.contiguous()
        codes, errors = torch.empty_like(targets), torch.empty_like(targets)
        for start in range(0, len(targets), _BLOCK):
            block = slice(start, start + _BLOCK)
            values = torch.addmm(targets[block], self.upper[:start, block].T, errors[:start], alpha=-1)
            sweep(values, self.upper[block, block], codes[block], errors[block], self.dtype, descend=False)
        return codes.T, errors.square_().sum(0)

    def _descend(self, scaled: Tensor, codes: Tensor) -> Tensor:
        codes = codes.T.contiguous()
        missing = scaled.T.contiguous() - codes
        for start in range(0, len(codes), _BLOCK):
            block = slice(start, start + _BLOCK)
            pull = self.hessian[block] @ missing
            moves = torch.empty_like(pull)
            sweep(pull, self.hessian[block, block], codes[block], moves, self.dtype, descend=True)
            missing[block] -= moves
        return codes.T

    def _refit(self, weight: Tensor, codes: Tensor, scale: Tensor) -> Tensor:
        """The least-squares scale for fixed codes, where there is a positive one."""
        weighted = product(codes, self.hessian)
        best = (weighted * weight).sum(1, keepdim=True) / (weighted * codes).sum(1, keepdim=True)
        return best.where(best.isfinite() & (best > SMALLEST_SCALE), scale)
