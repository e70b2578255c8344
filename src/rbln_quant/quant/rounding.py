"""Rounding to the NPU's grids. The plain torch code is the definition; on a CPU, kernels give the same bytes."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..scheme import CODE_RANGE
from . import kernels
from .weight import QuantizedWeight, dense, widen

TORCH_DTYPE = {"int4": torch.int8, "int8": torch.int8, "fp8": torch.float8_e4m3fn}
SMALLEST_SCALE = 2.0**-100  # keeps an all-zero row's scale, and its reciprocal, ordinary numbers
# fp8's error grows with the value, so a row's largest weights make most of it. A scale that puts the largest on one of
# these codes stores it exactly, and each of them gives the others another chance.
FP8_TOP_CODES = (448, 416, 384, 352, 320, 288, 256, 240, 224)


def to_codes(values: Tensor, dtype: str) -> Tensor:
    """The nearest code, ties to even. Clamping comes first, since a bare cast to fp8 can give NaN."""
    values = values.clamp(*CODE_RANGE[dtype])
    return (values if dtype == "fp8" else values.round()).to(TORCH_DTYPE[dtype])


def scale_for(peak: Tensor, dtype: str) -> Tensor:
    """The scale that puts a magnitude on the largest code."""
    return (peak / peak.new_full((), CODE_RANGE[dtype][1], dtype=torch.float32)).clamp(min=SMALLEST_SCALE)


def round_rows_plain(
    weight: Tensor | QuantizedWeight, dtype: str, scale: Tensor | None = None
) -> tuple[QuantizedWeight, Tensor]:
    values = dense(weight)
    scale = scale_for(values.abs().amax(1, keepdim=True), dtype) if scale is None else scale
    scaled = values / scale
    codes = to_codes(scaled, dtype)
    sums = torch.stack([(scaled - codes.float()).square().sum(1), scaled.square().sum(1)], 1)
    return QuantizedWeight(codes, scale), sums.double() * scale.double().square()


def round_rows(
    weight: Tensor | QuantizedWeight, dtype: str, scale: Tensor | None = None
) -> tuple[QuantizedWeight, Tensor]:
    """Round to one scale per row: `scale` [out, 1] if given, else the one that fits the row's peak.

    Also returns each row's squared error and squared norm, [out, 2]. A non-finite row gets a non-finite scale.
    """
    if not (weight.codes if isinstance(weight, QuantizedWeight) else weight).is_cpu:
        return round_rows_plain(weight, dtype, scale)
    settings = (*CODE_RANGE[dtype], SMALLEST_SCALE, scale)
    if isinstance(weight, QuantizedWeight):
        groups = (weight.scale, weight.zero, weight.group_size, weight.group_index)
        codes, scale, sums = kernels.round_codes(weight.codes, *groups, *settings)
    else:
        codes, scale, sums = kernels.round_floats(weight, *settings)
    return QuantizedWeight(codes.view(TORCH_DTYPE[dtype]), scale), sums


def round_rows_clipped(weight: Tensor | QuantizedWeight, dtype: str) -> tuple[QuantizedWeight, Tensor]:
    """As `round_rows`, with each row's scale searched for the least error.

    At 4 bits it pays to clip a row's peak by about one step. Clipping further lowers the weight's error but raises the
    model's, since the largest weights matter most.
    """
    values, (low, high) = dense(weight), CODE_RANGE[dtype]
    widest = torch.maximum(values.amax(1, keepdim=True) / high, values.amin(1, keepdim=True) / low)
    widest = widest.clamp(min=SMALLEST_SCALE)
    return _round_to_best(values, dtype, [widest * shrink for shrink in (1, 0.96, 0.92, 0.88)])


def round_rows_searched(weight: Tensor | QuantizedWeight) -> tuple[QuantizedWeight, Tensor]:
    """As `round_rows` to fp8, with each row's peak on the code that gives the least error."""
    values = dense(weight)
    narrowest = scale_for(values.abs().amax(1, keepdim=True), "fp8")
    return _round_to_best(values, "fp8", [narrowest * (FP8_TOP_CODES[0] / code) for code in FP8_TOP_CODES[:-1]])


def _round_to_best(values: Tensor, dtype: str, scales: list[Tensor]) -> tuple[QuantizedWeight, Tensor]:
    errors = torch.stack([round_rows(values, dtype, scale)[1][:, :1] for scale in scales])
    return round_rows(values, dtype, torch.stack(scales).gather(0, errors.argmin(0, keepdim=True))[0])


def round_groups_clipped(weight: Tensor | QuantizedWeight, dtype: str, size: int) -> tuple[QuantizedWeight, Tensor]:
    """As `round_rows_clipped`, with a scale for each whole group of `size` columns."""
    values = dense(weight)
    groups, sums = round_rows_clipped(values.reshape(-1, size), dtype)
    rounded = QuantizedWeight(groups.codes.view(values.shape), groups.scale.view(len(values), -1), size)
    return rounded, sums.unflatten(0, (len(values), -1)).sum(1)


def round_blocks(weight: Tensor | QuantizedWeight, dtype: str, size: tuple[int, int]) -> tuple[QuantizedWeight, Tensor]:
    """As `round_rows`, with one scale for each block, repeated for each of its rows. The last blocks may be short."""
    values = weight if isinstance(weight, Tensor) else weight.dequantize()
    (rows, columns), (height, width) = values.shape, size
    if rows % height or columns % width:
        values = F.pad(values, (0, -columns % width, 0, -rows % height))
    peaks = values.unflatten(1, (-1, width)).unflatten(0, (-1, height)).abs().amax(3).amax(1).float()
    scale = scale_for(peaks, dtype).repeat_interleave(height, 0)
    pieces, sums = round_rows(values.reshape(-1, width), dtype, scale.reshape(-1, 1))
    codes = pieces.codes.view(values.shape)[:rows, :columns].contiguous()
    return QuantizedWeight(codes, scale[:rows], width), sums.unflatten(0, (len(values), -1)).sum(1)[:rows]


def move_to_fp8(weight: QuantizedWeight, peak: Tensor | None = None) -> tuple[QuantizedWeight, Tensor]:
    """Another fp8 format as e4m3fn. Codes are shifted by a power of two, so only the smallest can change.

    The shift fits each row's largest code, or `peak`.
    """
    values = widen(weight.codes)
    peak = values.abs().amax(1, keepdim=True) if peak is None else peak.expand(len(values), 1)
    shift = torch.exp2(torch.log2(peak.where(peak != 0, 1) / CODE_RANGE["fp8"][1]).ceil())
    moved, sums = round_rows(values, "fp8", shift)
    return replace(moved, scale=weight.scale * shift), sums * weight.scale.double().square()


def fake_quantize_plain(x: Tensor, scale: Tensor | float, dtype: str) -> Tensor:
    return to_codes(x / scale, dtype).float() * scale


def fake_quantize(x: Tensor, scale: Tensor | float, dtype: str) -> Tensor:
    """`x` after a trip through codes with one scale."""
    if x.is_cpu and x.dtype == torch.float32:
        return kernels.fake_quantize(x, float(scale), *CODE_RANGE[dtype])
    return fake_quantize_plain(x, scale, dtype)


def fake_quantize_per_token(x: Tensor) -> Tensor:
    """Dynamic int8, with the vendor's scale: each token's peak over 127."""
    scale = (x.abs().amax(-1, keepdim=True) / 127).clamp(min=torch.finfo(torch.float32).eps)
    return (x / scale).round_().mul_(scale)
