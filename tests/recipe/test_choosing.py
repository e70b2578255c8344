"""From a float model, through several candidates, to the smallest that passes."""

import json

import pytest
from built_models import TEMPLATE
from support import ATOM, REBEL, SMALL, TEXT, change_json, random_model

import rbln_quant

SCHEMES = {"four": 'weights = "int4"\neffort = "fast"', "eight": 'weights = "int8"', "floating": 'weights = "fp8"'}


@pytest.fixture
def recipe(source, tmp_path):
    change_json(random_model(source, "llama") / "tokenizer_config.json", chat_template=TEMPLATE)

    def write(gates, table="compare", more=""):
        tables = "".join(f'[[quantize]]\noutput = "{name}"\n{keys}\n' for name, keys in SCHEMES.items())
        steps = f'[{table}]\nsamples = 4\nseq_len = 64\n{gates}\n[report]\noutput = "report.html"\n{more}'
        (tmp_path / "r.toml").write_text(f'source = "source"\nnpu = "{REBEL}"\n{tables}{steps}')
        return tmp_path / "r.toml"

    return write


def published(folder):
    return [name for name in SCHEMES if (folder / name).exists()]


def test_a_recipe_goes_on_with_the_one_chosen(recipe, tmp_path, cli):
    pytest.importorskip("optimum")
    file = recipe("max_kl = 0.002", more="[compile]\ndry_run = true")
    result = rbln_quant.run(file)
    steps = {step["step"]: step["result"] for step in result["steps"]}
    assert result["passed"] and result["chosen"] == steps["compare"]["chosen"] == str(tmp_path / "eight")
    assert [each["passed"] for each in steps["compare"]["candidates"]] == [False, True, False]
    assert steps["compile"]["checkpoint"] == result["chosen"] and steps["compile"]["logit_error"] < 1e-4
    page = (tmp_path / "report.html").read_text()
    assert "eight is chosen" in page and "four (" in page and "is above --max-kl 0.002" in page
    assert published(tmp_path) == ["eight"] and str(tmp_path) not in page

    again = cli("run", file)
    assert again.stdout.count("up to date") == 5 and "eight is chosen" in again.stdout


def test_another_gate_chooses_again_and_quantizes_nothing(recipe, tmp_path):
    failed = rbln_quant.run(recipe("max_kl = 1e-9", table="evaluate"))
    assert not failed["passed"] and not published(tmp_path) and not (tmp_path / "report.html").exists()
    assert all(each["advice"] for each in failed["steps"][-1]["result"]["candidates"])
    for limit, chosen in [(0.002, "eight"), (10, "four"), (0.002, "eight")]:
        result = rbln_quant.run(recipe(f"max_kl = {limit}", table="evaluate"))
        assert [step["skipped"] for step in result["steps"]] == [True, True, True, False, False]
        assert f"{chosen} is chosen" in (tmp_path / "report.html").read_text()
    assert published(tmp_path) == list(SCHEMES)
    with pytest.raises(rbln_quant.RblnQuantError, match="gate"):
        rbln_quant.compile(tmp_path / "four", npu=REBEL, dry_run=True)
    assert not rbln_quant.run(recipe("max_kl = 1e-9"))["passed"]
    assert "No candidate passes" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("gates", "more", "phrase"),
    [
        ("", "", "needs a gate"),
        ('max_kl = 1\ncheckpoints = ["source"]', "", "Drop `checkpoints`"),
        ("max_kl = 1", "[evaluate]\nmax_kl = 2", "max_kl different values"),
        ("max_kl = 1", '[calibrate]\noutput = "x"', "Move its keys"),
        ("max_kl = 1", f'[compile]\ndry_run = true\nnpu = "{ATOM}"', "floating: .* has no fp8"),
    ],
)
def test_a_faulty_sweep_is_refused_before_any_work(gates, more, phrase, recipe, tmp_path):
    with pytest.raises(rbln_quant.RblnQuantError, match=phrase):
        rbln_quant.run(recipe(gates, more=more))
    assert not list(tmp_path.glob(".*"))


def test_compare_fails_only_if_none_passes(source, tmp_path, cli):
    random_model(source, "llama")
    folders = {weights: tmp_path / weights for weights in ("fp8", "int8", "int4")}
    for weights, folder in folders.items():
        rbln_quant.quantize(source, folder, weights=weights, effort="fast")
    words = ["compare", *folders.values(), "--reference", source, "--data", TEXT, "--seq-len", 64, "--choose", "--json"]
    for limit, chosen in [(10, "int4"), (0.02, "int8"), (1e-9, None)]:
        result = cli(*words, "--max-kl", limit)
        assert (result.exit_code, json.loads(result.stdout)["chosen"]) == (
            int(not chosen),
            chosen and str(folders[chosen]),
        )
    only_fp8 = [folders["fp8"], folders["int4"]]
    on_atom = rbln_quant.compare(only_fp8, reference=source, data=TEXT, max_kl=0.02, choose=True, npu=ATOM, **SMALL)
    assert not on_atom["passed"] and f"does not run on {ATOM}" in on_atom["failures"][0]
