"""Rounding that also passes each row's error on to other rows, given the Hessian of the loss in a linear's outputs.

The loss is tr(G E H E') for an error E, as in YAQA (Tseng et al., 2025). Rows are settled a group at a time, as in
TurboBoA (Kim et al., 2026), so that the solver for a group is the one for independent rows.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .solver import damped_cholesky, mean_energy
from .weight import from_codes

_GROUPS = 16
_LEAST_DAMPING = 0.01  # of the mean, for outputs that no gradient reached


@dataclass(frozen=True)
class Sensitivity:
    """G, as blocks along its diagonal: one for each attention head, or one for all."""

    blocks: Tensor  # [blocks, size, size]
    damping: float  # of each output's own energy


def solve_two_sided(
    weights: Tensor, sensitivity: Sensitivity, solve: Callable[[Tensor], tuple[Tensor, Tensor]], name: str
) -> tuple[Tensor, Tensor]:
    """Codes and scales for a batch of one linear. `solve` gives them for rows that are taken to be independent.

    The rows that matter most go first, from every block at once.
    """
    (weight,), blocks = weights, sensitivity.blocks
    count, size, _ = blocks.shape
    energies = blocks.diagonal(dim1=1, dim2=2)
    orders = (energies * weight.square().sum(1).view(count, size)).argsort(stable=True)
    dampings = sensitivity.damping * energies + _LEAST_DAMPING * mean_energy(blocks)
    upper = damped_cholesky(blocks, dampings, name, orders)[0].mT
    rows = orders + size * torch.arange(count, device=weight.device)[:, None]

    errors, step = weight[rows], math.ceil(size / _GROUPS)
    solved, settled_rows = [], []
    for start in reversed(range(0, size, step)):
        group, settled = slice(start, start + step), slice(start + step, None)
        passed_on = upper[:, group, settled] @ errors[:, settled]
        targets = errors[:, group] + torch.linalg.solve_triangular(upper[:, group, group], passed_on, upper=True)
        solved.append(solve(targets.flatten(0, 1)[None]))
        errors[:, group] -= from_codes(*solved[-1]).view(targets.shape)
        settled_rows.append(rows[:, group].flatten())
    places = torch.cat(settled_rows).argsort()
    codes, scales = (torch.cat(parts, 1)[:, places] for parts in zip(*solved, strict=True))
    return codes, scales
