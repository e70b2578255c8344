"""Other producers' checkpoints and adapters for vision-language models, in the old and the new spelling."""

import itertools
import json
import re
from functools import cache

import peft
import pytest
import torch
import transformers
from compressed_tensors.compressors import pack_to_int32
from safetensors.torch import load_file, save_file
from support import ATOM, edited, read_json, relative, tensors, weight
from tiny_vision import VISION_MODELS, image_inputs, tiny_vision

import rbln_quant
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.formats.describe import describe
from rbln_quant.formats.plausibility import check_plausible
from rbln_quant.runtime.loading import ModelLoader

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# As in the checkpoints that Qwen and Google published.
OLD_PREFIXES = {
    "qwen2_5_vl": {"model.language_model.": "model.", "model.visual.": "visual."},
    "gemma3": {"model.language_model.": "language_model.model.", "lm_head": "language_model.lm_head"}
    | {"model.vision_tower.": "vision_tower.vision_model.", "model.multi_modal_": "multi_modal_"},
}
OLD_PREFIXES["llava"] = OLD_PREFIXES["gemma3"]
DOWN = "model.language_model.layers.1.mlp.down_proj"
TOWERS = {"qwen2_5_vl": "model.visual.blocks.0.mlp.up_proj", "gemma3": "model.vision_tower.encoder.layers.0.mlp.fc1"}
MIXED = list(itertools.product(TOWERS, ("old", "new"), ("old", "new")))


def spelled(name, family, spelling):
    for new, old in OLD_PREFIXES[family].items() if spelling == "old" else ():
        if name.startswith(new):
            return old + name.removeprefix(new)
    return name


def loaded(family):
    return transformers.AutoModelForImageTextToText.from_pretrained(
        tiny_vision(family), dtype=torch.float32, attn_implementation="eager"
    )


@cache
def floats(family):
    return loaded(family).state_dict()


def projections(family):
    return [name[:-7] for name in floats(family) if re.search(r"(language|text)_model\.layers.*_proj\.weight", name)]


def rounded(values, bits, group):
    rows, columns = values.shape
    groups = values.view(rows, -1, group or columns)
    scale = groups.abs().amax(2, keepdim=True) / (2 ** (bits - 1) - 1)
    codes = (groups / scale).round()
    return codes.view(rows, columns).to(torch.int8), scale[..., 0], (codes * scale).view(rows, columns)


def words(values, bits, order=None):
    """Unsigned values, packed along the last axis with the first in the lowest bits."""
    values = values.long().reshape(len(values), -1, 32 // bits)
    return ((values[..., order] if order else values) << torch.arange(0, 32, bits)).sum(2).int()


# Each gives a module's tensors, and the weight that they stand for.
def int8(values):
    codes, scale, meant = rounded(values, 8, None)
    return {"weight": codes, "weight_scale": scale}, meant


def fp8(values):
    scale = values.abs().max() / 448
    codes = (values / scale).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.02)}, codes.float() * scale


def packed(values):
    codes, scale, meant = rounded(values, 4, 16)
    stored = {"weight_packed": pack_to_int32(codes, 4), "weight_shape": torch.tensor(values.shape)}
    return stored | {"weight_scale": scale}, meant


def gptq(values, bits=4):
    (codes, scale, meant), middle = rounded(values, bits, 16), 2 ** (bits - 1)
    zeros = words(torch.full(scale.T.shape, middle - 1), bits)
    return {"qweight": words(codes.long() + middle, bits).T, "qzeros": zeros, "scales": scale.T}, meant


def awq(values):
    (codes, scale, meant), order = rounded(values, 4, 16), [0, 2, 4, 6, 1, 3, 5, 7]
    zeros = words(torch.full(scale.T.shape, 8), 4)
    return {"qweight": words(codes.T + 8, 4, order), "qzeros": zeros, "scales": scale.T}, meant


def quark_int4(values):
    codes, scale, meant = rounded(values, 4, 16)
    return {"weight": words(codes.T & 15, 4), "weight_scale": scale.T}, meant


