"""What a vision family's processor has to be told, and its own files do not say."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ProcessorSpec:
    placeholder: str = "{}"  # an image in text that has no chat template, around the processor's image token
    takes_suffix: bool = False  # with no template, the answer is an argument apart from the question
    cheap: Mapping[str, Any] = field(default_factory=dict)  # image settings that spare the tower most of its work


_QWEN = ProcessorSpec(placeholder="<|vision_start|>{}<|vision_end|>")
_SPECS = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5"), _QWEN),
    "exaone4_5": ProcessorSpec(placeholder="<vision>{}</vision>"),
    "gemma3": ProcessorSpec(cheap={"do_pan_and_scan": False}),
    "gemma4": ProcessorSpec(cheap={"max_soft_tokens": 70}),
    "idefics3": ProcessorSpec(cheap={"do_image_splitting": False}),
    "paligemma": ProcessorSpec(takes_suffix=True),
}


def processor_spec(model_type: str) -> ProcessorSpec:
    return _SPECS.get(model_type, ProcessorSpec())
