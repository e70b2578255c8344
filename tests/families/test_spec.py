"""A shape that no dense family has needs only a spec."""

from dataclasses import replace

import pytest
from support import float_logits, random_model, relative, token_ids
from tiny_models import GRANITE

import rbln_quant
from rbln_quant.families import FAMILIES
from rbln_quant.families.text import LLAMA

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
