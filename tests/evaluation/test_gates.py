"""A gate passes only on evidence."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support import CORPUS, TEXT, change_json, edited, read_json, token_ids, write_rows
from tiny_models import tiny, with_sentence_modules
from tiny_processors import with_processor

import rbln_quant
from rbln_quant.evaluation.gates import ratio_failure, score_difference
from rbln_quant.evaluation.intervals import Ratio

MODEL = CORPUS / "base-llama"
SHORT = ("--reference", MODEL, "--seq-len", 64)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gates")
    for weights in ("int4", "int8"):
        rbln_quant.quantize(MODEL, folder / weights, weights=weights, effort="fast")
    return folder / "int4", folder / "int8"


@pytest.mark.parametrize("samples", [1, 2, 3, 16])
def test_no_worse_fails_a_worse_model_on_any_number_of_windows(made, samples, cli):
    result = cli("compare", *made, *SHORT, "--data", TEXT, "--samples", samples, "--no-worse")
    assert result.exit_code == 1 and ("would decide" in result.stderr) == (samples < 4)


def test_no_worse_passes_a_better_or_an_equal_model_once_the_windows_show_it(made, out, cli):
    int4, int8 = made
    words = ["compare", int8, int4, *SHORT, "--data", TEXT, "--no-worse", "--samples"]
    few = cli(*words, 2)
    needed = re.search(r"about (\d+) would decide", few.stderr)[1]
    assert few.exit_code == 1 and cli(*words, needed).exit_code == 0
    assert cli("compare", int8, shutil.copytree(int8, out), *SHORT, "--no-worse").exit_code == 0


def passes(ratio, windows, unevenness):
    random, passed = np.random.default_rng(0), 0
    for _ in range(1000):
        first, second = torch.from_numpy(
            random.lognormal(0, unevenness, windows) * random.lognormal(0, 0.2, (2, windows))
        )
        passed += ratio_failure(Ratio.of(ratio * first, second)) is None
    return passed / 1000


@pytest.mark.parametrize("windows", [4, 16, 64])
@pytest.mark.parametrize(("unevenness", "most"), [(0.3, 0.04), (1.5, 0.1)])  # at 1.5, windows differ a hundredfold
def test_the_rate_of_false_passes(windows, unevenness, most):
    assert passes(1.1, windows, unevenness) <= most
    assert passes(2, windows, unevenness) <= 0.002


@pytest.mark.parametrize(("ratio", "windows", "unevenness"), [(0.5, 16, 1.5), (0.8, 16, 0.3), (1, 256, 0.3)])
def test_the_rate_of_false_failures(ratio, windows, unevenness):
    assert passes(ratio, windows, unevenness) >= 0.95


@pytest.mark.parametrize(("differing", "p_value", "better"), [(0, 1, None), (4, 0.125, None), (6, 0.03125, "a")])
def test_right_or_wrong_answers_get_the_exact_test(differing, p_value, better):
    first, second = torch.ones(500), torch.ones(500)
    second[:differing] = 0
    found = score_difference("task", {"a": first, "b": second}, are_marks=True)
    assert (found["p_value"], found["better"]) == (pytest.approx(p_value), better)
    assert (found["interval"][0] > 0) == bool(better)


def test_every_data_is_scored_and_gated_in_any_order(made, tmp_path, cli):
    ids = write_rows(tmp_path / "ids.jsonl", [{"input_ids": row} for row in token_ids(64, 4).tolist()])
    alone = [
        rbln_quant.evaluate(made[0], reference=MODEL, data=data, seq_len=64)["kl"] for data in (TEXT, ids, "builtin")
    ]
    limit = sum(sorted(alone)[1:]) / 2
    for data in ([TEXT, ids, "builtin"], ["builtin", ids, TEXT]):
        result = cli(
            "evaluate", made[0], *SHORT, *(w for d in data for w in ("--data", d)), "--max-kl", limit, "--json"
        )
        kinds = json.loads(result.stdout)["by_kind"]
        assert result.exit_code == 1 and "korean" in kinds
        assert [kinds[str(name)]["kl"] for name in (TEXT, ids)] == pytest.approx(alone[:2])


def test_token_ids_need_no_tokenizer(source, tmp_path, cli):
    shutil.copytree(MODEL, source, ignore=shutil.ignore_patterns("tokenizer*"))
    ids = write_rows(tmp_path / "ids.jsonl", [{"input_ids": row} for row in token_ids(64, 4).tolist()])
    assert cli("evaluate", source, "--data", ids, "--seq-len", 64).exit_code == 0
    assert "no tokenizer files" in cli("evaluate", source, "--data", TEXT).stderr


def test_a_model_is_never_its_own_reference(made, out, tmp_path, cli):
    copy = shutil.copytree(made[0], out)
    for words in (["--max-kl", 0.1], ["--save"]):
        result = cli("evaluate", copy, "--reference", made[0], *words)
        assert result.exit_code == 1 and "very weights" in result.stderr
    (tmp_path / "recipe.toml").write_text('source = "out"\n[evaluate]\nmax_kl = 0.1\n')
    result = cli("run", tmp_path / "recipe.toml")
    assert result.exit_code == 1 and "its own reference" in result.stderr


def swap_two_tokens(folder):
    model = read_json(folder / "tokenizer.json")["model"]
    model["vocab"] |= {"e": model["vocab"]["t"], "t": model["vocab"]["e"]}
    change_json(folder / "tokenizer.json", model=model)


@pytest.mark.parametrize(
    "change",
    [
        swap_two_tokens,
        lambda folder: change_json(folder / "tokenizer.json", normalizer={"type": "Lowercase"}),
        lambda folder: (folder / "tokenizer.json").unlink(),
    ],
)
def test_another_tokenizer_fails_the_gate(change, made, out, cli):
    change(shutil.copytree(made[1], out))
    for words in (["evaluate", out, "--max-kl", 1], ["compare", out, made[0], "--no-worse"]):
        result = cli(*words, *SHORT)
        assert result.exit_code == 1 and "tokenizer or processor" in result.stderr.splitlines()[-1]


def test_another_processor_fails_the_gate(out, tmp_path, cli):
    model = with_processor("llava")
    rbln_quant.quantize(model, out, weights="int8")
    Image.effect_mandelbrot((40, 40), (-2, -1, 1, 1), 30).save(tmp_path / "a.png")
    chat = [{"role": "user", "content": "What is it?"}, {"role": "assistant", "content": "A set of points."}]
    words = ["evaluate", out, "--reference", model, "--max-kl", 1, "--save"]
    words += ["--data", write_rows(tmp_path / "rows.jsonl", [{"messages": chat, "image": "a.png"}])]
    assert cli(*words).exit_code == 0
    Image.new("RGB", (40, 40)).save(tmp_path / "a.png")
    assert "Not yet compared" in cli("report", out, "-o", tmp_path / "page.html").stdout
    change_json(out / "preprocessor_config.json", image_mean=[0.9, 0.1, 0.1])
    assert "tokenizer or processor" in cli(*words).stderr.splitlines()[-1]


def test_a_gate_on_kl_covers_embeddings(source, out, cli):
    rbln_quant.quantize(shutil.copytree(tiny("llama")[0], source), out, weights="int4", samples=4, seq_len=64)
    with_sentence_modules(source)  # too late: the output has been rotated
    result = cli("evaluate", out, "--reference", source, "--max-kl", 10, "--seq-len", 64)
    assert result.exit_code == 1 and "cosine of its embeddings" in result.stderr


def test_an_earlier_output_is_no_reference_for_what_was_made_from_it(made, out):
    int4, int8 = made
    rbln_quant.convert(int4, out, layout="vllm")
    with pytest.raises(rbln_quant.RblnQuantError, match=r"an earlier output.*base-llama"):
        rbln_quant.evaluate(out, reference=int4, max_kl=1)
    assert rbln_quant.evaluate(out, reference=int8, max_kl=100, samples=2, seq_len=64)["passed"]


def test_a_gate_on_the_cosine_sees_a_broken_head(source, out):
    reference = shutil.copytree(MODEL, source)
    (reference / "README.md").write_text("---\npipeline_tag: feature-extraction\n---\n")
    broken = edited(reference, source.with_name("broken"), lambda stored: stored["lm_head.weight"].neg_())
    rbln_quant.quantize(broken, out, weights="int8")
    result = rbln_quant.evaluate(out, reference=reference, min_cosine=0.99, samples=2, seq_len=64, save=True)
    assert result["cosine"] > 0.99 and "--max-kl" in result["failures"][0]
