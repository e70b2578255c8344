"""Folders and recipes as each format version wrote them. Add an archive for a new version; never rebuild an old one.

An archive holds a tiny float `model`, `text.txt`, a recipe per output, and the outputs with their saved evaluations.
"""

import shutil
import tarfile

import pytest
from support import REBEL, ROOT, read_json

import rbln_quant
from rbln_quant.output.manifest import FORMAT_VERSION


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def release(request, tmp_path):
    with tarfile.open(ROOT / "tests" / "fixtures" / f"format-{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.mark.parametrize("name", ["fp8", "int4-sdk-0.8", "int8-vllm"])
def test_an_output_opens_whole_and_its_recipe_runs(release, name):
    folder = release / name
    manifest, saved = read_json(folder / "rbln_quant.json"), read_json(folder / "rbln_quant_evaluation.json")
    assert rbln_quant.inspect(folder)["ready"] == manifest["quantization"]
    scores = rbln_quant.evaluate(folder, reference=release / "model", data=release / "text.txt", seq_len=64)
    assert scores["kl"] == pytest.approx(saved["kl"], rel=0.05)
    assert scores["perplexity"] == pytest.approx(saved["perplexity"], rel=0.005)
    assert f"{saved['kl']:.4f}" in rbln_quant.report(folder, release / "page.html")["verdict"]
    if manifest["recipe"]["layout"] != "vllm":
        assert rbln_quant.compile(folder, npu=REBEL, dry_run=True)["quantization"] == manifest["quantization"]

    shutil.rmtree(folder)
    assert rbln_quant.run(release / f"{name}.toml")["passed"]
    assert read_json(folder / "rbln_quant.json")["quantization"] == manifest["quantization"]
