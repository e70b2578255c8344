"""A vision tower's settings and rough size, from config.json alone."""

from typing import Any

from .architecture import Architecture
from .config import bad_setting

_SIGLIP = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224, "patch_size": 16}
_WINDOWED = {"hidden_size": 3584, "intermediate_size": 3420, "depth": 32, "patch_size": 14, "window_size": 112}
_PATCHES = {"hidden_size": 1152, "intermediate_size": 4304, "depth": 27, "patch_size": 16}
_MERGED = {"spatial_merge_size": 2}
# What transformers assumes for an absent key, by the outer model_type.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "qwen2_vl": _MERGED | {"embed_dim": 1280, "mlp_ratio": 4, "depth": 32, "patch_size": 14},
    "qwen2_5_vl": _MERGED | _WINDOWED,
    "exaone4_5": _MERGED | _WINDOWED,
    "qwen3_vl": _MERGED | _PATCHES,
    "qwen3_vl_moe": _MERGED | _PATCHES,
    "qwen3_5": _MERGED | _PATCHES,
    "gemma3": _SIGLIP | {"mm_tokens_per_image": 256},
    "gemma4": _SIGLIP | {"num_hidden_layers": 16, "default_output_length": 280},
    "idefics3": _SIGLIP | {"hidden_size": 1152, "scale_factor": 2},
}
_PIXTRAL = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24}
_CLIP_LARGE = _PIXTRAL | {"image_size": 336, "patch_size": 14}
# The tower of a config that has no vision_config at all.
_ABSENT = {
    "llava": _CLIP_LARGE,
    "llava_next": _CLIP_LARGE,
    "paligemma": {"hidden_size": 1152, "intermediate_size": 4096, "num_hidden_layers": 27, "patch_size": 14},
}
_OUTER_KEYS = ("mm_tokens_per_image", "scale_factor")
_GATED = ("qwen2_5_vl", "exaone4_5", "gemma4")


class TowerConfig:
    def __init__(self, architecture: Architecture) -> None:
        outer = architecture.outer
        given = outer.get("vision_config") or {}
        if not isinstance(given, dict):
            raise bad_setting("vision_config", "a JSON object", given)
        if not given and architecture.model_type in _ABSENT:
            given = _ABSENT[architecture.model_type]
        is_pixtral = given.get("model_type") == "pixtral"
        self._defaults = _PIXTRAL if is_pixtral else _DEFAULTS.get(architecture.model_type, _SIGLIP)
        self._given: dict[str, Any] = given | {key: outer[key] for key in _OUTER_KEYS if key in outer}
        self._gated = is_pixtral or architecture.model_type in _GATED
        self._decoder_width = architecture.hidden

    def has(self, key: str) -> bool:
        """Whether this kind of tower has the setting."""
        return key in self._defaults

    def count(self, key: str) -> int:
        value = self._given.get(key, self._defaults.get(key))
        if isinstance(value, bool) or not isinstance(value, int | float) or not 1 <= value < 2**31:
            raise bad_setting(f"the tower's {key}", "a positive number", value)
        return int(value)

    @property
    def weights(self) -> int:
        """About how many values the tower's blocks and the projector hold."""
        if self.has("embed_dim"):
            width = self.count("embed_dim")
            inner = width * self.count("mlp_ratio")
        else:
            width, inner = self.count("hidden_size"), self.count("intermediate_size")
        layers = self.count("depth" if self.has("depth") else "num_hidden_layers")
        blocks = layers * (4 * width * width + (3 if self._gated else 2) * width * inner)
        if self.has("spatial_merge_size"):
            merged = width * self.count("spatial_merge_size") ** 2
            mergers = 1 + len(self._given.get("deepstack_visual_indexes") or ())
            return blocks + mergers * merged * (merged + self._decoder_width)
        if self.has("scale_factor"):
            return blocks + width * self.count("scale_factor") ** 2 * self._decoder_width
        return blocks + width * self._decoder_width
