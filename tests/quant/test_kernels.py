"""The fused kernels give the bytes of their plain torch definitions."""

import itertools
import os
import shutil
import subprocess
import sys

import pytest
import torch
from compressed_tensors.compressors import pack_to_int32
from support import ROOT, same_bytes

from rbln_quant.quant import rounding
from rbln_quant.quant import weight as packing
from rbln_quant.quant.formats import FP8, INT4, INT8
from rbln_quant.quant.weight import QuantizedWeight, widen

NUMBERS = [INT4, INT8, FP8]
FP8S = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2]


def every_value(dtype):
    kind = torch.int16 if dtype.itemsize == 2 else torch.uint8
    return torch.arange(1 << 8 * dtype.itemsize).to(kind).view(dtype)


def assert_same_rounding(weight, number, scale=None):
    (fast, fast_sums), (plain, plain_sums) = (
        f(weight, number, scale) for f in (rounding.round_rows, rounding.round_rows_plain)
    )
    assert same_bytes(fast.codes, plain.codes) and same_bytes(fast.scale, plain.scale)
    if scale is None:
        assert torch.allclose(fast_sums, plain_sums, rtol=1e-4, atol=0)


@pytest.mark.parametrize(("dtype", "number"), list(itertools.product([torch.bfloat16, torch.float16], NUMBERS)))
def test_all_65536_values(dtype, number):
    values = every_value(dtype).nan_to_num(0, 0, 0)
    shuffled = values[torch.randperm(len(values), generator=torch.Generator().manual_seed(0))]
    for rows in (values.view(-1, 64), shuffled.view(-1, 8)):
        assert_same_rounding(rows, number)
    for scale in (1, 2**-7, 0.0123, 300):  # powers of two give ties; small scales saturate
        assert_same_rounding(values.view(1, -1), number, torch.tensor([[float(scale)]]))
        assert same_bytes(
            rounding.fake_quantize(values.float(), scale, FP8),
            rounding.fake_quantize_plain(values.float(), scale, FP8),
        )
        assert torch.equal(
            rounding.fake_quantize(values.float(), scale, number),
            rounding.fake_quantize_plain(values.float(), scale, number),
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_non_finite_value_shows_in_the_scale(dtype):
    values = every_value(dtype)
    assert torch.equal(rounding.round_rows(values.view(-1, 1), FP8)[0].scale.isfinite().flatten(), values.isfinite())


def test_fp8_saturates():
    weight, _ = rounding.round_rows(torch.tensor([[448.0, 500, -1000]]), FP8, torch.ones(1, 1))
    assert weight.codes.float().tolist() == [[448, 448, -448]]


@pytest.mark.parametrize("seed", range(24))
def test_regrouping(seed):
    torch.manual_seed(seed)
    dtype, number = [torch.int8, *FP8S][seed % 4], NUMBERS[seed % 3]
    rows, columns, size = (int(torch.randint(1, top, ())) for top in (9, 300, 130))
    codes = torch.randint(256, (rows, columns), dtype=torch.uint8).view(dtype).float().nan_to_num(0, 0, 0).to(dtype)
    scale = torch.randn(rows, -(-columns // size))
    zero = torch.randint_like(scale, -8, 8) if seed % 2 else None
    index = torch.randint(scale.shape[1], (columns,)) if seed % 5 == 0 else None
    assert_same_rounding(QuantizedWeight(codes, scale, size, zero, index), number)


@pytest.mark.parametrize("dtype", FP8S)
def test_widening(dtype):
    assert same_bytes(widen(every_value(dtype)), every_value(dtype).float())


@pytest.mark.parametrize("unsigned", [False, True])
def test_unpacking(unsigned):
    words = torch.arange(256, dtype=torch.uint8).view(torch.int32).view(8, 8).T
    assert torch.equal(packing.unpack(words, 4, unsigned), packing.unpack_plain(words, 4, unsigned))


@pytest.mark.parametrize(("bits", "columns"), [(4, 64), (4, 13), (8, 64), (8, 13)])
def test_packing_matches_compressed_tensors(bits, columns):
    torch.manual_seed(0)
    codes = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (5, columns), dtype=torch.int8)
    assert torch.equal(packing.pack(codes, bits), pack_to_int32(codes, bits))


@pytest.mark.parametrize("writable", [True, False])
def test_kernels_are_cached_where_they_can_be_and_work_where_not(writable, tmp_path):
    """Permissions do not stop root, so a file stands where each cache folder would go."""
    package = shutil.copytree(
        ROOT / "src" / "rbln_quant", tmp_path / "rbln_quant", ignore=shutil.ignore_patterns("__pycache__")
    )
    (tmp_path / "home").touch()
    if not writable:
        (package / "quant" / "__pycache__").touch()
    code = (
        "import torch; from rbln_quant.quant.rounding import FP8, fake_quantize; "
        "print(fake_quantize(torch.tensor([17.0]), 1, FP8).item())"
    )
    places = {"PYTHONPATH": str(tmp_path), "HOME": str(tmp_path / "home"), "XDG_CACHE_HOME": str(tmp_path / "home")}
    assert subprocess.check_output([sys.executable, "-c", code], env=os.environ | places, text=True) == "16.0\n"
    assert bool(list(package.rglob("*.nbi"))) == writable


@pytest.mark.parametrize("seed", range(3))
def test_searched_fp8_scales_store_each_peak_exactly_and_lose_less(seed):
    weight = torch.randn(64, 128, generator=torch.Generator().manual_seed(seed)) ** 3
    scale = weight.abs().amax(1, keepdim=True) / 448
    plain = ((weight / scale).to(torch.float8_e4m3fn).float() * scale - weight).square().sum(1)
    searched = rounding.round_rows_searched(weight, FP8)[0].dequantize()
    errors = (searched - weight).square().sum(1)
    assert torch.allclose(searched.abs().amax(1), weight.abs().amax(1), rtol=1e-6)
    assert (errors <= 1.0001 * plain).all() and errors.sum() < 0.7 * plain.sum()
