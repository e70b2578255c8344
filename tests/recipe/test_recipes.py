"""`run`."""

import json
import re
import shutil
from pathlib import Path

import pytest
from support import CORPUS, ROOT, TEXT, contents, read_json

import rbln_quant

RECIPE = """
source = "model"
npu = "RBLN-CR03"

[convert]
output = "converted"

[calibrate]
output = "ready"
samples = 2

[evaluate]
data = "text.txt"
samples = 2
max_kl = 0.05

[report]
output = "report.html"
"""
COMPILE = '[compile]\noutput = "compiled"\n'


@pytest.fixture
def recipe(tmp_path):
    shutil.copytree(CORPUS / "fbgemm-fp8", tmp_path / "model")
    shutil.copy(TEXT, tmp_path / "text.txt")
    return lambda text: (tmp_path / "recipe.toml", (tmp_path / "recipe.toml").write_text(text, "utf-8-sig"))[0]


def steps_run(path):
    return [step["step"] for step in rbln_quant.run(path)["steps"] if not step["skipped"]]


def test_only_what_is_out_of_date_runs(recipe, tmp_path):
    assert steps_run(recipe(RECIPE)) == ["convert", "calibrate", "evaluate", "report"]
    assert read_json(tmp_path / "ready" / "rbln_quant.json")["quantization"]["kv_caches"] == "fp8"
    assert steps_run(recipe(RECIPE)) == []
    (tmp_path / "report.html").unlink()
    assert steps_run(recipe(RECIPE)) == ["report"]
    (tmp_path / "text.txt").write_text(TEXT.read_text("utf-8")[99:], "utf-8")
    assert steps_run(recipe(RECIPE)) == ["evaluate", "report"]
    assert steps_run(recipe(RECIPE.replace("samples = 2", "samples = 3", 1))) == ["calibrate", "evaluate", "report"]


def test_a_failed_gate_stops_before_compiling_every_time(recipe, cli):
    for _ in range(2):
        result = cli("run", recipe(RECIPE.replace("0.05", "0.0") + COMPILE), "--json")
        assert result.exit_code == 1 and "gate failed" in result.stderr
        assert json.loads(result.stdout)["steps"][-1]["step"] == "evaluate"
    assert cli("run", recipe(RECIPE + COMPILE)).exit_code == 3  # it gets as far as the missing compiler


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        ("max_kl", "max_lk", "Did you mean max_kl?"),
        ("[report]", "[reprot]", "Did you mean report?"),
        ("0.05", '"low"', "must be a number"),
        ("0.05", "-1", "at least 0"),
        ("samples = 2", 'observer = "max"', "minmax"),
        ('"text.txt"', '"absent.txt"', "absent.txt"),
        ('output = "ready"', "", "needs output"),
        ('"ready"', '"converted"', "same output"),
        ('"ready"', '"text.txt"', "did not write it"),
        ('"compiled"', '"compiled"\nnum_devices = 3', "--num-devices 3"),
        ("npu", "version = 2\nnpu", "Upgrade"),
        ("[convert]", "[convert", "TOML"),
    ],
)
def test_the_whole_recipe_is_validated_first(old, new, phrase, recipe, cli, tmp_path):
    result = cli("run", recipe((RECIPE + COMPILE).replace(old, new, 1)))
    assert result.exit_code == 1 and phrase in result.stderr
    assert not (tmp_path / "converted").exists()


@pytest.mark.parametrize(("name", "weights"), [("atom-int4", "int4"), ("rebel-fp8", "fp8"), ("choose", "int4")])
def test_the_examples(name, weights, tmp_path, cli):
    examples = Path(shutil.copytree(ROOT / "examples", tmp_path / "examples"))
    path = examples / f"{name}.toml"
    path.write_text(re.sub(r'source = ".*"', f'source = "{CORPUS / "base-llama"}"', path.read_text()))
    result = cli("run", path)
    assert result.exit_code == 0, result.output
    assert f"{weights} weights" in result.stdout and "matches the simulator" in result.stdout


