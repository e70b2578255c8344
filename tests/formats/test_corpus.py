"""Every producer's checkpoint, converted, then loaded by the vendor's loader and held against the producer's values."""

import os
import subprocess
import sys
from functools import cache

import pytest
import torch
import warm
from fixtures.build import sketch
from safetensors.torch import load_file
from sdks import sdk_python
from support import CASES, CORPUS, DENSE, MOE, ROOT, contents, oracle, read_json, relative, same_bytes, tensors

import rbln_quant

FORMATS = {"modelopt": "tensorrt", "quark": "quark", "autoawq": "awq", "gptqmodel": "gptq", "autoround-gptq": "gptq"}
NORMS = dict.fromkeys(("q_proj", "k_proj", "v_proj"), "input_layernorm")
NORMS |= dict.fromkeys(("gate_proj", "up_proj"), "post_attention_layernorm")
FEEDS = {"v_proj": "o_proj", "up_proj": "down_proj"}


def expected_weights(name):
    stored = CASES[name]["weights"]
    if stored["dtype"].startswith("float8"):
        return "fp8"
    return "int4" if name == "ct-w4a16-channel" else "int8"


def sdk_has(name, sdk):
    number, per_tensor = expected_weights(name), CASES[name]["weights"]["granularity"] == "tensor"
    return sdk == "0.12" or {"fp8": per_tensor, "int8": sdk == "0.9", "int4": True}[number]


def tolerance(name, module):
    case = CASES[name]
    if module in case["float_linears"] or case["weights"]["granularity"] == "block":
        return 0.03
    fits = case["weights"]["granularity"] in ("tensor", "channel") and case["weights"]["symmetric"]
    return 1e-6 if fits and not (name == "modelopt-int8-sq" and module.endswith("o_proj")) else 0.012


@cache
def loaded_by_vendor(sdk):
    python, folder = sdk_python(sdk), CORPUS / f"converted-{sdk}"
    for name in DENSE:
        if sdk_has(name, sdk):
            rbln_quant.convert(CORPUS / name, folder / name, sdk=sdk)
    script = [ROOT / "tests" / "vendor_batch.py", folder, CORPUS / "oracles"]
    env = os.environ | {"PYTHONPATH": str(ROOT / "tools")}
    if python == sys.executable:
        warm.output(*script, env=env)
    else:
        subprocess.run([python, *script], check=True, env=env)
    return folder


def input_gain(module, seen, stored, truth):
    """What the converted model multiplies a linear's input by, read from its norms and input scales."""
    layer, short = module.rsplit(".", 2)[0], module.rsplit(".", 1)[1]
    if short in NORMS:
        return seen[f"{layer}.{NORMS[short]}.weight"] / stored[f"{layer}.{NORMS[short]}.weight"].float()
    gain = torch.ones(seen[f"{module}.weight"].shape[1])
    if short == "down_proj":  # in these samples, the query heads of a value head never share their pre-scale
        gain = gain * truth.get(f"{module}.pre_quant_scale", 1)
    if f"{module}.input_scale" in seen:
        gain = gain * seen[f"{module}.input_scale"] / truth[f"{module}.input_scale"].float().reshape(())
    return gain


def with_split_projections(truth):
    for key in [key for key in truth if key.endswith(("qkv_proj.weight", "gate_up_proj.weight"))]:
        parent, fused = key.rsplit(".", 2)[:2]
        parts = {"q": 128, "k": 64, "v": 64} if fused == "qkv_proj" else {"gate": 256, "up": 256}
        for part, rows in zip(parts, truth.pop(key).split(list(parts.values())), strict=True):
            truth[f"{parent}.{part}_proj.weight"] = rows
            truth[f"{parent}.{part}_proj.input_scale"] = truth[f"{parent}.{fused}.input_scale"]
    return truth