def modelopt_awq(values):
    gain = torch.linspace(0.5, 2, values.shape[1])
    codes, scale, meant = rounded(values / gain, 4, 16)
    nibbles = (codes & 15).to(torch.uint8)
    return {"weight": nibbles[::2] | nibbles[1::2] << 4, "weight_scale": scale, "pre_quant_scale": gain}, meant * gain


def produce(folder, family, spelling, encoders, settings, *, more=None, place=lambda config: config):
    """A checkpoint with these modules quantized, and the weights that it stands for."""
    stored, meant = dict(floats(family)) | (more or {}), {}
    for module, encode in encoders.items():
        parts, meant[module] = encode(stored.pop(f"{module}.weight"))
        stored |= {f"{module}.{part}": values for part, values in parts.items()}

    def change(old):
        old.clear()
        old |= {spelled(name, family, spelling): values for name, values in stored.items()}

    edited(tiny_vision(family), folder, change, lambda config: place(config).update(quantization_config=settings))
    return meant


def compressed(*groups, **more):
    named = {f"group_{index}": group for index, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": named, **more}


def described(folder):
    return describe(open_checkpoint(folder))


def notes(folder):
    return " ".join(read_json(folder / "rbln_quant.json")["notes"])


INT8 = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "int", "strategy": "channel"}}
W8A8 = INT8 | {"input_activations": {"num_bits": 8, "type": "int", "dynamic": True}}
INT4 = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 16}}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 16, "sym": True}
AUTOROUND = GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}
QUARK_INT8 = {"weight": {"dtype": "int8", "qscheme": "per_channel", "ch_axis": 0}}
QUARK_W8A8 = QUARK_INT8 | {"input_tensors": {"dtype": "int8", "is_dynamic": True}}
QUARK = {"quant_method": "quark", "global_quant_config": QUARK_W8A8}
QUARK_INT4 = {"weight": {"dtype": "int4", "qscheme": "per_group", "group_size": 16}}

# Given a module's name, each of these leaves that module's input, and no other's, in float.
INPUT_RULES = {
    "ignored name": lambda name: compressed(W8A8, ignore=[name]),
    "ignored pattern": lambda name: compressed(W8A8, ignore=[f"re:{re.escape(name)}$"]),
    "target": lambda name: compressed(W8A8, INT8 | {"targets": [name]}),
    "target pattern": lambda name: compressed(W8A8, INT8 | {"targets": [f"re:{name}"]}),
    "negative pattern": lambda name: compressed(INT8, W8A8 | {"targets": [f"re:(?!{name}).*_proj"]}),
    "quark exclude": lambda name: QUARK | {"exclude": [name[:-2] + "*"]},
    "quark name": lambda name: QUARK | {"layer_quant_config": {name: QUARK_INT8}},
    "quark pattern": lambda name: QUARK | {"layer_quant_config": {name[:-2] + "*": QUARK_INT8}},
}
# And these give it 8 bits, where the others have 4.
BITS_RULES = {
    "dynamic": lambda name: GPTQ | {"dynamic": {f"+:{re.escape(name)}": {"bits": 8}}},
    "extra_config name": lambda name: AUTOROUND | {"extra_config": {name: {"bits": 8}}},
    "extra_config pattern": lambda name: AUTOROUND | {"extra_config": {f"^{name[:-2]}.*": {"bits": 8}}},
}


@pytest.mark.parametrize(("family", "in_tensors", "in_rules"), MIXED)
def test_rules_apply_in_either_spelling(family, in_tensors, in_rules, tmp_path):
    name, modules = spelled(DOWN, family, in_rules), projections(family)
    for title, rule in INPUT_RULES.items():
        produce(tmp_path / title, family, in_tensors, dict.fromkeys(modules, int8), rule(name))
        assert [key for key, linear in described(tmp_path / title).projections() if not linear.inputs] == [DOWN], title

    encoders = dict.fromkeys(modules, gptq) | {DOWN: lambda values: gptq(values, 8)}
    for title, rule in BITS_RULES.items():
        produce(tmp_path / title, family, in_tensors, encoders, rule(name))
        found = [key for key, linear in described(tmp_path / title).projections() if linear.storage.bits == 8]
        assert found == [DOWN], title

    layers = {spelled(key, family, in_rules): {"quant_algo": "W8A8_SQ_PER_CHANNEL"} for key in modules}
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    settings["quantized_layers"] = layers | {name: {"quant_algo": "W8A16"}}
    produce(tmp_path / "modelopt", family, in_tensors, dict.fromkeys(modules, int8), settings)
    assert [key for key, linear in described(tmp_path / "modelopt").projections() if not linear.inputs] == [DOWN]

    produce(tmp_path / "skip", family, in_tensors, dict.fromkeys(modules, gptq), GPTQ | {"dynamic": {f"-:{name}": {}}})
    with pytest.raises(rbln_quant.RblnQuantError, match="leaves it in float"):
        described(tmp_path / "skip")


