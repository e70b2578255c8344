"""Fused CPU loops. Each has a plain torch twin in `rounding`, `weight` or `solver`, and gives the same bytes.

A row is widened into a buffer that stays in the cache, and every later step reads it there. The loops share one
file because numba's cache does not notice a change to a helper in another.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from numpy import float32 as f32
from numpy import ndarray as Array
from numpy import uint32 as u32
from torch import Tensor

from .formats import NumberFormat

# Without the GIL, so that threads share out the tiles; with IEEE division, so that loops vectorize.
_OPTIONS = {"nogil": True, "error_model": "numpy"}


def kernel(function: Callable, **options: Any) -> Any:
    """Compile on first use, and cache beside the source or in the user's cache folder, if either can be written."""
    try:
        return numba.njit(cache=True, **_OPTIONS, **options)(function)
    except RuntimeError:  # numba found no folder to write to
        return numba.njit(**_OPTIONS, **options)(function)


def summing_kernel(function: Callable) -> Any:
    """A kernel whose sums may be reordered. Never for arithmetic that decides a code."""
    return kernel(function, fastmath={"reassoc"})


def inline(function: Callable) -> Any:
    return numba.njit(inline="always", **_OPTIONS)(function)


_SWEEP_ROWS = 512  # that are swept together, so that their block stays in the cache


Levels = tuple[f32, f32, u32, u32]


def kernel_levels(format: NumberFormat) -> Levels:
    """A format as the kernels take it: its ends, and for a float two terms for its exponent's bits, or else zeros."""
    if format.mantissa_bits is None:
        return f32(format.low), f32(format.high), u32(0), u32(0)
    shift = ((23 - format.mantissa_bits) << 23) + (1 << 22)
    return f32(format.low), f32(format.high), u32((127 + format.lowest_exponent) << 23), u32(shift)


@inline
def _nearest_float(x: f32, lowest: u32, shift: u32) -> f32:
    """Adding 1.5 * 2 ** 23 steps leaves no bits below a step."""
    shifter = u32(max(u32(f32(x).view(u32) & u32(0x7F800000)), lowest) + shift).view(f32)
    return f32(np.copysign((x + shifter) - shifter, x))


@inline
def _nearest(x: f32, levels: Levels) -> f32:
    """Ties go to even."""
    low, high, lowest, shift = levels
    x = low if x < low else high if x > high else x
    return _nearest_float(x, lowest, shift) if shift else np.rint(x)


@inline
def _fp8_byte(level: f32) -> u32:
    bits = f32(level).view(u32)
    size = u32(bits & u32(0x7FFFFFFF))
    normal = u32(u32(size >> u32(20)) - u32(120 << 3))
    subnormal = u32(f32(abs(level) + f32(2**14)).view(u32) & u32(7))
    return u32((normal if size >= u32(121 << 23) else subnormal) | u32(u32(bits >> u32(24)) & u32(0x80)))


@summing_kernel
def _squares(x: Array) -> f32:
    total = f32(0)
    for j in range(len(x)):
        total += x[j] * x[j]
    return total


@kernel
def _round_row(row: Array, rest: Array, levels: Levels, smallest: f32, codes: Array, scale: Array, sums: Array) -> None:
    """`scale` has one entry: used if above zero, else set from the peak. `row` and `rest` are overwritten."""
    low, high, lowest, shift = levels
    bits, top = row.view(u32), u32(0)
    for j in range(len(row)):
        top = max(top, u32(bits[j] & u32(0x7FFFFFFF)))  # as integers, NaN and infinity are the largest of all
    peak = u32(top).view(f32)
    if not np.isfinite(peak):
        scale[0] = peak
    elif scale[0] == 0:
        scale[0] = max(peak / high, smallest)
    step = scale[0]
    if shift:
        for j in range(len(row)):
            x = row[j] / step
            level = _nearest_float(low if x < low else high if x > high else x, lowest, shift)
            row[j], rest[j], codes[j] = x, x - level, _fp8_byte(level)
    else:
        for j in range(len(row)):
            x = row[j] / step
            level = np.rint(low if x < low else high if x > high else x)
            row[j], rest[j], codes[j] = x, x - level, np.int32(level)
    sums[0], sums[1] = _squares(rest) * np.float64(step) ** 2, _squares(row) * np.float64(step) ** 2


@kernel
def _round_floats(
    halves: Array, kind: int, levels: Levels, smallest: f32, codes: Array, scale: Array, sums: Array
) -> None:
    """`halves` is the weight seen as 16-bit words; `kind` is 0 for bf16, 1 for fp16, 2 for float32."""
    row, rest = np.empty(codes.shape[1], f32), np.empty(codes.shape[1], f32)
    for i in range(len(codes)):
        words = halves[i]
        if kind == 0:
            for j in range(len(row)):
                row[j] = u32(u32(words[j]) << u32(16)).view(f32)
        elif kind == 1:
            for j in range(len(row)):
                size = u32(u32(words[j]) & u32(0x7FFF))
                value = u32(u32(size << u32(13)) + u32(112 << 23)).view(f32)
                value = f32(np.int32(size)) * f32(2**-24) if size < u32(0x400) else value
                value = f32(np.inf) if size >= u32(0x7C00) else value
                row[j] = -value if words[j] >= 0x8000 else value
        else:
            singles = words.view(f32)
            for j in range(len(row)):
                row[j] = singles[j]
        _round_row(row, rest, levels, smallest, codes[i], scale[i], sums[i])