@pytest.mark.parametrize("name", DENSE)
@pytest.mark.parametrize("sdk", ["0.12", "0.9", "0.8"])
def test_the_vendor_loads_what_the_producer_meant(name, sdk, refused):
    if not sdk_has(name, sdk):
        return refused(["convert", CORPUS / name, "--sdk", sdk], "--sdk 0.12")
    folder, case = loaded_by_vendor(sdk), CASES[name]
    report, seen = read_json(folder / f"{name}.json"), load_file(folder / f"{name}.tensors")
    truth, stored = with_split_projections(oracle(name)), tensors(CORPUS / name)
    scheme = read_json(folder / name / "rbln_quant.json")["quantization"]
    assert scheme["weights"] == expected_weights(name)
    assert not report["unloaded"]
    assert len(report["unexpected"]) == (sdk == "0.8" and scheme["weights"] == "int4")

    for module in [key.removesuffix(".weight") for key in seen if key.endswith("_proj.weight")]:
        gain = input_gain(module, seen, stored, truth)
        if f"{module}.input_scale" in seen:
            wanted = truth[f"{module}.input_scale"].float().reshape(())
            assert relative(seen[f"{module}.input_scale"] / gain, wanted.expand_as(gain)) < 1e-6
        ours = seen[f"{module}.weight"] * gain / truth.get(f"{module}.pre_quant_scale", 1)
        if (short := module.rsplit(".", 1)[1]) in FEEDS:
            ours = ours / input_gain(module.replace(short, FEEDS[short]), seen, stored, truth)[: len(ours), None]
        theirs = truth[f"{module}.weight"] if f"{module}.weight" in truth else sketch(stored[f"{module}.weight"])
        assert relative(sketch(ours), theirs) < tolerance(name, module), module

    kv = [key for key in truth if key.endswith((".k_scale", ".v_scale"))]
    assert scheme["kv_caches"] == ("fp8" if kv else "fp16")
    assert all(seen[key].item() == truth[key].item() for key in kv)
    assert relative(seen["logits"], truth["logits"]) < case["oracle"]["logits_vs_dequantized"] + 0.006


@pytest.mark.parametrize("name", CASES)
def test_inspect_names_the_format(name):
    expected = next((format for prefix, format in FORMATS.items() if name.startswith(prefix)), "default")
    result = rbln_quant.inspect(CORPUS / name)
    assert result["format"] == expected
    assert not result["refused"]


def test_quantized_experts_go_to_the_layout_that_keeps_them(out):
    assert rbln_quant.convert(CORPUS / MOE, out)["recipe"]["layout"] == "vllm"


@pytest.mark.parametrize("name", ["modelopt-fp8-kv", "quark-fp8-kv-fp8mode-qwen2", "ct-w8a8", "quark-int8"])
def test_codes_and_companions_are_carried_bit_for_bit(name, out):
    before = contents(CORPUS / name)
    rbln_quant.convert(CORPUS / name, out)
    theirs, ours = tensors(CORPUS / name), tensors(out)
    assert all(same_bytes(ours[key], theirs[key]) for key in theirs if key.endswith(("_proj.weight", "lm_head.weight")))
    assert all(contents(out)[file] == before[file] for file in ("tokenizer.json", "generation_config.json"))
    assert contents(CORPUS / name) == before


@pytest.mark.parametrize("name", DENSE)
def test_load_gives_the_same_model_from_the_producer_and_from_our_output(name, out):
    rbln_quant.convert(CORPUS / name, out)
    truth = oracle(name)
    direct, converted = (rbln_quant.load(folder)(truth["input_ids"]).logits for folder in (CORPUS / name, out))
    assert relative(direct, truth["logits"]) < 0.04
    assert relative(direct, converted) < 0.02  # folded scales can flip an activation's rounding


def test_load_can_stop_after_some_layers():
    model = rbln_quant.load(CORPUS / "ct-fp8-kv", layers=1)
    (layer,) = model.model.layers
    assert isinstance(layer.mlp.down_proj, rbln_quant.Fp8Linear)
    assert layer.self_attn.k_scale.item() == oracle("ct-fp8-kv")["model.layers.0.self_attn.k_scale"].item()
    assert model.generate(torch.tensor([[72, 101]]), max_new_tokens=3, min_new_tokens=3).shape == (1, 5)


def test_load_takes_the_vendors_dict():
    model = rbln_quant.load(CORPUS / "ct-w4a16-channel", quantization={"precision": "w4a16"})
    assert isinstance(model.model.layers[0].mlp.up_proj, rbln_quant.Int4Linear)
    with pytest.raises(rbln_quant.RblnQuantError, match="calibrate"):
        rbln_quant.load(CORPUS / "fbgemm-fp8", quantization={"weights": "fp8", "activations": "fp8"})
