"""Rounding to the NPU's grids. The plain torch code is the definition; on a CPU, kernels give the same bytes."""

import math
from dataclasses import replace
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from . import kernels
from .formats import FP8, NumberFormat
from .weight import QuantizedWeight, dense, widen

SMALLEST_SCALE = 2.0**-100  # keeps an all-zero row's scale, and its reciprocal, ordinary numbers
_WIDEST_STEP = 1.5  # which puts a group's peak on e2m1's second level


def code_dtype(format: NumberFormat) -> torch.dtype:
    """In memory. Every level of a narrower float is one of fp8's too."""
    return torch.float8_e4m3fn if format.is_float else torch.int8


def _nearest_float(values: Tensor, format: NumberFormat) -> Tensor:
    assert format.mantissa_bits is not None
    exponents = (values.frexp().exponent - 1).clamp(min=format.lowest_exponent)
    steps = torch.exp2((exponents - format.mantissa_bits).float())
    return (values / steps).round() * steps


def to_codes(values: Tensor, format: NumberFormat) -> Tensor:
    """The nearest code, ties to even. Clamping comes first, since a bare cast to fp8 can give NaN."""
    values = values.clamp(format.low, format.high)
    if format.mantissa_bits is None:
        values = values.round()
    elif format.mantissa_bits != FP8.mantissa_bits:
        values = _nearest_float(values, format)
    return values.to(code_dtype(format))


def scale_for(peak: Tensor, format: NumberFormat) -> Tensor:
    """The scale that puts a magnitude on the largest code."""
    return (peak / peak.new_full((), format.high, dtype=torch.float32)).clamp(min=SMALLEST_SCALE)


def round_rows_plain(
    weight: Tensor | QuantizedWeight, format: NumberFormat, scale: Tensor | None = None
) -> tuple[QuantizedWeight, Tensor]:
    values = dense(weight)
    scale = scale_for(values.abs().amax(1, keepdim=True), format) if scale is None else scale
    scaled = values / scale
    codes = to_codes(scaled, format)
    sums = torch.stack([(scaled - codes.float()).square().sum(1), scaled.square().sum(1)], 1)
    return QuantizedWeight(codes, scale), sums.double() * scale.double().square()


def round_rows(
    weight: Tensor | QuantizedWeight, format: NumberFormat, scale: Tensor | None = None
) -> tuple[QuantizedWeight, Tensor]:
    """Round to one scale per row: `scale` [out, 1] if given, else the one that fits the row's peak.

    Also returns each row's squared error and squared norm, [out, 2]. A non-finite row gets a non-finite scale.
    """
    if not (weight.codes if isinstance(weight, QuantizedWeight) else weight).is_cpu:
        return round_rows_plain(weight, format, scale)
    settings = (format, SMALLEST_SCALE, scale)
    if isinstance(weight, QuantizedWeight):
        groups = (weight.scale, weight.zero, weight.group_size, weight.group_index)
        codes, scale, sums = kernels.round_codes(weight.codes, *groups, *settings)
    else:
        codes, scale, sums = kernels.round_floats(weight, *settings)
    return QuantizedWeight(codes.view(code_dtype(format)), scale), sums


def round_rows_clipped(weight: Tensor | QuantizedWeight, format: NumberFormat) -> tuple[QuantizedWeight, Tensor]:
    """As `round_rows`, with each row's scale searched for the least error.

    At 4 bits it pays to clip a row's peak by about one step. Clipping further lowers the weight's error but raises the
    model's, since the largest weights matter most.
    """
    values, low, high = dense(weight), format.low, format.high
    widest = torch.maximum(values.amax(1, keepdim=True) / high, values.amin(1, keepdim=True) / low)
    widest = widest.clamp(min=SMALLEST_SCALE)
    return _round_to_best(values, format, [widest * shrink for shrink in format.clipping])


def round_rows_searched(weight: Tensor | QuantizedWeight, format: NumberFormat) -> tuple[QuantizedWeight, Tensor]:
    """As `round_rows` to a float, with each row's peak on the level that gives the least error."""
    values = dense(weight)
    narrowest = scale_for(values.abs().amax(1, keepdim=True), format)
    return _round_to_best(values, format, [narrowest * (format.high / level) for level in format.top_levels[:-1]])


def _round_to_best(values: Tensor, format: NumberFormat, scales: list[Tensor]) -> tuple[QuantizedWeight, Tensor]:
    errors = torch.stack([round_rows(values, format, scale)[1][:, :1] for scale in scales])
    return round_rows(values, format, torch.stack(scales).gather(0, errors.argmin(0, keepdim=True))[0])


def round_groups_clipped(
    weight: Tensor | QuantizedWeight, format: NumberFormat, size: int
) -> tuple[QuantizedWeight, Tensor]:
    """As `round_rows_clipped`, with a scale for each whole group of `size` columns."""
    values = dense(weight)
    groups, sums = round_rows_clipped(values.reshape(-1, size), format)
    rounded = QuantizedWeight(groups.codes.view(values.shape), groups.scale.view(len(values), -1), size)
    return rounded, sums.unflatten(0, (len(values), -1)).sum(1)


