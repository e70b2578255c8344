"""A weight as codes and scales, and small codes packed into words, the first in the lowest bits."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from . import kernels
from .formats import NumberFormat

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_E2M1_AS_FP8 = torch.cat([_E2M1, -_E2M1]).to(torch.float8_e4m3fn).view(torch.uint8)  # by code
_E2M1_PAIRS = torch.cartesian_prod(_E2M1_AS_FP8, _E2M1_AS_FP8).flip(1).contiguous().view(torch.int16)[:, 0]  # by byte


def unpack_plain(words: Tensor, bits: int, unsigned: bool) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=words.device)
    fields = (words.contiguous().view(torch.uint8)[..., None] >> shifts & (2**bits - 1)).flatten(-2)
    half = 2 ** (bits - 1)
    return ((fields if unsigned else fields ^ half) - half).view(torch.int8)


def unpack(words: Tensor, bits: int, unsigned: bool) -> Tensor:
    """Split the last axis into signed int8 values. `unsigned` fields hold value + 2 ** (bits - 1)."""
    if bits == 4 and words.is_cpu:
        return kernels.split_nibbles(words, unsigned)
    return unpack_plain(words, bits, unsigned)


def deinterleave(values: Tensor) -> Tensor:
    """Undo AWQ's order along the last axis: each eight were stored as 0, 2, 4, 6, 1, 3, 5, 7."""
    return values.unflatten(-1, (-1, 2, 4)).transpose(-1, -2).flatten(-3)


def unpack_e2m1(packed: Tensor) -> Tensor:
    """Bytes [out, in / 2] as the fp8 codes of the same values."""
    return torch.from_numpy(_E2M1_PAIRS.numpy().take(packed.numpy())).view(torch.float8_e4m3fn)


def pack_e2m1(codes: Tensor) -> Tensor:
    """The leading five bits of e2m1's levels in fp8 count 0, 12, and then 14 to 19."""
    raw = codes.contiguous().view(torch.uint8)
    leading = raw >> 2 & 31
    fields = (leading.clamp(min=12) - 12 + (leading == 12)) | (raw >> 4 & 8)
    pairs = fields.view(torch.int16)
    return (pairs | pairs >> 4).to(torch.uint8)


def pack(codes: Tensor, bits: int) -> Tensor:
    """int8 codes [out, in] as compressed-tensors' int32 words: unsigned, and zero-padded to a whole word."""
    fields = F.pad(codes.view(torch.uint8) + 2 ** (bits - 1), (0, -codes.shape[1] % (32 // bits)))
    if bits == 4:
        fields = fields[:, 0::2] | fields[:, 1::2] << 4
    return fields.contiguous().view(torch.int32)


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
    outer: float = 1.0  # the factor of every scale that a format with group scales stores apart

    def __getitem__(self, rows: slice | Tensor) -> "QuantizedWeight":
        zero = None if self.zero is None else self.zero[rows]
        return replace(self, codes=self.codes[rows], scale=self.scale[rows], zero=zero)

    def stored_scales(self, format: NumberFormat) -> Tensor:
        """As the format stores them."""
        if format.group_scales is None:
            return self.scale
        levels = self.scale / self.outer
        if format.group_scales.format.mantissa_bits:
            return levels.to(torch.float8_e4m3fn)
        return (levels.view(torch.int32) >> 23).to(torch.uint8)  # a power of two, as its biased exponent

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