@kernel
def _round_codes(
    stored: Array,
    table: Array,
    scales: Array,
    zeros: Array,
    size: int,
    groups: Array,
    levels: Levels,
    smallest: f32,
    codes: Array,
    scale: Array,
    sums: Array,
) -> None:
    """An empty `table` means int8; empty `groups` mean runs of `size` columns."""
    row, rest = np.empty(codes.shape[1], f32), np.empty(codes.shape[1], f32)
    for i in range(len(codes)):
        raw = stored[i]
        if len(table):
            for j in range(len(row)):
                row[j] = table[raw[j]]
        else:
            for j in range(len(row)):
                row[j] = np.int8(raw[j])
        for j in range(len(groups)):
            row[j] = (row[j] - zeros[i, groups[j]]) * scales[i, groups[j]]
        for g in range(0 if len(groups) else scales.shape[1]):
            run, zero, factor = row[g * size : (g + 1) * size], zeros[i, g], scales[i, g]
            for j in range(len(run)):
                run[j] = (run[j] - zero) * factor
        _round_row(row, rest, levels, smallest, codes[i], scale[i], sums[i])


def _array(tensor: Tensor, dtype: torch.dtype | None = None) -> Array:
    return tensor.detach().contiguous().view(dtype or tensor.dtype).numpy()


def _results(shape: torch.Size, scale: Tensor | None) -> tuple[Array, Array, Array]:
    given = np.zeros((shape[0], 1), f32) if scale is None else _array(scale).copy()
    return np.empty(shape, np.uint8), given, np.empty((shape[0], 2))


def round_floats(weight: Tensor, format: NumberFormat, smallest: float, scale: Tensor | None) -> tuple[Tensor, ...]:
    kind = {torch.bfloat16: 0, torch.float16: 1}.get(weight.dtype, 2)
    results, halves = _results(weight.shape, scale), _array(weight if kind < 2 else weight.float(), torch.uint16)
    _round_floats(halves, kind, kernel_levels(format), f32(smallest), *results)
    return tuple(map(torch.from_numpy, results))


def round_codes(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    group_size: int,
    group_index: Tensor | None,
    format: NumberFormat,
    smallest: float,
    scale: Tensor | None,
) -> tuple[Tensor, ...]:
    results = _results(codes.shape, scale)
    _round_codes(
        _array(codes, torch.uint8),
        _table(codes.dtype) if codes.is_floating_point() else np.empty(0, f32),
        _array(scales),
        np.zeros(scales.shape, f32) if zeros is None else _array(zeros),
        group_size if scales.shape[1] > 1 else codes.shape[1],
        np.empty(0, u32) if group_index is None else _array(group_index).astype(u32),
        kernel_levels(format),
        f32(smallest),
        *results,
    )
    return tuple(map(torch.from_numpy, results))


@kernel
def _search_scales(
    sizes: Array, weights: Array, outer: f32, steps: Array, scale_levels: Levels, levels: Levels, best: Array
) -> None:
    """`sizes` and `weights` are [place in a group, group], so that every loop runs along the groups."""
    _, high, lowest, shift = levels
    _, widest, narrowest_bits, scale_shift = scale_levels
    narrowest, groups = u32(narrowest_bits).view(f32), len(best)
    middle, least = np.zeros(groups, f32), np.full(groups, np.inf, f32)
    trial, inverse, error = np.empty(groups, f32), np.empty(groups, f32), np.empty(groups, f32)
    for j in range(len(sizes)):
        size = sizes[j]
        for g in range(groups):
            middle[g] = size[g] if size[g] > middle[g] else middle[g]
    for g in range(groups):
        middle[g] = _nearest_float(min(max(middle[g] / high / outer, narrowest), widest), narrowest_bits, scale_shift)
        best[g] = middle[g] * outer
    bits = middle.view(np.int32)
    for step in steps:
        for g in range(groups):
            trial[g] = min(max(np.int32(bits[g] + step).view(f32), narrowest), widest) * outer
            inverse[g], error[g] = f32(1) / trial[g], f32(0)
        for j in range(len(sizes)):
            size, weight = sizes[j], weights[j]
            for g in range(groups):
                x = size[g] * inverse[g]
                rest = size[g] - _nearest_float(high if x > high else x, lowest, shift) * trial[g]
                error[g] += rest * rest * weight[g]
        for g in range(groups):
            best[g] = trial[g] if error[g] < least[g] else best[g]
            least[g] = error[g] if error[g] < least[g] else least[g]


