"""What is offered, refused and noted about serving. tests/server holds the same rules to the real server."""

import random
from pathlib import Path

import pytest
from served_models import servable, serve_lines
from support import ATOM, REBEL, read_json

import rbln_quant
from rbln_quant.families import Architecture
from rbln_quant.quant.formats import INT8, Grid
from rbln_quant.targets import Contents
from rbln_quant.targets.native import paging
from rbln_quant.targets.scheme import QuantizationConfig


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "weights", "cause", "way_out"),
    [
        ("llama", {"intermediate_size": 200}, "fp8", "whole blocks of 128", "--weights int8 --layout vllm"),
        ("llama", {"head_dim": 48}, "int4", "48 channels", "--weights int4 --layout optimum"),
        ("qwen3_moe", {}, "int8", "integer experts", "--weights fp8 --layout vllm"),
        ("llama embeddings", {}, "int8", "embeddings", "--weights int8 --layout optimum"),
    ],
)
def test_with_an_npu_it_is_refused_with_what_would_serve(name, changes, weights, cause, way_out, refused, cli):
    words = ["quantize", servable(name, **changes), "--npu", REBEL, "--effort", "fast"]
    refused([*words, "--weights", weights, "--layout", "vllm"], cause, f"Use {way_out}")
    assert cli(*words, *way_out.split(), "-o", "out").exit_code == 0


def test_without_an_npu_it_gets_a_note_and_no_command(cli):
    result = cli(
        "quantize", servable("llama", intermediate_size=200), "-o", "out", "--weights", "fp8", "--layout", "vllm"
    )
    rbln_quant.report("out", "page.html")
    for text in (result.output, Path("out/README.md").read_text(), Path("page.html").read_text()):
        assert "whole blocks of 128" in text and not serve_lines(text)


@pytest.mark.parametrize(("changes", "devices"), [({"moe_intermediate_size": 200}, 1), ({}, 2)])
def test_plan_does_not_offer_blocks_that_are_ragged_on_a_device(changes, devices):
    result = rbln_quant.plan(servable("qwen3_moe", **changes), npu=REBEL, num_devices=devices)
    assert {row["layout"] for row in result["candidates"]} == {"optimum"}
    assert "whole blocks of 128" in " ".join(result["not_offered"])


def test_groups_are_made_for_an_npu_only_if_asked_for_and_never_on_two_devices():
    asked = rbln_quant.quantize(servable("llama"), "groups", weights="int8", group_size=64, layout="vllm", npu=REBEL)
    assert "not to compile" in " ".join(asked["notes"])
    assert rbln_quant.plan("groups", npu=REBEL)["recommended"]["num_devices"] == 1
    with pytest.raises(rbln_quant.RblnQuantError, match="more than one device"):
        rbln_quant.plan("groups", npu=REBEL, num_devices=2)

    assert rbln_quant.convert("groups", "kept", layout="vllm")["weights"] == "int8 per group of 64"
    for_npu = rbln_quant.convert("groups", "rows", layout="vllm", npu=REBEL)
    assert for_npu["weights"] == "int8 per channel" and "groups are not kept" in " ".join(for_npu["notes"])


@pytest.mark.parametrize("options", [["--npu", ATOM], ["--npu", REBEL, "--layout", "vllm"]])
def test_a_source_without_a_tokenizer(options, cli):
    for file in servable("llama").glob("tokenizer*"):
        file.unlink()
    result = cli("quantize", "source", "-o", "out", "--weights", "int8", *options)
    assert result.exit_code == 0 and "no tokenizer files" in result.stderr
    planned = cli("plan", "out", "--npu", REBEL).output
    assert not serve_lines(result.stdout + Path("out/README.md").read_text() + planned)


def test_a_tied_head_stays_tied_for_vllm_until_it_is_refitted():
    source = servable("qwen3 reranker")
    rbln_quant.quantize(source, "tied", weights="int8", layout="vllm")
    rbln_quant.quantize(source, "fitted", weights="int4", layout="vllm", samples=4, seq_len=64)
    assert [read_json(Path(name, "config.json"))["tie_word_embeddings"] for name in ("tied", "fitted")] == [True, False]
    assert rbln_quant.evaluate("tied", reference=source, samples=2, seq_len=64)["kl"] < 1e-3


@pytest.mark.parametrize("seed", range(40))
def test_a_block_obeys_every_rule_of_the_cache(seed):
    chance = random.Random(seed)
    window, length = (
        chance.choice([None, 24, 512, 2047, 4096, 32768]),
        64 * chance.choice([1, 3, 16, 50, 64, 512, 2048]),
    )
    config = {"model_type": chance.choice(["mistral", "gemma2"]), "sliding_window": window, "num_hidden_layers": 2}
    scheme = QuantizationConfig(weights="int8", kv_caches="fp16" if window else "fp8")
    pages = paging(Contents(Architecture(config), scheme, Grid(INT8)), length)
    if pages is None:
        assert (window and window < length) or length == 64
        return
    assert pages.chunk <= pages.block <= 16384 and (window or pages.block != length)
    assert not pages.slides or pages.block % window == 0
    assert pages.slides == bool(window and window < length)
    if config["model_type"] == "gemma2" or not pages.slides:
        assert length % pages.block == pages.block % pages.chunk == 0
