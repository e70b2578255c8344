"""Each tiny vision model with a real, tiny processor and chat template, in the files that the Hub's models have."""

import json
import shutil
from functools import cache

from support import CORPUS, read_json
from tiny_vision import tiny_vision


def _template(image, *, opening="", takes_strings=True):
    """Like LLaVA's, one that takes no strings leaves their text out in silence."""
    string = "{{ m.content }}" if takes_strings else ""
    return (
        opening + "{% for m in messages %}{{ m.role }}: {% if m.content is string %}" + string + "{% else %}"
        "{% for part in m.content %}{% if part.type == 'image' %}" + image + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}{{ eos_token + '\n' }}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )


def _patches(processor, tokens=("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")):
    image = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "min_pixels": 64, "max_pixels": 1024}
    template = _template(tokens[2] + tokens[0] + tokens[3])
    return {"class": processor, "tokens": tokens, "image": image, "template": template, "video": True}


_NAMED = ("image_token", "video_token", "boi_token", "eoi_token")
_CLIP = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
_LLAVA = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}

# `tokens` take the ids from 260 on; `named` are the tokenizer's attributes for them, and `unknown` those for <unk>.
PROCESSORS = {
    "qwen2_vl": _patches("Qwen2VLProcessor"),
    "qwen2_5_vl": _patches("Qwen2_5_VLProcessor"),
    "qwen3_vl": _patches("Qwen3VLProcessor"),
    "exaone4_5": _patches("Exaone4_5_Processor", ("<|image_pad|>", "<|video_pad|>", "<vision>", "</vision>")),
    "qwen3_5": _patches("Qwen3VLProcessor"),
    "gemma3": {
        "class": "Gemma3Processor",
        "tokens": ("<image_soft_token>", "<unused>", "<start_of_image>", "<end_of_image>"),
        "named": _NAMED,
        "image": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 64, "width": 64}},
        "settings": {"image_seq_length": 64},
        "template": _template("<start_of_image>", opening="{{ bos_token }}"),
    },
    "gemma4": {
        "class": "Gemma4Processor",
        "tokens": ("<|image|>", "<|video|>", "<|image>", "<image|>"),
        "named": _NAMED,
        "unknown": ("audio_token", "boa_token", "eoa_token"),
        "image": {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "max_soft_tokens": 70},
        "template": _template("<|image|>", opening="{{ bos_token }}"),
    },
    "idefics3": {
        "class": "Idefics3Processor",
        "tokens": ("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
        "image": {"image_processor_type": "Idefics3ImageProcessor"}
        | {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
        "settings": {"image_seq_len": 4},
        "template": _template("<image>", takes_strings=False),
    },
    "llava": {
        "class": "LlavaProcessor",
        "tokens": ("<image>",),
        "image": {"image_processor_type": "CLIPImageProcessor"} | _CLIP,
        "settings": _LLAVA,
        "template": _template("{{ '<image>\n' }}", takes_strings=False),
    },
    "llava_next": {
        "class": "LlavaNextProcessor",
        "tokens": ("<image>",),
        "image": {"image_processor_type": "LlavaNextImageProcessor", "image_grid_pinpoints": [[32, 32]]} | _CLIP,
        "settings": _LLAVA,
        "template": _template("{{ '<image>\n' }}", takes_strings=False),
    },
    "pixtral": {
        "class": "PixtralProcessor",
        "tokens": ("[IMG]", "[IMG_BREAK]", "[IMG_END]"),
        "image": {"image_processor_type": "PixtralImageProcessor"}
        | {"size": {"longest_edge": 32}, "patch_size": {"height": 8, "width": 8}},
        "settings": {"patch_size": 8},
        "template": _template("[IMG]", opening="{{ bos_token }}"),
    },
    "paligemma": {
        "class": "PaliGemmaProcessor",
        "tokens": ("<image>",),
        "image": {"image_processor_type": "SiglipImageProcessor"}
        | {"size": {"height": 32, "width": 32}, "image_seq_length": 16},
    },
}


def add_processor(folder, name):
    """Write this family's processor beside a model that has the tests' tokenizer."""
    spec = PROCESSORS[name]
    tokenizer = (folder / "tokenizer.json").read_text("utf-8")
    for index, token in enumerate(spec["tokens"]):
        tokenizer = tokenizer.replace(f"<extra_{index}>", token)
    (folder / "tokenizer.json").write_text(tokenizer, "utf-8")
    named = dict(zip(spec.get("named", ()), spec["tokens"], strict=False))
    named |= dict.fromkeys(spec.get("unknown", ()), "<unk>")
    label = {"processor_class": spec["class"]}
    files = {
        "tokenizer_config": read_json(folder / "tokenizer_config.json") | {"extra_special_tokens": named},
        "preprocessor_config": spec["image"] | label,
        "processor_config": spec.get("settings", {}) | label,
    }
    if "template" in spec:
        files["chat_template"] = {"chat_template": spec["template"]}
    if "video" in spec:
        files["video_preprocessor_config"] = {"video_processor_type": "Qwen2VLVideoProcessor"} | label
    for file, settings in files.items():
        (folder / f"{file}.json").write_text(json.dumps(settings))
    return folder


@cache
def with_processor(name):
    return add_processor(shutil.copytree(tiny_vision(name), CORPUS / f"tiny vision {name} with processor"), name)
