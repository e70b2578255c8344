"""Each projection has its own format, or none."""

import pytest
import torch
from support import ATOM, CORPUS, SMALL, float_logits, random_model, read_json, relative, tensors, token_ids
from tiny_models import tiny

import rbln_quant

MODEL = CORPUS / "base-llama"


def kept(result):
    return {
        name.removeprefix("model.layers.")
        for name, record in result["layers"].items()
        if record["treatment"] == "float"
    }


@pytest.mark.parametrize(
    "options", [{"weights": "int8"}, {"weights": "int4", **SMALL}, {"weights": "fp8", "effort": "balanced", **SMALL}]
)
def test_in_the_vllm_layout(options, out, tmp_path):
    result = rbln_quant.quantize(MODEL, out, layout="vllm", keep_float=["down_proj", "*.0.self_attn.q_proj"], **options)
    assert kept(result) == {"0.mlp.down_proj", "1.mlp.down_proj", *(f"0.self_attn.{x}_proj" for x in "qkv")}
    assert {f"model.layers.{name}" for name in kept(result)} < set(
        read_json(out / "config.json")["quantization_config"]["ignore"]
    )
    ids = token_ids(batch=8)
    ours, exact = rbln_quant.load(out)(ids).logits, float_logits(MODEL, ids)
    if options["weights"] != "fp8":  # whose inputs transformers would round
        assert relative(ours, float_logits(out, ids)) < 1e-4
    rbln_quant.quantize(MODEL, tmp_path / "all", layout="vllm", **options)
    assert relative(ours, exact) < relative(rbln_quant.load(tmp_path / "all")(ids).logits, exact)


def test_a_kept_projection_has_the_sources_bytes_and_counts_in_the_size(out, tmp_path):
    rbln_quant.quantize(MODEL, out, weights="int8", layout="vllm", keep_float="mlp.*")
    name = "model.layers.1.mlp.up_proj.weight"
    assert torch.equal(tensors(out)[name], tensors(MODEL)[name])
    rbln_quant.quantize(MODEL, tmp_path / "all", weights="int8", layout="vllm")
    some, none = (rbln_quant.plan(each, npu="RBLN-CR03")["recommended"]["weights"] for each in (out, tmp_path / "all"))
    assert some - none == 2 * 3 * 128 * 256


@pytest.mark.parametrize("options", [{}, {"activations": "int8", "effort": "balanced", **SMALL}])
def test_where_compile_builds_the_model(options, out):
    result = rbln_quant.quantize(tiny("opt")[0], out, weights="int8", keep_float="fc2", **options)
    assert len(kept(result)) == 2
    assert rbln_quant.compile(out, npu=ATOM, max_seq_len=256, dry_run=True)["logit_error"] < 1e-3


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["down_proj"], "--layout vllm"),
        (["down", "--layout", "vllm"], "matches no projection"),
        (["*", "--layout", "vllm"], "nothing to quantize"),
    ],
)
def test_refusals(words, phrase, refused):
    refused(["quantize", MODEL, "--weights", "int8", "--keep-float", *words], "--keep-float", phrase)


@pytest.mark.parametrize("width", [256, 200])
def test_block_fp8_is_fitted(width, source, tmp_path):
    random_model(source, "llama", hidden_size=256, intermediate_size=width, head_dim=64, initializer_range=0.05)
    kls = {}
    for effort in ("fast", "balanced"):
        rbln_quant.quantize(
            source, tmp_path / effort, weights="fp8", layout="vllm", effort=effort, samples=16, seq_len=256
        )
        kls[effort] = rbln_quant.evaluate(tmp_path / effort, reference=source, samples=8, seq_len=128)["kl"]
    assert kls["balanced"] < 0.8 * kls["fast"]
