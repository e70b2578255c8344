"""--group-size."""

import pytest
from support import CORPUS, SMALL, TEXT, float_logits, random_model, relative, token_ids

import rbln_quant


@pytest.mark.parametrize("effort", ["fast", "balanced"])
@pytest.mark.parametrize("size", [64, 128])
def test_groups_keep_more_than_rows_and_load_in_transformers(size, effort, source, tmp_path):
    random_model(source, "llama", hidden_size=256, intermediate_size=256, head_dim=64)
    options, errors = {"weights": "int4", "layout": "vllm", "effort": effort, **SMALL}, {}
    for name, group_size in (("rows", None), ("groups", size)):
        result = rbln_quant.quantize(source, tmp_path / name, group_size=group_size, **options)
        errors[name] = sum(record["error"] for record in result["layers"].values())
    assert result["weights"] == f"int4 per group of {size}" and errors["groups"] < errors["rows"]
    ids, folder = token_ids(), tmp_path / "groups"
    assert relative(rbln_quant.load(folder)(ids).logits, float_logits(folder, ids)) < 1e-4
    assert rbln_quant.evaluate(folder, reference=source, data=TEXT, **SMALL)["kl"] > 0


def test_refusals(refused, source):
    words = ["quantize", CORPUS / "base-llama", "--group-size", 64, "--weights"]
    refused([*words, "int4"], "--layout vllm")
    refused([*words, "fp8", "--layout", "vllm"], "int4 or int8")
    narrow = ["quantize", random_model(source, "llama"), "--weights", "int4", "--layout", "vllm"]
    refused([*narrow, "--group-size", 128], "q_proj has 64 inputs", "--group-size 64")
    with pytest.raises(rbln_quant.UsageError, match="64 or 128"):
        rbln_quant.quantize(source, source / "out", weights="int4", layout="vllm", group_size=32)
