"""A tiny random model of every vision-language family, and a prompt with an image for it."""

from functools import cache

import torch
import transformers
from support import CORPUS, saved

IMAGE, VIDEO, START, END = 260, 261, 262, 263
TEXT = {"vocab_size": 264, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024}
TEXT |= {"bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 258}
HEADS = TEXT | {"head_dim": 16}
SLIDING = {"sliding_window": 256, "layer_types": ["sliding_attention", "full_attention"]}
# What the last layer makes of an image never reaches the text after it, so one of each kind comes before.
FULL_INSIDE = {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "full_attention"]}
GEMMA4 = HEADS | SLIDING | {"global_head_dim": 32, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 264}
DELTA = TEXT | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
DELTA |= {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT = TOWER | {"image_size": 32, "patch_size": 8}
PATCH_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
PATCH_TOWER |= {"patch_size": 4, "spatial_patch_size": 4}
WINDOWED = PATCH_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}
DEEP_STACK = PATCH_TOWER | {"num_position_embeddings": 64, "deepstack_visual_indexes": [0]}
QWEN_TOKENS = {"image_token_id": IMAGE, "video_token_id": VIDEO}
QWEN_TOKENS |= {"vision_start_token_id": START, "vision_end_token_id": END}


def mrope(*section, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(section), **more}}


QWEN3_VL_TEXT = HEADS | mrope(4, 2, 2, mrope_interleaved=True)
QWEN3_5_TEXT = DELTA | mrope(2, 1, 1, mrope_interleaved=True, partial_rotary_factor=0.25)


def _random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1))


def prompt(*middle, types=None, **image):
    """Some text around an image's tokens. `types` names the input that marks those tokens."""
    ids = torch.tensor([[5, 6, 7, *middle, *range(11, 31)]])
    return {"input_ids": ids, **image, **({types: (ids == IMAGE).long()} if types else {})}


def patches(types="mm_token_type_ids"):
    grid = torch.tensor([[1, 8, 8]])
    return prompt(START, *[IMAGE] * 16, END, types=types, pixel_values=_random(64, 96), image_grid_thw=grid)


_SIZES = torch.tensor([[32, 32]])
_GRID = torch.cartesian_prod(torch.arange(12), torch.arange(12)).flip(1)[None]
_PALIGEMMA = prompt(*[IMAGE] * 16, pixel_values=_random(1, 3, 32, 32))

# Each model's type, its settings, and its inputs.
VISION_MODELS = {
    "qwen2_vl": (
        "qwen2_vl",
        QWEN_TOKENS
        | {"text_config": TEXT | mrope(2, 3, 3)}
        | {"vision_config": {"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 4}},
        patches(),
    ),
    "qwen2_5_vl": (
        "qwen2_5_vl",
        QWEN_TOKENS | {"text_config": TEXT | mrope(2, 3, 3), "vision_config": WINDOWED},
        patches(),
    ),
    "qwen3_vl": ("qwen3_vl", QWEN_TOKENS | {"text_config": QWEN3_VL_TEXT, "vision_config": DEEP_STACK}, patches()),
    "exaone4_5": (
        "exaone4_5",
        {"text_config": TEXT | SLIDING | {"model_type": "exaone4"}}
        | {"vision_config": WINDOWED | {"num_key_value_heads": 1}}
        | {"image_token_id": IMAGE, "video_token_id": VIDEO},
        patches(types=None),
    ),
    "qwen3_5": (
        "qwen3_5",
        QWEN_TOKENS | {"text_config": QWEN3_5_TEXT, "vision_config": PATCH_TOWER | {"num_position_embeddings": 64}},
        patches(),
    ),
    "gemma3": (
        "gemma3",
        {"text_config": HEADS | SLIDING | {"query_pre_attn_scalar": 20}, "mm_tokens_per_image": 64}
        | {"vision_config": VIT | {"image_size": 64, "vision_use_head": False}}
        | {"image_token_index": IMAGE, "boi_token_index": START, "eoi_token_index": END},
        prompt(START, *[IMAGE] * 64, END, types="token_type_ids", pixel_values=_random(1, 3, 64, 64)),
    ),
    "gemma4": (
        "gemma4",
        {"text_config": GEMMA4 | FULL_INSIDE | {"use_bidirectional_attention": "vision"}}
        | {"vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4}}
        | {"image_token_id": IMAGE, "video_token_id": VIDEO, "audio_token_id": 259}
        | {"boi_token_id": START, "eoi_token_id": END},
        prompt(
            START,
            *[IMAGE] * 16,
            END,
            types="mm_token_type_ids",
            pixel_values=_random(1, 144, 48).sigmoid(),
            image_position_ids=_GRID,
        ),
    ),
    "idefics3": (
        "idefics3",
        {"text_config": TEXT, "vision_config": VIT, "image_token_id": IMAGE, "pad_token_id": 258},
        prompt(*[IMAGE] * 4, pixel_values=_random(1, 1, 3, 32, 32)),
    ),
    "llava": (
        "llava",
        {"text_config": TEXT, "vision_config": VIT, "image_token_index": IMAGE, "image_seq_length": 16},
        prompt(*[IMAGE] * 16, pixel_values=_random(1, 3, 32, 32)),
    ),
    "llava_next": (
        "llava_next",
        {"text_config": TEXT, "vision_config": VIT, "image_token_index": IMAGE, "image_grid_pinpoints": [[32, 32]]},
        prompt(*[IMAGE] * 36, pixel_values=_random(1, 2, 3, 32, 32), image_sizes=_SIZES),
    ),
    "pixtral": (
        "llava",
        {"text_config": HEADS | {"model_type": "mistral", "sliding_window": None}, "image_token_index": IMAGE}
        | {"vision_config": VIT | {"model_type": "pixtral"}}
        | {"vision_feature_layer": -1, "vision_feature_select_strategy": "full"},
        prompt(*[IMAGE] * 16, pixel_values=_random(1, 3, 32, 32), image_sizes=_SIZES),
    ),
    "paligemma": (
        "paligemma",
        {"text_config": HEADS, "vision_config": VIT | {"vision_use_head": False}, "image_token_index": IMAGE}
        | {"projection_dim": 64, "hidden_size": 64, "vocab_size": 264},
        _PALIGEMMA | {"token_type_ids": (torch.arange(39) >= 24).long()[None]},  # the prefix, then the answer
    ),
}


def random_vision_model(folder, model_type, settings, dtype=torch.float32):
    """Weights that keep their inputs' size, so that the image and every layer show in the logits."""
    copied = {key: dict(value) if isinstance(value, dict) else value for key, value in settings.items()}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **copied)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and "embed_tokens" in name:
            parameter.data.normal_(std=0.1)
        elif parameter.ndim > 1:
            parameter.data.normal_(std=0.8 * parameter[0].numel() ** -0.5)
    return saved(model, folder, dtype)


@cache
def tiny_vision(name):
    """The model's folder, as `save_pretrained` writes it, with a tokenizer but no image processor."""
    model_type, settings, _ = VISION_MODELS[name]
    return random_vision_model(CORPUS / f"tiny vision {name}", model_type, settings)


def image_inputs(name):
    return {key: values.clone() for key, values in VISION_MODELS[name][2].items()}


@torch.no_grad()
def vision_logits(folder, inputs):
    """From transformers, which must take every tensor."""
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model(**inputs).logits
