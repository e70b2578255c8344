"""Direct transfers, at any offset and from several threads, against ordinary file access."""

import errno
import mmap
import os
import random
import runpy
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import torch
from support import CORPUS, shards

import rbln_quant
from rbln_quant.formats import decode, disk
from rbln_quant.output.writer import ShardWriter


@pytest.fixture(params=["direct", "unsupported"])
def small_thresholds(request, monkeypatch):
    def refusing(path, flags, *args, plain=os.open, **kwargs):
        if flags & disk._DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return plain(path, flags, *args, **kwargs)

    monkeypatch.setattr(disk, "LARGE_PIECE", 2 * disk.BLOCK)
    monkeypatch.setattr(disk, "LARGE_FILE", 0)
    monkeypatch.setattr(disk, "_cached", lambda *_: False)
    if request.param == "unsupported":
        monkeypatch.setattr(os, "open", refusing)


@pytest.mark.parametrize("seed", range(5))
def test_pieces(seed, small_thresholds, out):
    chance = random.Random(seed)
    data = np.frombuffer(chance.randbytes(1_000_003), np.uint8)
    pieces = list(pairwise(sorted([0, 8192, 40960, len(data), *chance.sample(range(len(data)), 60)])))
    chance.shuffle(pieces)
    out.touch()
    os.truncate(out, len(data))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda piece: disk.write_bytes(out, piece[0], data[slice(*piece)]), pieces))
    assert out.read_bytes() == data.tobytes()
    assert all(np.array_equal(disk.read_bytes(out, start, stop - start), data[start:stop]) for start, stop in pieces)
    assert len(disk.read_bytes(out, len(data) - 9000, 20000)) == 9000


@pytest.mark.parametrize(
    "name", ["ct-fp8-block-ragged", "ct-fp8-kv-phi3", "autoawq-gemm", "modelopt-int4-awq", "gptqmodel-gptq-actorder"]
)
def test_the_tile_size_changes_no_byte(name, small_thresholds, tmp_path, monkeypatch):
    rbln_quant.convert(CORPUS / name, tmp_path / "whole")
    monkeypatch.setattr(decode, "TILE_VALUES", 10_000)
    rbln_quant.convert(CORPUS / name, tmp_path / "tiled")
    assert shards(tmp_path / "whole") == shards(tmp_path / "tiled")


@pytest.mark.skipif(not disk._DIRECT, reason="needs direct transfers")
@pytest.mark.parametrize("page", [4096, 16384, 65536])
def test_direct_and_buffered_writes_share_no_page(page, out, monkeypatch):
    monkeypatch.setattr(mmap, "PAGESIZE", page)
    module = runpy.run_path(disk.__file__)["write_bytes"].__globals__
    pages = {0: set(), disk._DIRECT: set()}

    def note(path, flags, data, offset):
        if len(data):
            pages[flags].update(range(offset // page, (offset + len(data) - 1) // page + 1))

    module["_write"] = note
    for start, stop in pairwise([0, 5000, 700_001, 1_400_832, 1_410_000, 2_100_000]):
        module["write_bytes"](out, start, np.zeros(stop - start, np.uint8))
    assert pages[disk._DIRECT] and not pages[disk._DIRECT] & pages[0]


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("F16", torch.tensor([1.0, 1e5])),
        ("F16", torch.tensor([1.0, -1e5], dtype=torch.bfloat16)),
        ("BF16", torch.tensor([1.0, 3.4e38])),
        ("F32", torch.tensor([1.0, float("nan")])),
        ("F32", torch.tensor([1.0, 1e300], dtype=torch.float64)),
    ],
)
def test_a_value_that_is_not_finite_is_never_written(dtype, values, out):
    with pytest.raises(rbln_quant.RblnQuantError, match=r"norm\.weight .* not finite"):
        ShardWriter(out, {"norm.weight": (dtype, (2,))}).put("norm.weight", values)


@pytest.mark.skipif(not disk._DIRECT, reason="needs direct transfers")
def test_what_is_in_the_page_cache_is_read_from_there(out, monkeypatch):
    flags, read = [], disk._read
    monkeypatch.setattr(disk, "LARGE_FILE", 0)
    monkeypatch.setattr(disk, "_read", lambda path, flag, *rest: flags.append(flag) or read(path, flag, *rest))
    data = os.urandom(disk.LARGE_PIECE)
    out.write_bytes(data)
    with out.open("rb") as file:
        try:
            os.preadv(file.fileno(), [bytearray(1)], 0, os.RWF_NOWAIT)
        except OSError:
            pytest.skip("this file system does not say what is cached")
    assert disk.read_bytes(out, 0, len(data)).tobytes() == data and flags == [0]

    def would_wait(descriptor, buffers, offset, flags=0, plain=os.preadv):
        if flags & os.RWF_NOWAIT:
            raise BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")
        return plain(descriptor, buffers, offset, flags)

    monkeypatch.setattr(os, "preadv", would_wait)
    assert disk.read_bytes(out, 0, len(data)).tobytes() == data and flags[1] == disk._DIRECT
