"""`sweep_plain` as one Triton kernel. Each program keeps a tile of rows in registers while it rounds every column."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .formats import NumberFormat
from .kernels import kernel_levels

TILE_ROWS = 16
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}  # a fused multiply-add would round differently


@triton.jit
def _nearest(
    x: tl.tensor, low: tl.constexpr, high: tl.constexpr, lowest: tl.constexpr, shift: tl.constexpr
) -> tl.tensor:
    """Ties go to even. Adding 1.5 * 2 ** 23 steps of the grid leaves no bits below a step."""
    x = tl.minimum(tl.maximum(x, low), high)
    if shift:  # a float's step follows its exponent
        exponent = tl.maximum(x.to(tl.int32, bitcast=True) & 0x7F800000, lowest)
        shifter = (exponent + shift).to(tl.float32, bitcast=True)
    else:
        shifter = tl.full(x.shape, 1.5 * 2**23, tl.float32)
    return (x + shifter) - shifter


@triton.jit
def sweep_kernel(
    values_at: tl.tensor,
    feedback_at: tl.tensor,
    steps_at: tl.tensor,
    codes_at: tl.tensor,
    errors_at: tl.tensor,
    rows: tl.int32,
    values_stride: tl.int32,
    feedback_stride: tl.int32,
    feedback_row_stride: tl.int32,
    steps_stride: tl.int32,
    steps_column_stride: tl.int32,
    results_stride: tl.int32,
    columns: tl.constexpr,
    tile_columns: tl.constexpr,
    tile_rows: tl.constexpr,
    low: tl.constexpr,
    high: tl.constexpr,
    lowest: tl.constexpr,
    shift: tl.constexpr,
) -> None:
    """A plain `_stride` is from one linear of the batch to the next."""
    linear = tl.program_id(1).to(tl.int64)
    row = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)
    column = tl.arange(0, tile_columns)
    inside = (column < columns)[:, None] & (row < rows)[None, :]
    tile = column[:, None] * rows + row[None, :]
    values_at += linear * values_stride + tile
    codes_at += linear * results_stride + tile
    errors_at += linear * results_stride + tile
    feedback_at += linear * feedback_stride + column * feedback_row_stride
    steps_at += linear * steps_stride + row

    values, errors = tl.load(values_at, inside, 0.0), tl.load(errors_at, inside, 0.0)
    codes = tl.zeros_like(values)
    for done in range(columns):
        j = columns - 1 - done
        this = (column == j)[:, None]
        step = tl.load(steps_at + j * steps_column_stride, row < rows, 1.0)
        code = _nearest(tl.div_rn(tl.sum(tl.where(this, values, 0.0), 0), step), low, high, lowest, shift)
        rounded = code * step
        error = tl.sum(tl.where(this, errors, 0.0), 0) - rounded
        shares = tl.load(feedback_at + j, column < j, 0.0)
        codes = tl.where(this, code[None, :], codes)
        errors = tl.where(this, error[None, :], errors)
        values = tl.where(this, values - rounded[None, :], values + shares[:, None] * error[None, :])
    tl.store(values_at, values, inside)
    tl.store(codes_at, codes, inside)
    tl.store(errors_at, errors, inside)


def constants(columns: int, format: NumberFormat) -> dict[str, int | float]:
    """What the kernel is compiled for."""
    low, high, lowest, shift = kernel_levels(format)
    sizes = {"columns": columns, "tile_columns": triton.next_power_of_2(columns), "tile_rows": TILE_ROWS}
    return sizes | {"low": float(low), "high": float(high), "lowest": int(lowest), "shift": int(shift)}


def sweep(values: Tensor, feedback: Tensor, steps: Tensor, codes: Tensor, errors: Tensor, format: NumberFormat) -> None:
    """Each linear's `values`, `codes` and `errors` must be contiguous, and the last two equally far apart."""
    batch, columns, rows = values.shape
    assert all(each[0].is_contiguous() for each in (values, codes, errors))
    assert batch == 1 or codes.stride(0) == errors.stride(0)
    feedback, steps = feedback.contiguous(), steps.contiguous().expand_as(values)
    strides = (values.stride(0), *feedback.stride()[:2], *steps.stride()[:2], codes.stride(0))
    with torch.cuda.device_of(values):
        sweep_kernel[triton.cdiv(rows, TILE_ROWS), batch](
            values, feedback, steps, codes, errors, rows, *strides, **constants(columns, format), **OPTIONS
        )
