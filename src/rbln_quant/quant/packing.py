"""Several small integers in one word, the first in the lowest bits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import kernels

# Twice the value of each e2m1 code, so that it is an integer; by two's complement, codes 8 to 15 index from the end.
_DOUBLED_E2M1 = torch.tensor([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], dtype=torch.int8)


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


def doubled_e2m1(nibbles: Tensor) -> Tensor:
    return _DOUBLED_E2M1[nibbles.int()]


def pack(codes: Tensor, bits: int) -> Tensor:
    """int8 codes [out, in] as compressed-tensors' int32 words: unsigned, and zero-padded to a whole word."""
    fields = F.pad(codes.view(torch.uint8) + 2 ** (bits - 1), (0, -codes.shape[1] % (32 // bits)))
    if bits == 4:
        fields = fields[:, 0::2] | fields[:, 1::2] << 4
    return fields.contiguous().view(torch.int32)
