"""Shapes that no listed family has yet need only a spec: a nested decoder behind a tower, and a residual multiplier."""

from dataclasses import replace

import pytest
import torch
import transformers
from support import float_logits, random_model, relative, same_bytes, saved, tensors, token_ids
from tiny_models import GRANITE

import rbln_quant
from rbln_quant.families import FAMILIES
from rbln_quant.families.spec import Names
from rbln_quant.families.text import LLAMA

DATA = {"samples": 8, "seq_len": 128}
LLAVA = replace(
    LLAMA,
    model_type="llava",
    class_name="LlavaForConditionalGeneration",
    headless_class=None,
    config_key="text_config",
    names=Names(decoder="model.language_model"),
    renames=(
        (r"^language_model\.model\.", "model.language_model."),
        (r"^language_model\.lm_head\.", "lm_head."),
        (r"^(vision_tower|multi_modal_projector)\.", r"model.\1."),
    ),
    passes_through=("model.vision_tower.*", "model.multi_modal_projector.*"),
    stream_writers=("model.multi_modal_projector.linear_2",),
    auto_class="AutoModelForImageTextToText",
)


@pytest.fixture
def llava(source):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    text, vision = sizes | {"vocab_size": 264, "initializer_range": 0.1}, sizes | {"image_size": 32, "patch_size": 8}
    torch.manual_seed(0)
    config = transformers.LlavaConfig(text_config=text, vision_config=vision, image_token_index=260)
    return saved(transformers.LlavaForConditionalGeneration(config), source)


@torch.no_grad()
def test_a_nested_decoder_behind_a_tower(llava, out, monkeypatch):
    monkeypatch.setitem(FAMILIES, "llava", LLAVA)
    result = rbln_quant.quantize(llava, out, weights="int8", activations="int8", effort="balanced", **DATA)
    assert "rotate_residual" in [step["step"] for step in result["steps"]]
    inputs = {
        "input_ids": torch.cat([torch.full((1, 16), 260), token_ids(8)], 1),
        "pixel_values": torch.randn(1, 3, 32, 32),
    }
    load = transformers.LlavaForConditionalGeneration.from_pretrained
    expected = load(llava)(**inputs).logits
    assert relative(load(out, dtype=torch.float32)(**inputs).logits, expected) < 0.06
    assert relative(rbln_quant.load(out)(**inputs).logits, expected) < 0.06
    ours = tensors(out)
    tower = {name: values for name, values in tensors(llava).items() if name.startswith("vision_tower.")}
    assert tower and all(same_bytes(ours[f"model.{name}"], values) for name, values in tower.items())


def test_no_tensor_passes_through_by_default(llava, refused, monkeypatch):
    monkeypatch.setitem(FAMILIES, "llava", replace(LLAVA, passes_through=LLAVA.passes_through[:1]))
    refused(["quantize", llava, "--weights", "int8"], "multi_modal_projector")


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
