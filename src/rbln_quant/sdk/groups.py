"""Whether the compiler takes int4 in groups, as vllm-rbln's native path hands them over: through torch.compile."""

import os

import torch
from rebel.core.torch_compile import rbln_backend
from torch import Tensor, nn

_ROWS, _COLUMNS, _GROUP = 128, 256, 64


class _Linear(nn.Module):
    """The compiler knows a quantized linear by this pattern of operations."""

    codes: Tensor
    scale: Tensor

    def __init__(self, groups: int) -> None:
        super().__init__()
        chance = torch.Generator().manual_seed(0)
        self.register_buffer("codes", torch.randint(-8, 8, (_ROWS, _COLUMNS), generator=chance, dtype=torch.int8))
        self.register_buffer("scale", (torch.rand(_ROWS, groups, generator=chance) / 8).half())

    def forward(self, x: Tensor) -> Tensor:
        if self.scale.shape[1] == 1:
            return nn.functional.linear(x, self.codes.type(x.dtype) * self.scale)
        grouped = self.codes.view(_ROWS, -1, _GROUP).type(x.dtype) * self.scale.unsqueeze(-1)
        return nn.functional.linear(x, grouped.view(_ROWS, _COLUMNS))


def _error(groups: int) -> float:
    """Each run has a module of its own, since compiling rearranges the codes in place."""
    x = torch.randn(8, _COLUMNS, generator=torch.Generator().manual_seed(1)).half()
    expected = _Linear(groups)(x).float()
    found = torch.compile(_Linear(groups), backend=rbln_backend, fullgraph=True, dynamic=False)(x).float()
    return float((found - expected).norm() / expected.norm())


def grouped_error() -> float:
    os.environ["RBLN_QUANT_BITS"] = "4"  # the graph holds bytes, and only this says that they are int4
    try:
        _error(groups=1)
    except Exception as error:
        raise RuntimeError(
            f"not even one scale for each row compiles this way, so groups are untested: {error}"
        ) from None
    return _error(groups=_COLUMNS // _GROUP)