def test_two_spellings_of_a_module_with_different_rules_are_refused(source, refused):
    rules = {DOWN: {"bits": 4}, spelled(DOWN, "gemma3", "old"): {"bits": 8}}
    produce(source, "gemma3", "old", dict.fromkeys(projections("gemma3"), gptq), AUTOROUND | {"extra_config": rules})
    refused(["convert", source], DOWN, "the same module")


PRODUCERS = {
    "int8": (int8, compressed(INT8)),
    "packed": (packed, compressed(INT4)),
    "fp8": (fp8, {"quant_method": "fp8", "activation_scheme": "static", "modules_to_not_convert": ["lm_head"]}),
    "gptq": (gptq, GPTQ),
    "auto-round": (gptq, AUTOROUND),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 16, "version": "gemm"}),
    "quark": (quark_int4, QUARK | {"global_quant_config": QUARK_INT4, "export": {"pack_method": "order"}}),
    "modelopt": (modelopt_awq, {"quant_method": "modelopt", "quant_algo": "W4A16_AWQ", "group_size": 16}),
}


@pytest.mark.parametrize(("producer", "family"), list(zip(PRODUCERS, itertools.cycle(TOWERS))))
def test_a_quantized_tower_is_decoded(producer, family, source, out):
    (encode, settings), tower = PRODUCERS[producer], TOWERS[family]
    cache_scale = f"{tower.partition('.mlp')[0]}.self_attn.k_scale"
    encoders = dict.fromkeys([*projections(family), tower], encode)
    meant = produce(source, family, "old", encoders, settings, more={cache_scale: torch.tensor(0.1)})
    rbln_quant.convert(source, out)

    written = tensors(out)
    assert relative(written[f"{tower}.weight"], meant[tower]) < 1e-6
    assert {name for name in written if name.startswith(tower)} == {f"{tower}.weight", f"{tower}.bias"}
    assert f"The producer quantized {tower}" in notes(out)
    assert spelled(cache_scale, family, "old") in notes(out)
    assert (spelled(f"{tower}.input_scale", family, "old") in notes(out)) == (producer == "fp8")
    assert "Implausible" not in notes(out)
    if producer != "modelopt":  # whose gains are folded
        assert relative(weight(written, DOWN), meant[DOWN]) < 0.02
    simulated = ModelLoader.as_stored(open_checkpoint(source)).load()
    assert torch.equal(simulated.get_submodule(tower).weight, written[f"{tower}.weight"])


def test_a_towers_codes_need_their_scale(source, refused):
    encoders = dict.fromkeys(projections("gemma3"), int8) | {TOWERS["gemma3"]: lambda w: ({"weight": w.char()}, w)}
    produce(source, "gemma3", "old", encoders, compressed(INT8))
    refused(["convert", source], "fc1.weight_scale is missing")


