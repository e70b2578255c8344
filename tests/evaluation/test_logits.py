"""`evaluate` on models with a head."""

import json

from support import CORPUS, SMALL, TEXT, edited

import rbln_quant


def test_evaluate_shows_the_layer_where_error_enters(source):
    edited("base-llama", source, lambda stored: stored["model.layers.1.mlp.down_proj.weight"].mul_(2))
    result = rbln_quant.evaluate(source, reference=CORPUS / "base-llama", data=TEXT, max_memory=0, **SMALL)
    assert result["layers"][0]["error"] == 0 < result["layers"][1]["error"]


def test_the_reference_may_be_the_converted_checkpoint(out):
    rbln_quant.convert(CORPUS / "ct-w4a16-channel", out)
    result = rbln_quant.evaluate(out, reference=CORPUS / "ct-w4a16-channel", data=TEXT, **SMALL)
    assert result["kl"] < 1e-6 and result["top1"] == 1


def test_the_gate_sets_the_exit_status(cli):
    words = ["evaluate", CORPUS / "ct-fp8-kv", "--data", TEXT, "--samples", 2, "--json"]
    assert json.loads(cli(*words).stdout)["kl"] is None
    assert cli(*words, "--max-kl", 1).exit_code == 2
    words += ["--reference", CORPUS / "base-llama", "--max-kl"]
    assert cli(*words, 1).exit_code == 0
    failed = cli(*words, 1e-9)
    assert failed.exit_code == 1 and json.loads(failed.stdout)["kl"] > 1e-9
