"""The matrix product that calibration and simulation spend their time in."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor

_CAPABILITIES = torch.cpu.get_capabilities()
# torch sends float32 products to MKL, which leaves AVX-512 unused on AMD processors. oneDNN uses it. With AVX2 alone,
# MKL is the faster.
_ONEDNN = (
    bool(_CAPABILITIES.get("avx512_f"))
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
_SMALL = 1 << 24  # multiplications below which oneDNN's set-up costs more than it saves
# Without these instructions, bf16 products are a hundred times slower than float32 ones.
_IS_CAPPED = re.fullmatch(r"SSE41|AVX|AVX2.*|AVX512_CORE(_VNNI)?", os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper())
_HAS_BF16 = _ONEDNN and bool(_CAPABILITIES.get("avx512_bf16")) and not _IS_CAPPED

_in_bf16 = ContextVar("in_bf16", default=False)


@contextmanager
def bf16_products(allowed: bool) -> Iterator[None]:
    """Meanwhile, large products on a CPU with bf16 instructions are summed in float32 from bf16, and rounded to it."""
    token = _in_bf16.set(allowed and _HAS_BF16)
    try:
        yield
    finally:
        _in_bf16.reset(token)


def _rounds_operands(x: Tensor, outputs: int) -> bool:
    return _in_bf16.get() and x.is_cpu and x.dtype == torch.float32 and x.numel() * outputs > _SMALL


def _suits_onednn(x: Tensor, outputs: int) -> bool:
    return _ONEDNN and x.is_cpu and x.dtype == torch.float32 and not x.requires_grad and x.numel() * outputs > _SMALL


def _onednn_product(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight.contiguous(), None, "none", [], "")


def product(x: Tensor, weight: Tensor) -> Tensor:
    """x [..., in] times weight [out, in] transposed."""
    if _rounds_operands(x, len(weight)):
        return F.linear(x.bfloat16(), weight.bfloat16()).float()
    if _suits_onednn(x, len(weight)) and not weight.requires_grad:
        return _onednn_product(x, weight)
    return F.linear(x, weight)


def add_inner_products(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add left' right to a float32 sum, for two of [tokens, channels]."""
    if _rounds_operands(left, right.shape[1]):
        total += left.bfloat16().T @ right.bfloat16()
    else:
        total.addmm_(left.T, right)


def add_upper_strips(hessian: Tensor, x: Tensor, strips: list[slice]) -> None:
    """Add each strip of the rows of x'x, from the diagonal on.

    Never in bf16, whose rounding of a wide Hessian is as large as its damping.
    """
    if _suits_onednn(x, x.shape[1]):
        channels = x.T.contiguous()
        for strip in strips:
            hessian[strip, strip.start :] += _onednn_product(channels[strip], channels[strip.start :])
    else:
        for strip in strips:
            hessian[strip, strip.start :].addmm_(x[:, strip].T, x[:, strip.start :])
