"""A result that is far worse than its scheme should be is avoided, or else named."""

import pytest
import torch
from support import CORPUS, SMALL, TEXT, edited, read_json, relative, same_bytes, tensors, token_ids, weight

import rbln_quant

FLOAT16_NORMAL = torch.finfo(torch.float16).smallest_normal


@pytest.fixture
def loud_keys(source):
    """Large key biases on each head's two slowest RoPE channels, as Qwen2.5 is reported to have."""

    def change(stored):
        for key in [key for key in stored if key.endswith("k_proj.bias")]:
            stored[key].view(2, 2, -1)[:, :, -1] = torch.tensor([90.0, -170.0])

    floats = edited("base-qwen2", source / "float", change, lambda c: c["rope_parameters"].update(rope_theta=1e6))
    rbln_quant.quantize(floats, source / "int8", weights="int8")
    return source / "int8"


@pytest.mark.parametrize("options", [[], ["--activations", "int8"]])
def test_an_fp8_cache_that_does_harm_is_not_the_default(options, loud_keys, out, cli):
    result = cli("calibrate", loud_keys, "-o", out, "--samples", 4, *options)
    assert result.exit_code == 0 and "KV cache is left in fp16: fp8 keys distort" in result.stderr
    assert "needs a REBEL" not in result.stderr
    assert read_json(out / "rbln_quant.json")["quantization"]["kv_caches"] == "fp16"
    assert not any(key.endswith("k_scale") for key in tensors(out))


def test_asked_for_it_comes_with_a_warning(loud_keys, out, cli):
    result = cli("calibrate", loud_keys, "-o", out, "--samples", 4, "--kv-cache", "fp8")
    assert result.exit_code == 0 and "Warning: fp8 keys distort" in result.stderr
    assert rbln_quant.evaluate(out, reference=loud_keys, data=TEXT, samples=2)["kl"] > 0.005
    assert "Suspect" in rbln_quant.report(out, out / "page.html")["verdict"]


@pytest.mark.parametrize("name", ["ct-w8a8", "ct-fp8-ignore-sharded-qwen2", "modelopt-fp8-kv-clamped-qwen3"])
def test_a_harmless_cache_is_measured_and_kept(name, out):
    result = rbln_quant.calibrate_scales(CORPUS / name, out, samples=2)
    assert result["quantization"]["kv_caches"] == "fp8" and "distort" not in " ".join(result["notes"])
    assert all(0 < ranges["k"]["attention"]["kl"] < 0.02 for ranges in result["kv_cache"].values())


def test_a_head_that_would_overflow_float16(source, out):
    def change(stored):
        stored.update({key: values.half() for key, values in stored.items()})
        stored["lm_head.weight"][5] = 65000
        stored["model.norm.weight"].fill_(8)

    rbln_quant.quantize(edited("base-llama", source, change), out, weights="int4", **SMALL)
    stored = tensors(out)
    assert stored["lm_head.weight"].dtype == torch.float32
    assert all(values.float().isfinite().all() for values in stored.values())


@pytest.mark.parametrize("options", [{}, {"effort": "balanced"}, {"sdk": "0.9"}])
def test_folded_scales_stay_normal_in_float16(options, out):
    result = rbln_quant.quantize(CORPUS / "base-qwen2", out, weights="fp8", activations="fp8", **SMALL, **options)
    stored, folded = tensors(out), [name for name, record in result["layers"].items() if "folded_input_scale" in record]
    assert len(folded) == 6 and all(stored[f"{name}.weight_scale"].min() >= FLOAT16_NORMAL for name in folded)
    if not options:
        theirs = tensors(CORPUS / "base-qwen2")
        for name in folded:
            ours = weight(stored, name) / result["layers"][name]["folded_input_scale"]
            assert relative(ours, theirs[f"{name}.weight"]) == pytest.approx(result["layers"][name]["error"], rel=0.02)


def test_beside_carried_codes_the_measured_input_scale_makes_the_room(out):
    source = CORPUS / "quark-fp8-kv-fp8mode-qwen2"
    result = rbln_quant.calibrate_scales(source, out, **SMALL)
    stored, theirs = tensors(out), tensors(source)
    for name in [name for name, record in result["layers"].items() if "folded_input_scale" in record]:
        assert same_bytes(stored[f"{name}.weight"], theirs[f"{name}.weight"])
        assert stored[f"{name}.weight_scale"].min() >= FLOAT16_NORMAL
    ours, exact = (
        rbln_quant.load(folder, quantization={"weights": "fp8", "activations": x})
        for folder, x in ((out, "fp8"), (source, "fp16"))
    )
    assert relative(ours(token_ids()).logits, exact(token_ids()).logits) < 0.03
