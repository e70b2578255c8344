"""Blocks for the solver's sweep. Run as a script with Triton on the path, it checks that kernel without a GPU."""

import itertools
import os

import torch

from rbln_quant.quant.formats import FP8, INT4, INT8
from rbln_quant.quant.solver import BLOCK, sweep_plain

SPREADS = {INT4: 4, INT8: 70, FP8: 200}


def swept(sweep, dtype, *, columns, grouped, device="cpu"):
    """The values, codes and errors after a block, which lies inside larger matrices as it does in the solver."""
    torch.manual_seed(0)
    rows, block = 19, slice(2, 2 + columns)
    errors = torch.randn(2, columns + 5, rows) * SPREADS[dtype] * torch.logspace(0, -5 if dtype == FP8 else 0, rows)
    errors[:, block.stop - 1, :4] = torch.tensor([0.5, 2.5, 17.0, -1000.0])  # ties, and a value past the grid
    feedback = (torch.randn(2, columns + 5, columns + 5) * 0.1).mT
    steps = torch.rand(2, columns if grouped else 1, rows) + 0.1
    steps[..., :4] = 1
    errors, feedback, steps = errors.to(device), feedback.to(device), steps.to(device)
    values, codes = errors[:, block].clone(), torch.zeros_like(errors)
    sweep(values, feedback[:, block, block], steps, codes[:, block], errors[:, block], dtype)
    return torch.cat([values, codes, errors], 1).cpu()


def check(sweep, *, columns, device="cpu"):
    for dtype, grouped in itertools.product(SPREADS, [False, True]):
        expected = swept(sweep_plain, dtype, columns=columns, grouped=grouped)
        assert torch.equal(swept(sweep, dtype, columns=columns, grouped=grouped, device=device), expected), dtype


def compiled(module, dtype):
    import triton
    from triton.backends.compiler import GPUTarget

    constants = module.constants(BLOCK, dtype)
    kinds = {name: "*fp32" if name.endswith("_at") else "i32" for name in module.sweep_kernel.arg_names}
    source = triton.compiler.ASTSource(module.sweep_kernel, kinds | dict.fromkeys(constants, "constexpr"), constants)
    return triton.compile(source, target=GPUTarget("cuda", 90, 32), options=module.OPTIONS).asm


if __name__ == "__main__":
    from rbln_quant.quant import triton_sweep

    if os.environ.get("TRITON_INTERPRET"):
        check(triton_sweep.sweep, columns=21)
    else:
        for dtype in (INT4, FP8):
            stages = compiled(triton_sweep, dtype)
            assert stages["cubin"] and "div.rn.f32" in stages["ptx"] and "fma.rn.f32" not in stages["ptx"]
    print("checked")
