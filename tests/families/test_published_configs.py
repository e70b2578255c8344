"""Configs as their makers spell them, against the model that transformers builds from each."""

import copy
import json

import pytest
import torch
import transformers

from rbln_quant.families import Architecture


def sizes(vocabulary, hidden, intermediate, layers, heads, kv_heads):
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    values = (vocabulary, hidden, intermediate, layers, heads, kv_heads)
    return dict(zip((*names, "num_key_value_heads"), values, strict=True))


def nested(model_type, text, vision, **more):
    return {"model_type": model_type, "text_config": text, "vision_config": vision, **more}


# Model-written after the published configs, in their spellings. The depths are cut, to save time.
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
QWEN2_VL = sizes(151936, 1536, 8960, 2, 12, 2) | {"rms_norm_eps": 1e-6, "rope_theta": 1e6, "tie_word_embeddings": True}
QWEN2_VL |= {"sliding_window": 32768, "use_sliding_window": False, "max_window_layers": 28}
QWEN2_VL |= {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
RESAVED = QWEN2_VL | {"rope_scaling": {"type": "default", "rope_type": "default", "mrope_section": [16, 24, 24]}}
LONG = {"type": "yarn", "mrope_section": [16, 24, 24], "factor": 4, "original_max_position_embeddings": 32768}
PATCHES = {"depth": 1, "in_chans": 3, "spatial_patch_size": 14}
QWEN3_VL = sizes(151936, 2560, 9728, 2, 32, 8) | {"model_type": "qwen3_vl_text", "head_dim": 128, "rope_theta": 5000000}
QWEN3_VL |= {"rope_scaling": {"mrope_interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default"}}
QWEN3_5 = sizes(248320, 5120, 17408, 4, 24, 4) | {"model_type": "qwen3_5_text", "head_dim": 256}
QWEN3_5 |= {"layer_types": [LINEAR] * 3 + [FULL], "linear_num_value_heads": 48, "mtp_num_hidden_layers": 1}
QWEN3_5["rope_parameters"] = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "default"}
QWEN3_5["rope_parameters"] |= {"rope_theta": 10000000, "partial_rotary_factor": 0.25}
EXAONE = sizes(153600, 5120, 27392, 4, 40, 8) | {"model_type": "exaone4_5_text", "max_position_embeddings": 262144}
EXAONE |= {"sliding_window": 4096, "sliding_window_pattern": "LLLG", "layer_types": [SLIDING] * 3 + [FULL]}
EXAONE["rope_scaling"] = {"factor": 16.0, "high_freq_factor": 4.0, "low_freq_factor": 1.0, "rope_type": "llama3"}
EXAONE["rope_scaling"] |= {"original_max_position_embeddings": 8192, "rope_theta": 1e6}
GEMMA3 = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 7}
GEMMA3 |= {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024}
GEMMA4 = sizes(262144, 5376, 21504, 6, 32, 16) | {"model_type": "gemma4_text", "head_dim": 256, "global_head_dim": 512}
GEMMA4 |= {"num_global_key_value_heads": 4, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
GEMMA4 |= {"sliding_window": 1024, "layer_types": [SLIDING] * 5 + [FULL], "use_bidirectional_attention": "vision"}
SIGLIP = {"model_type": "siglip_vision_model", "num_hidden_layers": 1, "vision_use_head": False}
CLIP = {"model_type": "clip_vision_model", "num_hidden_layers": 1, "image_size": 336, "patch_size": 14}
VICUNA = {"model_type": "llama", "num_hidden_layers": 2, "max_position_embeddings": 4096, "vocab_size": 32064}
MISTRAL = {"model_type": "mistral", "num_hidden_layers": 2, "rope_theta": 1e6, "sliding_window": None}
NEMO = MISTRAL | {"hidden_size": 5120, "head_dim": 128, "rope_theta": 1e9, "vocab_size": 131072}
GEMMA = sizes(257216, 2048, 16384, 2, 8, 1) | {"model_type": "gemma", "num_image_tokens": 256}
GEMMA2 = sizes(257216, 2304, 9216, 2, 8, 4) | {"model_type": "gemma2", "sliding_window": 4096}
SMOL = sizes(49280, 576, 1536, 2, 9, 3) | {"model_type": "llama", "head_dim": 64, "rope_theta": 100000}
PHI = sizes(51200, 2560, 10240, 2, 32, 32) | {"partial_rotary_factor": 0.4, "rope_scaling": None, "rope_theta": 1e4}

PUBLISHED = {
    "Qwen2-VL 2B": QWEN2_VL | {"model_type": "qwen2_vl", "vision_config": PATCHES},
    "Qwen2.5-VL, flat": QWEN2_VL | {"model_type": "qwen2_5_vl", "vision_config": PATCHES},
    "Qwen2.5-VL, YaRN": QWEN2_VL | {"model_type": "qwen2_5_vl", "vision_config": PATCHES, "rope_scaling": LONG},
    "Qwen2.5-VL, flat and nested": RESAVED | nested("qwen2_5_vl", RESAVED | {"rope_theta": 2e6}, PATCHES),
    "Qwen3-VL 4B": nested("qwen3_vl", QWEN3_VL, {"model_type": "qwen3_vl", "depth": 1}, tie_word_embeddings=True),
    "Qwen3.5 27B": nested("qwen3_5", QWEN3_5, {"model_type": "qwen3_5", "depth": 1}),
    "Qwen3.5, text": QWEN3_5,
    "EXAONE 4.5": nested("exaone4_5", EXAONE, {"depth": 1}),
    "Gemma 3 4B": nested("gemma3", GEMMA3, SIGLIP),
    "Gemma 3, untied": nested("gemma3", GEMMA3, SIGLIP, tie_word_embeddings=False),
    "Gemma 4 31B": nested("gemma4", GEMMA4, {"num_hidden_layers": 1, "standardize": True}, audio_config=None),
    "Gemma 4, text": GEMMA4,
    "LLaVA 1.5": nested("llava", VICUNA, CLIP, tie_word_embeddings=False),
    "LLaVA on Qwen2": nested(
        "llava", {"model_type": "qwen2", "num_hidden_layers": 2, "tie_word_embeddings": True}, SIGLIP
    ),
    "LLaVA-NeXT": nested("llava_next", MISTRAL, CLIP, use_image_newline_parameter=True),
    "Pixtral": nested("llava", NEMO, {"model_type": "pixtral", "num_hidden_layers": 1}),
    "PaliGemma": nested("paligemma", GEMMA, SIGLIP, vocab_size=257216, hidden_size=2048),
    "PaliGemma 2": nested("paligemma", GEMMA2, SIGLIP, _vocab_size=257152, hidden_size=2048, projection_dim=2304),
    "SmolVLM": nested("idefics3", SMOL, {"num_hidden_layers": 1}, vocab_size=49280, tie_word_embeddings=False),
    "Phi-2": PHI | {"model_type": "phi"},
    "OPT 2.7B": {"model_type": "opt", "hidden_size": 2560, "ffn_dim": 10240, "word_embed_proj_dim": 2560}
    | {"num_attention_heads": 32, "num_hidden_layers": 2, "_remove_final_layer_norm": False},
}


def read(settings):
    return transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(copy.deepcopy(settings))


def built(settings):
    """Its parameters are on the meta device. Its buffers, which hold RoPE's frequencies, are real."""
    auto = (
        transformers.AutoModelForImageTextToText if "vision_config" in settings else transformers.AutoModelForCausalLM
    )
    with torch.device("meta"):
        model = auto.from_config(read(settings), dtype=torch.float32)
    for name, module in list(model.get_decoder().named_children()):
        if name == "rotary_emb":
            model.get_decoder().rotary_emb = type(module)(module.config)
    return model


def behaviour(model):
    decoder, config = model.get_decoder(), model.config.get_text_config()
    rope = getattr(decoder, "rotary_emb", torch.nn.Identity())
    sections = (getattr(config, "rope_parameters", None) or {}).get("mrope_section")
    scalars = {
        name: {key: value for key, value in vars(module).items() if isinstance(value, int | float | tuple | None)}
        for name, module in decoder.named_modules()
    }
    return {
        "frequencies": {name: values.tolist() for name, values in rope.named_buffers()},
        "sections": sections,
        "scalars": scalars,
        "windows": (getattr(config, "sliding_window", None), getattr(config, "layer_types", None)),
        "shapes": {name: tuple(values.shape) for name, values in model.state_dict().items()},
    }


def is_tied(model):
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


def spec_shapes(architecture):
    names, table = architecture.names, (architecture.vocabulary, architecture.hidden)
    shapes = {f"{names.embedding}.weight": table, f"{names.head}.weight": table}
    shapes[f"{names.final_norm}.weight"] = (architecture.hidden,)
    for index, block in enumerate(architecture.blocks):
        own = {f"{name}.weight": linear.shape for name, linear in block.linears.items()} | block.vectors
        shapes |= {names.in_block(index, name): shape for name, shape in own.items()}
    return shapes


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("name", PUBLISHED)
def test_the_spec_and_the_written_config_are_transformers_model(name, saved_again):
    settings = json.loads(read(PUBLISHED[name]).to_json_string()) if saved_again else PUBLISHED[name]
    architecture, model = Architecture(copy.deepcopy(settings)), built(settings)
    expected = behaviour(model)
    shapes = {key: shape for key, shape in expected["shapes"].items() if not architecture.passes_through(key)}
    assert spec_shapes(architecture) == shapes
    if name != "Gemma 3, untied" or not saved_again:  # there the two levels disagree, and the tensors decide
        assert architecture.tied == is_tied(model)
    window, kinds = expected["windows"]
    kinds = kinds or [SLIDING] * len(architecture.blocks)
    assert architecture.windows == [window if kind == SLIDING else None for kind in kinds if kind != LINEAR]

    written = built(json.loads(json.dumps(architecture.float_config(), sort_keys=True)))
    assert behaviour(written) == expected
    assert not is_tied(written)


def test_exaones_draft_layer_is_cut_from_layer_types():
    first_release = nested("exaone4_5", EXAONE | {"layer_types": [*EXAONE["layer_types"], SLIDING]}, {"depth": 1})
    architecture = Architecture(first_release)
    assert "layer_types" in architecture.corrections
    assert behaviour(built(architecture.float_config())) == behaviour(built(PUBLISHED["EXAONE 4.5"]))


@pytest.mark.parametrize("name", ["Gemma 4 31B", "Pixtral"])
def test_a_towers_axial_rope_is_written_as_every_release_reads_it(name):
    def with_rope(kind):
        rope = {"rope_parameters": {"rope_type": kind, "rope_theta": 250.0}}
        return PUBLISHED[name] | {"vision_config": PUBLISHED[name]["vision_config"] | rope}

    written = Architecture(with_rope("axial")).float_config()
    assert written["vision_config"]["rope_parameters"] == {"rope_type": "default", "rope_theta": 250.0}
    expected = read(with_rope("default")).vision_config.rope_parameters
    assert built(written).config.vision_config.rope_parameters == expected


def test_nested_configs_lose_what_describes_the_saving_process():
    text = VICUNA | {"_attn_implementation": "flash_attention_2", "auto_map": {"AutoConfig": "their.Code"}}
    written = Architecture(nested("llava", text, CLIP)).float_config()
    assert not written["text_config"].keys() & {"_attn_implementation", "auto_map"}
