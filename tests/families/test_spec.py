"""A shape that no dense family has needs only a spec."""

from dataclasses import replace

import pytest
from support import CORPUS, float_logits, random_model, relative, token_ids
from tiny_models import GRANITE

import rbln_quant
from rbln_quant.families import FAMILIES, InputGroup
from rbln_quant.families.dense import LLAMA

DATA = {"samples": 8, "seq_len": 128}


def test_a_residual_multiplier_in_transformers_own_forward_pass(source, tmp_path, monkeypatch):
    """Granite under its own class is fitted as well as Granite with the multipliers folded away."""

    def block(config, index):
        spec = LLAMA.block(config, index)
        multiplier = config.positive("residual_multiplier")
        return replace(spec, branches=tuple(replace(branch, multiplier=multiplier) for branch in spec.branches))

    ids = token_ids(batch=8)
    expected = float_logits(random_model(source, "granite", **GRANITE), ids)
    rbln_quant.quantize(source, tmp_path / "folded", weights="int4", **DATA)
    folded = relative(rbln_quant.load(tmp_path / "folded")(ids).logits, expected)
    monkeypatch.setitem(
        FAMILIES, "granite", replace(LLAMA, model_type="granite", class_name="GraniteForCausalLM", block=block)
    )
    rbln_quant.quantize(source, tmp_path / "own", weights="int4", **DATA)
    assert relative(float_logits(tmp_path / "own", ids), expected) == pytest.approx(folded, rel=0.1)


def test_a_branch_may_have_more_than_an_entry_and_an_exit(tmp_path, monkeypatch):
    def block(config, index):
        spec = LLAMA.block(config, index)
        attention, mlp = spec.branches
        feeds = (replace(mlp.entry, readers=("mlp.gate_proj",)), InputGroup.fixed("mlp.up_proj"), mlp.exit)
        return replace(spec, branches=(attention, replace(mlp, feeds=feeds)))

    def errors(name):
        return rbln_quant.quantize(CORPUS / "base-llama", tmp_path / name, weights="int8", effort="balanced", **DATA)[
            "layers"
        ]

    usual = errors("usual")
    monkeypatch.setitem(FAMILIES, "llama", replace(LLAMA, block=block))
    for name, record in errors("longer").items():
        assert record["treatment"] == "fitted" and record["error"] == pytest.approx(usual[name]["error"], rel=0.2)
