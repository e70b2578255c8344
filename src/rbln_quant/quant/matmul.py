"""The matrix product that calibration and simulation spend their time in."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# torch sends float32 products to MKL, which runs at about half speed on AMD processors. oneDNN does not.
_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_SMALL = 1 << 24  # multiplications below which oneDNN's set-up costs more than it saves


class _OneDnnProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(x if weight.requires_grad else None, weight)
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight.contiguous(), None, "none", [], "")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = context.saved_tensors
        for_x = product(gradient, weight.T) if context.needs_input_grad[0] else None
        return for_x, None if x is None else gram(gradient, x)


def product(x: Tensor, weight: Tensor) -> Tensor:
    """x [..., in] times weight [out, in] transposed."""
    if _ONEDNN and x.is_cpu and x.dtype == torch.float32 and x.numel() * len(weight) > _SMALL:
        return _OneDnnProduct.apply(x, weight)
    return F.linear(x, weight)


def gram(a: Tensor, b: Tensor) -> Tensor:
    """The sum over tokens of a's channels times b's: [..., m], [..., n] -> [m, n]."""
    left = a.flatten(0, -2).T.contiguous()
    return product(left, left if b is a else b.flatten(0, -2).T)
