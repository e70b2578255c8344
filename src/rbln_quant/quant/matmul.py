"""The matrix product that calibration and simulation spend their time in."""

import torch
import torch.nn.functional as F
from torch import Tensor

# torch sends float32 products to MKL, which runs at about half speed on AMD processors. oneDNN does not.
_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_SMALL = 1 << 24  # multiplications below which oneDNN's set-up costs more than it saves


def product(x: Tensor, weight: Tensor) -> Tensor:
    """x [..., in] times weight [out, in] transposed."""
    plain = x.is_cpu and x.dtype == torch.float32 and not (x.requires_grad or weight.requires_grad)
    if _ONEDNN and plain and x.numel() * len(weight) > _SMALL:
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight.contiguous(), None, "none", [], "")
    return F.linear(x, weight)