def outer_scale_for(peak: float, format: NumberFormat) -> float:
    """A power of two, with room for the widest scale that is tried on the group that holds the peak."""
    assert format.group_scales
    if not format.group_scales.has_outer:
        return 1.0
    least = _WIDEST_STEP * peak / (format.high * format.group_scales.format.high)
    return 2.0 ** math.ceil(math.log2(max(least, SMALLEST_SCALE)))


def round_groups_searched_plain(
    values: Tensor, format: NumberFormat, outer: float, importance: Tensor
) -> tuple[QuantizedWeight, Tensor]:
    scales = format.group_scales
    assert scales and scales.format.mantissa_bits is not None
    groups, weights = values.unflatten(1, (-1, scales.size)), importance.view(-1, scales.size)
    ends = (2.0**scales.format.lowest_exponent, float(scales.format.high))
    middle = _nearest_float((scale_for(groups.abs().amax(2), format) / outer).clamp(*ends), scales.format)
    least, best = torch.full_like(middle, torch.inf), middle * outer
    for step in scales.steps:  # a float's next level is the next pattern of its leading bits
        bits = middle.view(torch.int32) + (step << (23 - scales.format.mantissa_bits))
        trial = bits.view(torch.float32).clamp(*ends)[..., None] * outer
        squares = (groups - to_codes(groups * (1 / trial), format).float() * trial).square_().mul_(weights)
        error = reduce(torch.add, squares.unbind(2))  # in the kernel's order
        least, best = torch.minimum(error, least), trial[..., 0].where(error < least, best)
    weight = QuantizedWeight(to_codes(groups / best[..., None], format).flatten(1), best, scales.size, outer=outer)
    return weight, torch.stack([(values - weight.dequantize()).square().sum(1), values.square().sum(1)], 1).double()


def round_groups_searched(
    values: Tensor, format: NumberFormat, outer: float, importance: Tensor | None = None
) -> tuple[QuantizedWeight, Tensor]:
    """As `round_rows`, to a format with group scales. Each is the one of least error, weighed column by column."""
    assert format.group_scales
    importance = torch.ones_like(values[0]) if importance is None else importance
    if not values.is_cpu:
        return round_groups_searched_plain(values, format, outer, importance)
    codes, scale, sums = kernels.round_groups(values, format, outer, importance)
    return QuantizedWeight(codes.view(code_dtype(format)), scale, format.group_scales.size, outer=outer), sums


def block_scales(values: Tensor, format: NumberFormat, size: tuple[int, int]) -> Tensor:
    """[..., out, blocks]: the scale that just holds each block, repeated for each of its rows."""
    (rows, columns), (height, width) = values.shape[-2:], size
    if rows % height or columns % width:
        values = F.pad(values, (0, -columns % width, 0, -rows % height))
    peaks = values.unflatten(-1, (-1, width)).unflatten(-3, (-1, height)).abs().amax(-1).amax(-2).float()
    return scale_for(peaks, format).repeat_interleave(height, -2)[..., :rows, :]


def round_blocks(
    weight: Tensor | QuantizedWeight, format: NumberFormat, size: tuple[int, int]
) -> tuple[QuantizedWeight, Tensor]:
    """As `round_rows`, with one scale for each block, repeated for each of its rows. The last blocks may be short."""
    values = weight if isinstance(weight, Tensor) else weight.dequantize()
    (rows, columns), (height, width) = values.shape, size
    if rows % height or columns % width:
        values = F.pad(values, (0, -columns % width, 0, -rows % height))
    scale = block_scales(values, format, size)
    pieces, sums = round_rows(values.reshape(-1, width), format, scale.reshape(-1, 1))
    codes = pieces.codes.view(values.shape)[:rows, :columns].contiguous()
    return QuantizedWeight(codes, scale[:rows], width), sums.unflatten(0, (len(values), -1)).sum(1)[:rows]


def move_to_fp8(weight: QuantizedWeight, peak: Tensor | None = None) -> tuple[QuantizedWeight, Tensor]:
    """Another fp8 format as e4m3fn. Codes are shifted by a power of two, so only the smallest can change.

    The shift fits each row's largest code, or `peak`.
    """
    values = widen(weight.codes)
    peak = values.abs().amax(1, keepdim=True) if peak is None else peak.expand(len(values), 1)
    shift = torch.exp2(torch.log2(peak.where(peak != 0, 1) / FP8.high).ceil())
    moved, sums = round_rows(values, FP8, shift)
    return replace(moved, scale=weight.scale * shift), sums * weight.scale.double().square()


def fake_quantize_plain(x: Tensor, scale: Tensor | float, format: NumberFormat) -> Tensor:
    return to_codes(x / scale, format).float() * scale


def fake_quantize(x: Tensor, scale: Tensor | float, format: NumberFormat) -> Tensor:
    """`x` after a trip through codes with one scale."""
    if x.is_cpu and x.dtype == torch.float32:
        return kernels.fake_quantize(x, float(scale), format)
    return fake_quantize_plain(x, scale, format)


def fake_quantize_per_token(x: Tensor) -> Tensor:
    """Dynamic int8, with the vendor's scale: each token's peak over 127."""
    scale = (x.abs().amax(-1, keepdim=True) / 127).clamp(min=torch.finfo(torch.float32).eps)
    return (x / scale).round_().mul_(scale)
