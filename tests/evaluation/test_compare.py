"""`compare`: the figures of `evaluate`, paired by window."""

import json
import shutil

import pytest
import scipy.stats
import torch
import transformers
from support import CASES, CORPUS, REBEL, TEXT, float_logits, read_json
from tiny_models import tiny

import rbln_quant
from rbln_quant.evaluation import streams

SOURCE = CORPUS / "base-llama"
SCORED = {"reference": SOURCE, "data": TEXT, "samples": 8, "seq_len": 64}
PRODUCERS = next(CORPUS / name for name in CASES if name.startswith("ct-fp8") and "llama" in name)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    rbln_quant.quantize(SOURCE, folder / "int4", weights="int4", effort="fast")
    rbln_quant.quantize(SOURCE, folder / "int8", weights="int8")
    rbln_quant.quantize(SOURCE, folder / "fp8", weights="fp8", activations="fp8", kv_cache="fp8", samples=4, seq_len=64)
    shutil.copytree(folder / "int8", folder / "twin")
    return folder


@pytest.fixture
def here(made, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(made, tmp_path / "work"))
    return tmp_path / "work"


def test_it_agrees_with_evaluate_and_runs_the_reference_once(here, monkeypatch):
    names, read, blocks = ["int4", "fp8", str(PRODUCERS), "int8"], streams.read_float_block, []
    monkeypatch.setattr(streams, "read_float_block", lambda source, index: blocks.append(index) or read(source, index))
    result = rbln_quant.compare(names, **SCORED)
    assert blocks == list(range(read_json(SOURCE / "config.json")["num_hidden_layers"]))
    for name, candidate in zip(names, result["candidates"], strict=True):
        alone = rbln_quant.evaluate(name, **SCORED)
        assert {key: candidate[key] for key in alone} == alone | {"npu": REBEL}
    assert result["best"] in ("int8", None) and result["passed"] and len(result["pairs"]) == 6
    assert result["candidates"][0]["weights"] < result["candidates"][3]["weights"]
    assert any(PRODUCERS.name in note and "convert" in note for note in result["notes"])


def test_the_difference_is_scipys_paired_one(here):
    ids = transformers.AutoTokenizer.from_pretrained(SOURCE)(TEXT.read_text(), add_special_tokens=False).input_ids
    windows = torch.tensor(ids[:512]).view(8, 64)
    (here / "ids.jsonl").write_text(json.dumps({"input_ids": ids[:512]}))
    theirs, *ours = (float_logits(name, windows)[:, :-1].log_softmax(-1) for name in (SOURCE, "int4", "int8"))
    test = scipy.stats.ttest_rel(*((theirs.exp() * (theirs - logs)).sum(-1).mean(1) for logs in ours))
    result = rbln_quant.compare(["int4", "int8"], **SCORED | {"data": "ids.jsonl"})
    (pair,) = result["pairs"]
    assert pair["differences"][0]["interval"] == pytest.approx(tuple(test.confidence_interval()), rel=1e-3)
    assert pair["distinguishable"] and pair["differences"][0]["better"] == result["best"] == "int8"


def test_equals_cannot_be_told_apart(here, cli):
    result = cli(
        "compare", "int8", "twin", "fp8", "--reference", SOURCE, "--samples", 4, "--npu", "RBLN-CA22", "--no-worse"
    )
    assert result.exit_code == 0, result.output
    assert "int8 and twin cannot be told apart" in result.stdout and "twin is better than fp8" in result.stdout
    devices = {words[0]: words[3] for words in map(str.split, result.stdout.splitlines()[3:6])}
    assert devices == {"int8": "1", "twin": "1", "fp8": "none"}


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--no-worse"], "times that of int8, which is measurably worse"),
        (["--no-worse", "--samples", 1, "--data", TEXT], "too few windows"),
        (["--max-kl", 1e-9], "int8: KL"),
    ],
)
def test_gates(flags, phrase, here, cli):
    result = cli("compare", "int4", "int8", "--reference", SOURCE, "--seq-len", 64, "--json", *flags)
    assert result.exit_code == 1 and phrase in result.stderr and not json.loads(result.stdout)["passed"]


def test_a_later_evaluation_replaces_a_saved_comparison(here):
    result = rbln_quant.compare(["int4", "int8", PRODUCERS], save=True, **SCORED)
    assert [each["saved"] for each in result["candidates"]] == [True, True, False]
    assert read_json(here / "int4" / "rbln_quant_comparison.json")["pairs"] == result["pairs"]
    assert read_json(here / "int8" / "rbln_quant_evaluation.json")["kl"] == result["candidates"][1]["kl"]
    rbln_quant.evaluate("int4", save=True, **SCORED)
    assert not (here / "int4" / "rbln_quant_comparison.json").exists()


@pytest.mark.parametrize(("weights", "other", "passed"), [("int8", "int4", True), ("int4", "int8", False)])
def test_a_recipe_gates_on_it(weights, other, passed, here):
    steps = f'[quantize]\noutput = "new"\nweights = "{weights}"\neffort = "fast"\n'
    steps += f'[compare]\ncheckpoints = ["{other}"]\nno_worse = true\nseq_len = 64\n[report]\noutput = "page.html"\n'
    (here / "recipe.toml").write_text(f"source = {json.dumps(str(SOURCE))}\n{steps}")
    assert rbln_quant.run("recipe.toml")["passed"] == passed == (here / "page.html").exists()
    again = rbln_quant.run("recipe.toml")
    assert again["passed"] == passed and [step["skipped"] for step in again["steps"]][:2] == [True, passed]
    rbln_quant.quantize(SOURCE, other, weights="fp8", overwrite=True)
    assert not rbln_quant.run("recipe.toml")["steps"][1]["skipped"]


def test_embedding_models_are_compared_by_their_cosine(tmp_path):
    source = tiny("qwen3 embeddings")[0]
    for weights in ("int4", "int8"):
        rbln_quant.quantize(source, tmp_path / weights, weights=weights, effort="fast")
    result = rbln_quant.compare([tmp_path / "int4", tmp_path / "int8"], **SCORED | {"reference": source})
    assert result["best"] == str(tmp_path / "int8") and "cosine" in result["verdict"]


@pytest.mark.parametrize(
    ("words", "phrase"),
    [(["int4"], "two or more"), (["int4", "int4"], "twice"), (["int4", "int8", "--revision", "x"], "which checkpoint")],
)
def test_usage(words, phrase, here, cli):
    result = cli("compare", *words, "--reference", SOURCE)
    assert result.exit_code == 2 and phrase in result.stderr
