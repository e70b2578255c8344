"""Every family through every command, against transformers and the vendor's own class."""

import importlib.util

import pytest
import torch
import transformers
from support import ATOM, TEXT, read_json, relative, token_ids
from tiny_experts import LARGE, MIXTURES
from tiny_models import MODELS, ONLY_NATIVE, outputs, scales_for, tiny
from tiny_vision import VISION_MODELS

import rbln_quant
from rbln_quant.families import FAMILIES

DATA = {"samples": 8, "seq_len": 128}


def test_no_family_is_left_out():
    tested = {model_type for model_type, _, _ in (*MODELS.values(), *VISION_MODELS.values())}
    assert tested | MIXTURES.keys() | LARGE.keys() | {"mistral3"} == FAMILIES.keys()


@pytest.mark.parametrize("name", MODELS)
def test_family(name, tmp_path):
    (source, oracle), class_name, ids = tiny(name), MODELS[name][1], token_ids(batch=2)
    expected, has_head = outputs(oracle, ids), class_name.endswith("ForCausalLM")
    plain, folded, calibrated, converted, int4 = (tmp_path / str(n) for n in range(5))
    assert relative(rbln_quant.load(source)(ids)[0], expected) < 2e-3  # Gemma 2's soft cap is left out, as by the SDK

    rbln_quant.quantize(source, plain, weights="int8")
    assert read_json(plain / "config.json")["architectures"] == [class_name]
    assert relative(outputs(plain, ids), expected) < 0.06

    scales = scales_for(MODELS[name][0])
    rbln_quant.quantize(source, folded, weights="int8", effort="balanced", **scales, **DATA)
    if name in ONLY_NATIVE:  # tests/server has the rest
        assert 0 < rbln_quant.evaluate(folded, reference=source, data=TEXT, samples=2, seq_len=64)["kl"] < 0.02
        assert len(rbln_quant.generate(folded, "The", max_new_tokens=3)["tokens"]) == 3
        return
    assert relative(outputs(folded, ids), expected) < 0.15

    rbln_quant.calibrate_scales(plain, calibrated, **scales, **DATA)
    rbln_quant.convert(calibrated, converted, activations="fp16", kv_cache="fp16")
    assert relative(outputs(converted, ids), outputs(plain, ids)) < 1e-4
    scores = rbln_quant.evaluate(calibrated, reference=source, data=TEXT, samples=2, seq_len=64)
    assert 0 < (scores["kl"] if has_head else 1 - scores["cosine"]) < 0.02

    if has_head:
        prompt = transformers.AutoTokenizer.from_pretrained(oracle)("The").input_ids
        tokens = rbln_quant.generate(plain, "The", max_new_tokens=3)["tokens"]
        assert outputs(plain, torch.tensor([prompt + tokens]))[0, len(prompt) - 1 : -1].argmax(-1).tolist() == tokens
    else:
        with pytest.raises(rbln_quant.RblnQuantError, match=f"{class_name}, an embedding model"):
            rbln_quant.generate(plain, "The")

    rbln_quant.quantize(source, int4, weights="int4", **DATA)
    if not importlib.util.find_spec("optimum"):
        pytest.skip("the rest needs optimum-rbln, which pins transformers")
    assert rbln_quant.compile(int4, npu=ATOM, dry_run=True, batch_size=2)["logit_error"] < 1e-4
