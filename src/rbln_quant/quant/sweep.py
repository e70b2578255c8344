"""The solver's inner loop. The plain version defines it; a CPU and a CUDA kernel give the same bytes."""

from functools import cache
from importlib.util import find_spec

from torch import Tensor

from . import kernels
from .formats import NumberFormat
from .rounding import to_codes

BLOCK = 128  # the most columns in one sweep


def sweep_plain(
    values: Tensor, feedback: Tensor, steps: Tensor, codes: Tensor, errors: Tensor, format: NumberFormat
) -> None:
    """Round a block of columns [batch, columns, rows] from the last to the first, and fill `codes`.

    `errors` come in as the weights and leave as what their codes miss. `values` come in as the weights with the
    feedback of other blocks, and leave as what rounding took off. `steps` is what a code is worth, for each column or
    once for all. `feedback[:, k, j]` is the share of column j's error that goes to the earlier column k.
    """
    steps = steps.expand_as(values)
    for j in reversed(range(values.shape[1])):
        codes[:, j] = to_codes(values[:, j] / steps[:, j], format).float()
        rounded = codes[:, j] * steps[:, j]
        values[:, j] -= rounded
        errors[:, j] -= rounded
        values[:, :j] += feedback[:, :j, j, None] * errors[:, j, None]


@cache
def _has_triton() -> bool:
    """CUDA builds of torch bring it."""
    return find_spec("triton") is not None


def sweep(values: Tensor, feedback: Tensor, steps: Tensor, codes: Tensor, errors: Tensor, format: NumberFormat) -> None:
    if values.is_cpu:
        for linear in zip(values, feedback, steps, codes, errors, strict=True):
            kernels.sweep(*linear, format)
    elif values.is_cuda and _has_triton():
        from . import triton_sweep

        triton_sweep.sweep(values, feedback, steps, codes, errors, format)
    else:
        sweep_plain(values, feedback, steps, codes, errors, format)
