"""A weight as codes and scales."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from . import kernels


def widen(codes: Tensor) -> Tensor:
    """Codes or floats as float32. On a CPU torch widens fp8 a value at a time, so a table does it."""
    if codes.is_floating_point() and codes.element_size() == 1 and codes.is_cpu:
        return kernels.look_up(codes)
    return codes.float()


def from_codes(codes: Tensor, scale: Tensor, group_size: int | None = None) -> Tensor:
    """Float codes [..., in] times the scales [..., groups] of equal runs of columns, or else of runs of that size."""
    if group_size and codes.shape[-1] % group_size:
        return codes * scale.repeat_interleave(group_size, -1)[..., : codes.shape[-1]]
    return (codes.unflatten(-1, (scale.shape[-1], -1)) * scale[..., None]).flatten(-2)


@dataclass(frozen=True)
class QuantizedWeight:
    """weight[i, j] = (codes[i, j] - zero[i, g]) * scale[i, g], where g is the group of column j."""

    codes: Tensor  # [out, in]; int8, or an fp8 dtype
    scale: Tensor  # [out, groups]; float32
    group_size: int = 0  # columns in a group; 0 for one group
    zero: Tensor | None = None  # like scale
    group_index: Tensor | None = None  # [in]; each column's group, where groups are not runs of columns

    def __getitem__(self, rows: slice | Tensor) -> "QuantizedWeight":
        zero = None if self.zero is None else self.zero[rows]
        return replace(self, codes=self.codes[rows], scale=self.scale[rows], zero=zero)

    def dequantize(self) -> Tensor:
        columns = self.codes.shape[1]
        if self.group_index is None and self.zero is None and self.group_size * self.scale.shape[1] == columns:
            return from_codes(widen(self.codes), self.scale)
        groups: Tensor | slice = slice(None)
        if self.group_index is not None:
            groups = self.group_index
        elif self.scale.shape[1] > 1:
            groups = torch.arange(self.codes.shape[1], device=self.codes.device) // self.group_size
        values = widen(self.codes)
        return (values if self.zero is None else values - self.zero[:, groups]) * self.scale[:, groups]


def dense(weight: "Tensor | QuantizedWeight") -> Tensor:
    return weight.dequantize() if isinstance(weight, QuantizedWeight) else weight.float()
