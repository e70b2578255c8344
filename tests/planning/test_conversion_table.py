"""The conversion table."""

import pytest
from support import ATOM, CORPUS, edited, relative, tensors, weight

import rbln_quant


@pytest.mark.parametrize(
    ("name", "options", "scheme", "note"),
    [
        ("ct-fp8-kv", {}, "fp8 fp8 fp8", ""),
        ("ct-fp8-kv", {"npu": ATOM}, "int8 fp16 fp16", "ATOM"),
        ("ct-fp8-kv", {"weights": "int8"}, "int8 fp16 fp8", "become fp16"),
        ("ct-fp8-kv", {"weights": "int8", "sdk": "0.9"}, "int8 fp16 fp16", "SDK 0.9"),
        ("ct-fp8-kv", {"activations": "fp16", "kv_cache": "fp16"}, "fp8 fp16 fp16", "dropped"),
        ("ct-fp8-dynamic-llama-tied", {}, "fp8 fp16 fp16", "calibrate"),
        ("ct-fp8-ignore-sharded-qwen2", {}, "fp8 fp16 fp16", "no ignore list"),
        ("modelopt-fp8-kv-clamped-qwen3", {}, "fp8 fp8 fp8", "placeholders"),
        ("quark-fp8-kv", {}, "fp8 fp8 fp8", "before RoPE"),
        ("ct-w8a8", {}, "int8 int8 fp16 dynamic", ""),
        ("ct-w8a8", {"sdk": "0.9"}, "int8 fp16 fp16", "become fp16"),
        ("quark-int8", {}, "int8 int8 fp16", "folded"),
        ("modelopt-int8-sq", {}, "int8 fp16 fp16", "multiplied into the weights"),
        ("ct-w4a16-group", {"weights": "int4"}, "int4 fp16 fp16", "--effort balanced"),
        ("ct-w4a16-channel", {"activations": "int8"}, "int4 int8 fp16 dynamic", ""),
    ],
)
def test_default_results(name, options, scheme, note, out):
    result = rbln_quant.convert(CORPUS / name, out, **options)
    found = result["quantization"]
    assert [
        found["weights"],
        found["activations"],
        found["kv_caches"],
        *["dynamic"] * ("dynamic" in found),
    ] == scheme.split()
    assert note in " ".join(result["notes"])
    assert rbln_quant.inspect(CORPUS / name, **options)["conversion"]["quantization"] == found


@pytest.mark.parametrize(
    ("name", "options", "phrase"),
    [
        ("fbgemm-fp8", ["--activations", "fp8"], "calibrate"),
        ("fbgemm-fp8", ["--kv-cache", "fp8"], "calibrate"),
        ("ct-fp8-kv", ["--weights", "fp8", "--npu", ATOM], "ATOM"),
        ("ct-fp8-kv", ["--kv-cache", "fp8", "--npu", ATOM], "ATOM"),
        ("fbgemm-fp8", ["--sdk", "0.9"], "--weights int8"),
        ("autoround-gptq-asym-qwen2", ["--activations", "int8"], "biases"),
        ("ct-w8a8", ["--activations", "int8", "--sdk", "0.9"], "--sdk 0.12"),
        ("base-llama", [], "quantize"),
    ],
)
def test_refusals_name_a_way_out(name, options, phrase, refused):
    refused(["convert", CORPUS / name, *options], phrase)


def test_kv_scales_for_another_number_format_are_not_reused(source, out):
    edited("ct-fp8-kv", source, config=lambda c: c["quantization_config"]["kv_cache_scheme"].update(type="int"))
    assert rbln_quant.convert(source, out)["quantization"]["kv_caches"] == "fp16"


@pytest.mark.parametrize(
    ("weights", "sdk", "bound"),
    [("int8", "0.12", 0.01), ("fp8", "0.12", 0.03), ("fp8", "0.8", 0.03), ("int4", "0.12", 0.13)],
)
def test_the_manifest_reports_the_true_error(weights, sdk, bound, out):
    result = rbln_quant.quantize(CORPUS / "base-llama", out, weights=weights, effort="fast", sdk=sdk)
    ours, theirs = tensors(out), tensors(CORPUS / "base-llama")
    assert len(result["layers"]) == 14
    for module, record in result["layers"].items():
        assert record["error"] == pytest.approx(relative(weight(ours, module), theirs[f"{module}.weight"]), rel=1e-3)
        assert record["error"] < bound
