"""How kernels are compiled."""

from collections.abc import Callable
from typing import Any

import numba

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
