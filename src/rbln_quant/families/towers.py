"""A vision tower's settings and rough size, from config.json alone."""

from typing import Any

from .architecture import Architecture
from .config import bad_setting

_PIXTRAL = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24}  # a tower that LLaVA may have
_OUTER_KEYS = ("mm_tokens_per_image", "scale_factor")


class TowerConfig:
    def __init__(self, architecture: Architecture) -> None:
        outer, spec = architecture.outer, architecture.spec.tower
        assert spec
        given = outer.get("vision_config") or {}
        if not isinstance(given, dict):
            raise bad_setting("vision_config", "a JSON object", given)
        given = given or dict(spec.absent)
        is_pixtral = given.get("model_type") == "pixtral"
        self._defaults = _PIXTRAL if is_pixtral else spec.defaults
        self._given: dict[str, Any] = given | {key: outer[key] for key in _OUTER_KEYS if key in outer}
        self._gated = is_pixtral or spec.gated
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