@kernel
def _round_groups(
    values: Array,
    weights: Array,
    outer: f32,
    steps: Array,
    scale_levels: Levels,
    levels: Levels,
    codes: Array,
    scale: Array,
    sums: Array,
) -> None:
    low, high, lowest, shift = levels
    (size, groups), sizes = weights.shape, np.empty_like(weights)
    step, rest = np.empty(size * groups, f32), np.empty(size * groups, f32)
    for i in range(len(values)):
        row, row_codes, row_scale = values[i], codes[i], scale[i]
        for g in range(groups):
            for j in range(size):
                sizes[j, g] = abs(row[u32(g * size + j)])
        _search_scales(sizes, weights, outer, steps, scale_levels, levels, row_scale)
        for g in range(groups):
            for j in range(size):
                step[u32(g * size + j)] = row_scale[g]
        for j in range(len(row)):
            x = row[j] / step[j]
            level = _nearest_float(low if x < low else high if x > high else x, lowest, shift)
            rest[j], row_codes[j] = row[j] - level * step[j], _fp8_byte(level)
        sums[i, 0], sums[i, 1] = _squares(rest), _squares(row)


def round_groups(values: Tensor, format: NumberFormat, outer: float, importance: Tensor) -> tuple[Tensor, ...]:
    scales, (rows, columns) = format.group_scales, values.shape
    assert scales and scales.format.mantissa_bits is not None
    results = np.empty((rows, columns), np.uint8), np.empty((rows, columns // scales.size), f32), np.empty((rows, 2))
    steps = np.array(scales.steps, np.int32) << (23 - scales.format.mantissa_bits)
    weights, levels = _array(importance.view(-1, scales.size).T), map(kernel_levels, (scales.format, format))
    _round_groups(_array(values), weights, f32(outer), steps, *levels, *results)
    return tuple(map(torch.from_numpy, results))


@cache
def _table(dtype: torch.dtype) -> Array:
    return torch.arange(256, dtype=torch.uint8).view(dtype).float().numpy()


@kernel
def _look_up(codes: Array, table: Array, out: Array) -> None:
    for j in range(len(codes)):
        out[j] = table[codes[j]]


def look_up(codes: Tensor) -> Tensor:
    """One-byte floats as float32."""
    out = torch.empty(codes.shape, dtype=torch.float32)
    _look_up(_array(codes.reshape(-1), torch.uint8), _table(codes.dtype), out.view(-1).numpy())
    return out


@kernel
def _fake_quantize(x: Array, scale: f32, levels: Levels, out: Array) -> None:
    for j in range(len(x)):
        out[j] = _nearest(x[j] / scale, levels) * scale


def fake_quantize(x: Tensor, scale: float, format: NumberFormat) -> Tensor:
    out = torch.empty(x.shape, dtype=torch.float32)
    _fake_quantize(_array(x.reshape(-1)), f32(scale), kernel_levels(format), out.view(-1).numpy())
    return out


@kernel
def _split_nibbles(packed: Array, flip: int, out: Array) -> None:
    for j in range(len(packed)):
        byte = np.uint8(packed[j] ^ flip)
        out[j] = np.uint8((byte & 15) - 8) | (np.uint16(np.uint8((byte >> 4) - 8)) << 8)


def split_nibbles(packed: Tensor, unsigned: bool) -> Tensor:
    """Each byte as two int8 values, the low half first."""
    source = _array(packed, torch.uint8)
    out = np.empty(source.shape, np.uint16)
    _split_nibbles(source.reshape(-1), np.uint8(0 if unsigned else 0x88), out.reshape(-1))
    return torch.from_numpy(out.view(np.int8))


@kernel
def _sweep(values: Array, feedback: Array, steps: Array, codes: Array, errors: Array, levels: Levels) -> None:
    for first in range(0, values.shape[1], _SWEEP_ROWS):
        last = first + _SWEEP_ROWS
        for j in range(len(values) - 1, -1, -1):
            value, code, error = values[j, first:last], codes[j, first:last], errors[j, first:last]
            step = steps[min(j, len(steps) - 1), first:last]
            for k in range(len(values) - 1, j, -1):
                share, settled = feedback[j, k], errors[k, first:last]
                for r in range(len(value)):
                    value[r] += share * settled[r]
            for r in range(len(value)):
                code[r] = _nearest(value[r] / step[r], levels)
            for r in range(len(value)):
                value[r] -= code[r] * step[r]
                error[r] -= code[r] * step[r]


def sweep(values: Tensor, feedback: Tensor, steps: Tensor, codes: Tensor, errors: Tensor, format: NumberFormat) -> None:
    _sweep(values.numpy(), _array(feedback), _array(steps), codes.numpy(), errors.numpy(), kernel_levels(format))
