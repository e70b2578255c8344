"""`run`."""

import json
import re
import shutil
from pathlib import Path

import pytest
from support import CORPUS, ROOT, TEXT, read_json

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
        ('"ready"', '"model"', "did not write it"),
        ('"compiled"', '"compiled"\nnum_devices = 3', "--num-devices 3"),
        ("npu", "version = 2\nnpu", "Upgrade"),
        ("[convert]", "[convert", "TOML"),
    ],
)
def test_the_whole_recipe_is_validated_first(old, new, phrase, recipe, cli, tmp_path):
    result = cli("run", recipe((RECIPE + COMPILE).replace(old, new, 1)))
    assert result.exit_code == 1 and phrase in result.stderr
    assert not (tmp_path / "converted").exists()


@pytest.mark.parametrize(("name", "weights"), [("atom-int4", "int4"), ("rebel-fp8", "fp8")])
def test_the_examples(name, weights, tmp_path, cli):
    examples = Path(shutil.copytree(ROOT / "examples", tmp_path / "examples"))
    path = examples / f"{name}.toml"
    path.write_text(re.sub(r'source = ".*"', f'source = "{CORPUS / "base-llama"}"', path.read_text()))
    result = cli("run", path)
    assert result.exit_code == 0, result.output
    assert f"{weights} weights" in result.stdout and "matches the simulator" in result.stdout
