"""No option is dropped."""

import pytest
from support import CORPUS

import rbln_quant

MODEL = CORPUS / "base-llama"


@pytest.mark.parametrize(
    "words",
    [
        ["inspect", MODEL, "--adapter", "a", "--adapter", "b"],
        ["evaluate", MODEL, "--reference", MODEL, "--max-kl", 0, "--max-kl", 1],
        ["evaluate", MODEL, "--samples", 2, "--windows", 3],
        ["quantize", MODEL, "-o", "a", "--output", "b", "--weights", "int8"],
    ],
)
def test_an_option_given_twice_is_refused(words, cli):
    result = cli(*words)
    assert result.exit_code == 2 and "given twice" in result.stderr


def test_a_recipes_key_given_twice_is_refused(tmp_path, cli):
    (tmp_path / "r.toml").write_text(f'source = "{MODEL}"\n[evaluate]\nseq_len = 8\nseq-len = 9\n')
    assert "given twice" in cli("run", tmp_path / "r.toml").stderr


@pytest.mark.parametrize(
    "options",
    [
        {"overwrite": "false"},
        {"static": 1},
        {"seed": None},
        {"data": 3},
        {"revision": 3},
        {"adapter": ["a", "b"]},
    ],
)
def test_a_value_of_the_wrong_type_is_refused(options, out):
    with pytest.raises(rbln_quant.UsageError, match="must be"):
        rbln_quant.quantize(MODEL, out, weights="int8", **options)


def test_options_without_effect_and_unknown_npus_are_noted(out, cli):
    words = ["--weights", "int8", "--samples", 3, "--revision", "v2", "--npu", "RBLN-CA99"]
    said = cli("quantize", MODEL, "-o", out, *words).stderr
    assert all(phrase in said for phrase in ("--samples is not used", "v2 is not used", "RBLN-CA99 is not a known"))
    assert "RBLN-CA99 is not a known" in cli("plan", MODEL, "--npu", "RBLN-CA99").stderr
    assert "not a known" not in cli("plan", MODEL, "--npu", "RBLN-CA25").stderr
