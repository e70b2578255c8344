"""A misread format is caught without trusting our own decoding."""

import pytest
import torch
from support import CASES, CORPUS, Q_PROJ, edited, read_json

import rbln_quant
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.formats.describe import describe
from rbln_quant.formats.plausibility import check_plausible


def for_each(ending, change):
    return lambda stored: stored.update({key: change(value) for key, value in stored.items() if key.endswith(ending)})


@pytest.mark.parametrize("name", CASES)
def test_no_false_alarm_on_the_corpus(name):
    assert check_plausible(describe(open_checkpoint(CORPUS / name))) == []


@pytest.mark.parametrize(
    ("name", "change", "settings", "cause"),
    [
        ("ct-w4a16-group", for_each("weight_packed", lambda words: words ^ -0x77777778), {}, "signed codes"),
        ("autoawq-gemm", for_each("qzeros", lambda words: torch.full_like(words, 0x55555555)), {}, "zero point"),
        ("fbgemm-fp8", for_each("weight_scale", torch.reciprocal), {}, "wrong scale"),
        ("ct-nvfp4", for_each("weight_global_scale", torch.reciprocal), {}, "wrong scale"),
    ],
)
def test_a_misread_format_is_refused(name, change, settings, cause, source, refused):
    edited(name, source, change, lambda config: config["quantization_config"].update(settings))
    for file in source.glob("quantiz*_config.json"):
        file.unlink()
    refused(["convert", source], "do not look like a trained model's", cause, "_proj")
    with pytest.raises(rbln_quant.RblnQuantError, match=cause):
        rbln_quant.load(source)


@pytest.mark.parametrize("name", ["gptqmodel-gptq-actorder", "autoround-gptq-asym-qwen2"])
def test_zero_points_of_small_groups_that_are_off_by_one_are_named(name, source, out, cli):
    dialect = {"checkpoint_format": "gptq_v2", "format": "gptq_v2"}
    edited(name, source, config=lambda config: config["quantization_config"].update(dialect))
    for file in source.glob("quantiz*_config.json"):
        file.unlink()
    assert "as with a wrong zero point" in cli("convert", source, "-o", out).stderr


def test_one_weight_that_is_unlike_its_neighbours_is_named(source, out, cli):
    edited("ct-w8a8", source, for_each(f"{Q_PROJ}.weight_scale", lambda scale: scale * 1000))
    result = cli("convert", source, "-o", out)
    assert result.exit_code == 0 and f"Implausible once decoded: {Q_PROJ}" in result.stderr
    assert "Suspect" in rbln_quant.report(out, out / "page.html")["verdict"]


@pytest.mark.parametrize(
    ("name", "reference"), [("base-llama", "float weights"), ("ct-w4a16-group", "our own decoding")]
)
def test_each_error_says_what_it_was_measured_against(name, reference, out):
    rbln_quant.quantize(CORPUS / name, out, weights="int8")
    assert all(
        reference in record["measured_against"] for record in read_json(out / "rbln_quant.json")["layers"].values()
    )
    rbln_quant.report(out, out / "page.html")
    assert reference in (out / "page.html").read_text() and reference in (out / "README.md").read_text()
