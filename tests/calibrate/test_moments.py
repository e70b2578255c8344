import pytest
import torch

from rbln_quant.calibrate.solving import weighted_moments
from rbln_quant.quant import matmul
from rbln_quant.runtime.ranks import Ranks


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("channels", [64, 192, 500])
def test_the_hessian_is_the_float64_sum_even_while_products_are_in_bf16(monkeypatch, onednn, channels):
    if onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(matmul, "_ONEDNN", onednn)
    monkeypatch.setattr(matmul, "_HAS_BF16", True)
    monkeypatch.setattr(matmul, "_SMALL", 0)
    torch.manual_seed(channels)
    batches = [(torch.randn(2, n, channels), torch.randn(2, n, 8), torch.rand(2, n, 1)) for n in (33, 7)]

    with matmul.bf16_products(True):
        moments = weighted_moments(batches, Ranks())

    x, y, roots = (torch.cat(parts, 1).flatten(0, 1).double() for parts in zip(*batches, strict=True))
    torch.testing.assert_close(moments.hessian.double(), x.T @ (x * roots**2), rtol=0, atol=1e-4)
    torch.testing.assert_close(moments.cross.double(), y.T @ (x * roots**2), rtol=0.01, atol=0.1)
