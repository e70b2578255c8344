"""Each kernel for the solver's inner loop gives the values of the plain version."""

import os
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import pytest
import sweeps
import torch

from rbln_quant.quant.solver import BLOCK, sweep

# The Makefile puts Triton here, off the path, so that every other test runs as a CPU install does.
TRITON = str(Path(sys.prefix) / "triton")


@pytest.mark.parametrize("columns", [1, 21, BLOCK])
def test_on_a_cpu(columns):
    sweeps.check(sweep, columns=columns)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("columns", [1, 21, BLOCK])
def test_on_a_gpu(columns):
    sweeps.check(sweep, columns=columns, device="cuda")


@pytest.mark.skipif(not PathFinder.find_spec("triton", [TRITON, *sys.path]), reason="needs Triton")
@pytest.mark.parametrize("mode", [{"TRITON_INTERPRET": "1"}, {}], ids=["interpreted", "compiled for CUDA"])
def test_triton_without_a_gpu(mode, tmp_path):
    env = os.environ | mode | {"PYTHONPATH": TRITON, "TRITON_CACHE_DIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, sweeps.__file__], env=env, text=True) == "checked\n"