@pytest.mark.parametrize("stale", [False, True])
def test_a_nested_quantization_config_is_read_and_not_kept(stale, source, out):
    encoders = dict.fromkeys(projections("gemma3"), gptq)
    meant = produce(source, "gemma3", "old", encoders, GPTQ, place=lambda config: config["text_config"])
    if stale:
        config = read_json(source / "config.json") | {"quantization_config": GPTQ}
        config["text_config"]["quantization_config"] = config["vision_config"]["quantization_config"] = compressed(INT8)
        (source / "config.json").write_text(json.dumps(config))
    rbln_quant.convert(source, out, npu=ATOM)
    assert relative(weight(tensors(out), DOWN), meant[DOWN]) < 0.02
    assert (out / "config.json").read_text().count("quantization_config") == 1
    assert ("the outermost is read" in notes(out)) == stale


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("paligemma", "vision_tower.vision_model.head.probe"),
        ("llava", "vision_tower.vision_model.embeddings.position_ids"),
        ("qwen3_5", "mtp.layers.0.mlp.up_proj.weight"),
        ("exaone4_5", "mtp.fc.weight"),
    ],
)
def test_tensors_that_transformers_leaves_out_are_dropped_with_a_note(family, name, source, out):
    edited(tiny_vision(family), source, lambda stored: stored.update({name: torch.ones(8, 8)}))
    rbln_quant.quantize(source, out, weights="int8", effort="fast")
    assert name in notes(out)


@pytest.mark.parametrize("family", VISION_MODELS)
def test_the_plausibility_check_is_quiet(family, source):
    modules = [name for name, _ in described(tiny_vision(family)).projections()]
    produce(source, family, "new", dict.fromkeys(modules, packed), compressed(INT4))
    assert described(source).quantized
    assert check_plausible(described(source)) == []


@torch.no_grad()
def adapted(family, folder, spelling="new", **settings):
    """The model that peft runs, whose adapter is saved in `folder`."""
    torch.manual_seed(1)
    model = peft.get_peft_model(loaded(family), peft.LoraConfig(r=4, lora_alpha=8, **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    file, prefix = folder / "adapter_model.safetensors", "base_model.model."
    stored = load_file(file)
    save_file({prefix + spelled(key.removeprefix(prefix), family, spelling): stored[key] for key in stored}, file)
    return model.eval()


@pytest.mark.parametrize(
    ("family", "spelling", "settings"),
    [
        ("qwen2_5_vl", "old", {"target_modules": "all-linear", "alpha_pattern": {DOWN: 40}}),
        ("qwen3_vl", "new", {"target_modules": "all-linear", "use_dora": True}),
        ("gemma3", "old", {"target_modules": ["q_proj", "fc1"], "modules_to_save": ["multi_modal_projector"]}),
        ("llava", "old", {"target_modules": ["fc2", "linear_2"], "lora_bias": True}),
        ("llava", "old", {"target_modules": r"model\.language_model.*_proj|lm_head", "rank_pattern": {DOWN: 2}}),
        ("gemma4", "new", {"target_modules": "all-linear"}),
    ],
)
@torch.no_grad()
def test_an_adapter_is_merged_into_the_decoder_and_the_tower(family, spelling, settings, tmp_path):
    expected = adapted(family, tmp_path, spelling, **settings)(**image_inputs(family)).logits
    merged = ModelLoader.as_stored(open_checkpoint(tiny_vision(family), adapter=tmp_path)).load(attention="eager")
    assert relative(merged(**image_inputs(family)).logits, expected) < 1e-4
    assert relative(loaded(family)(**image_inputs(family)).logits, expected) > 0.01


def test_a_towers_merged_weights_are_written(tmp_path, out):
    model = adapted("llava", tmp_path / "lora", "old", target_modules=["fc1", "linear_2"], lora_bias=True)
    rbln_quant.quantize(tiny_vision("llava"), out, adapter=tmp_path / "lora", weights="int8", effort="fast")
    written, merged = tensors(out), model.merge_and_unload().state_dict()
    changed = [name for name in merged if not torch.equal(merged[name], floats("llava")[name])]
    assert len(changed) == 6
    assert all(relative(written[name], merged[name]) < 1e-6 for name in changed)


@pytest.mark.parametrize("target", ["patch_embedding", "position_embedding"])
def test_lora_on_a_towers_convolution_or_table_is_refused(target, tmp_path, refused):
    adapted("llava", tmp_path / "lora", target_modules=["q_proj", target])
    words = ["quantize", tiny_vision("llava"), "--adapter", tmp_path / "lora", "--weights", "int8"]
    refused(words, target, "cannot be merged", "merge_and_unload")