GATED = """
source = "float"
[quantize]
output = "ready"
weights = "int8"
effort = "fast"
[evaluate]
samples = 2
max_kl = 0.0002
[report]
output = "report.html"
"""


@pytest.fixture
def passed(recipe, tmp_path):
    shutil.copytree(CORPUS / "base-llama", tmp_path / "float")
    result = rbln_quant.run(recipe(GATED))
    assert result["passed"] and "partial" not in json.dumps(result) and not list(tmp_path.glob("*.partial"))
    return tmp_path / "ready"


def test_a_model_that_fails_its_gate_replaces_nothing(passed, recipe, tmp_path, cli, caplog):
    before = contents(passed), (tmp_path / "report.html").read_text()
    worse = GATED.replace("int8", "int4")
    assert cli("run", recipe(worse)).exit_code == 1
    assert (contents(passed), (tmp_path / "report.html").read_text()) == before
    assert steps_run(recipe(GATED)) == []

    result = cli("run", recipe(worse.replace("0.0002", "5")))
    assert result.exit_code == 0 and "Writing" not in result.stderr  # the work was kept
    assert read_json(passed / "rbln_quant_evaluation.json")["checkpoint"] == str(passed)
    assert "int4 weights" in (tmp_path / "report.html").read_text()


def test_a_published_model_that_fails_a_new_gate_says_so(passed, recipe, tmp_path, cli):
    assert cli("run", recipe(GATED.replace("0.0002", "0.0"))).exit_code == 1
    assert "Failed its gate" in (tmp_path / "report.html").read_text()
    assert "failed its gate" in cli("compile", passed, "--npu", "RBLN-CA22", "--dry-run").stderr


def test_the_users_files_and_edits_stay(passed, recipe):
    (passed / "notes.txt").write_text("mine")
    assert steps_run(recipe(GATED)) == []
    (passed / "chat_template.jinja").write_text("{{ messages }}")
    assert steps_run(recipe(GATED)) == ["evaluate", "report"]
    assert steps_run(recipe(GATED.replace("fast", "balanced"))) == ["quantize", "evaluate", "report"]
    assert (passed / "notes.txt").read_text() == "mine" and (passed / "chat_template.jinja.kept").exists()


def test_damaged_weights_are_not_up_to_date(passed, recipe):
    shard = next(passed.glob("*.safetensors"))
    before = shard.read_bytes()
    shard.write_bytes(before[:-999] + bytes(999))
    assert steps_run(recipe(GATED))[0] == "quantize" and shard.read_bytes() == before


def test_another_candidate_is_only_read(passed, recipe, tmp_path):
    before = contents(shutil.copytree(passed, tmp_path / "last"))
    assert steps_run(recipe(GATED + '[compare]\ncheckpoints = ["last"]\nno_worse = true\n')) == ["compare", "report"]
    assert contents(tmp_path / "last") == before and (passed / "rbln_quant_comparison.json").exists()


def test_what_the_user_put_beside_a_waiting_model_stays(recipe, tmp_path):
    assert not rbln_quant.run(recipe(RECIPE.replace("0.05", "0.0")))["passed"]
    (notes := tmp_path / ".ready.partial" / "pending" / "notes.txt").write_text("mine")
    assert rbln_quant.run(recipe(RECIPE))["passed"] and notes.read_text() == "mine"


def test_a_gate_is_not_up_to_date_on_another_evaluation(recipe, tmp_path):
    steps_run(recipe(RECIPE))
    rbln_quant.evaluate(tmp_path / "ready", data=TEXT, samples=2, save=True)
    assert steps_run(recipe(RECIPE)) == ["evaluate", "report"]


def test_dropping_a_gate_does_not_pass_a_model_that_failed_it(recipe):
    steps_run(recipe(RECIPE))
    assert not rbln_quant.run(recipe(RECIPE.replace("0.05", "0.0")))["passed"]
    with pytest.raises(rbln_quant.RblnQuantError, match="a gate that you accept"):
        rbln_quant.run(recipe(RECIPE.replace("max_kl = 0.05", "")))
