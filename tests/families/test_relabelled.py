"""Other producers' checkpoints of the relabelled families, and configs that have no equivalent."""

import json

import pytest
import torch
from support import ATOM, CORPUS, edited, random_model, read_json, relative, shards, tensors, token_ids
from tiny_models import GRANITE, as_exaone, exaone_name, outputs, tiny

import rbln_quant
from rbln_quant.formats import decode


def in_fp8(floats, folder, block):
    """A block-fp8 checkpoint, and its twin with the same values in float."""

    def quantize(stored):
        for name in [key for key in stored if key.endswith("_proj.weight")]:
            blocks = stored[name].unflatten(0, (-1, block[0])).unflatten(2, (-1, block[1]))
            scale = blocks.abs().amax((1, 3), keepdim=True) / 448
            stored[name] = (blocks / scale).to(torch.float8_e4m3fn).view(stored[name].shape)
            stored[f"{name}_scale_inv"] = scale[:, 0, :, 0]

    def dequantize(stored):
        for name in [key for key in stored if key.endswith("_proj.weight")]:
            scale = stored.pop(f"{name}_scale_inv").repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
            stored[name] = stored[name].float() * scale

    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    quantized = edited(floats, folder / "fp8", quantize, lambda config: config.update(quantization_config=settings))
    return quantized, edited(quantized, folder / "twin", dequantize, lambda config: config.pop("quantization_config"))


@pytest.mark.parametrize(
    ("family", "settings", "treatments"),
    [
        ("granite", GRANITE | {"head_dim": 32}, {"carried"}),
        ("ernie4_5", {"head_dim": 64, "use_bias": True}, {"carried"}),
        ("ernie4_5", {"head_dim": 96}, {"rounded"}),  # reordering would move rows between blocks
        ("phi3", {"num_key_value_heads": 2, "head_dim": 32}, {"rounded"}),  # and so would splitting
    ],
)
def test_block_fp8_is_carried_where_no_row_leaves_its_block(family, settings, treatments, source, out):
    sizes = {"hidden_size": 128, "num_key_value_heads": 4, "initializer_range": 0.05}
    quantized, twin = in_fp8(random_model(source / "float", family, **sizes | settings), source, [128, 128])
    result = rbln_quant.convert(quantized, out, layout="vllm")
    assert {record["treatment"] for record in result["layers"].values()} == treatments
    error = relative(rbln_quant.load(out)(token_ids()).logits, outputs(twin, token_ids()))
    assert error < (1e-5 if treatments == {"carried"} else 0.03)


def test_reordered_rows_do_not_depend_on_the_tile_size(source, tmp_path, monkeypatch):
    random_model(source, "ernie4_5", head_dim=24)
    rbln_quant.quantize(source, tmp_path / "whole", weights="int8")
    monkeypatch.setattr(decode, "TILE_VALUES", 1024)
    rbln_quant.quantize(source, tmp_path / "tiled", weights="int8")
    assert shards(tmp_path / "whole") == shards(tmp_path / "tiled")


def test_granites_multipliers_are_exact_in_a_bf16_model(source, out):
    rbln_quant.quantize(random_model(source, "granite", torch.bfloat16, **GRANITE), out, weights="int8")
    name = "model.embed_tokens.weight"
    assert torch.equal(tensors(out)[name], tensors(source)[name].float() * 12)
    assert not GRANITE.keys() & read_json(out / "config.json").keys()


@pytest.mark.parametrize("name", ["autoawq-gemm", "ct-w4a16-group", "ct-fp8-kv"])
def test_a_quantized_exaone_converts_as_the_llama_that_it_is(name, source, out, tmp_path):
    as_exaone(CORPUS / name, source)
    config = read_json(source / "config.json")
    for group in config["quantization_config"].get("config_groups", {}).values():
        group["targets"] = [exaone_name("re:.*(self_attn|gate_proj|up_proj|down_proj)")]
    (source / "config.json").write_text(json.dumps(config))
    rbln_quant.convert(source, out)
    rbln_quant.convert(CORPUS / name, tmp_path / "llama")
    assert shards(out) == shards(tmp_path / "llama")
    assert "auto_map" not in read_json(out / "config.json") and not list(out.glob("*.py"))


@pytest.mark.parametrize(
    ("name", "settings", "phrase"),
    [
        ("exaone", {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}, "yarn"),
        ("exaone", {"num_hidden_layers": 3}, "num_layers"),
        ("granite", {"residual_multiplier": 0}, "residual_multiplier"),
    ],
)
def test_configs_without_an_equivalent(name, settings, phrase, source, refused):
    edited(tiny(name)[0], source, config=lambda config: config.update(settings))
    refused(["quantize", source, "--weights", "int8"], phrase)


def test_a_float_model_is_relabelled_before_it_is_compiled(refused):
    refused(["compile", tiny("exaone")[0], "--npu", ATOM, "--dry-run"], "ExaoneForCausalLM", "rbln-quant quantize")
