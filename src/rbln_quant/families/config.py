"""A decoder's settings from config.json, with its class's defaults, and checked as they are read."""

import math
from collections.abc import Mapping
from typing import Any

from ..errors import RblnQuantError

MOST_REPEATS = 10_000  # of layers, or of experts in a layer


def bad_setting(key: str, expected: str, found: object) -> RblnQuantError:
    return RblnQuantError(f"config.json: {key} must be {expected}, not {found!r}. Restore the model's own config.")


def positive_number(key: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise bad_setting(key, "a number above zero", value)
    return value


class DecoderConfig:
    def __init__(self, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self.given = given
        self.defaults = defaults
        self.layers = self.count("num_hidden_layers", most=MOST_REPEATS)
        self.hidden = self.count("hidden_size")
        self.vocabulary = self.count("vocab_size")
        self.context = self.count("max_position_embeddings")
        self.heads = self.count("num_attention_heads")
        self.kv_heads = self.count("num_key_value_heads", if_null=self.heads)
        self.head_dim = self.count("head_dim", if_null=self.hidden // self.heads)
        for key in ("rms_norm_eps", "layer_norm_eps"):
            if key in defaults:
                self.positive(key)
        for key in ("hidden_act", "hidden_activation"):
            if not isinstance(self.get(key) or "", str):
                raise bad_setting(key, "the name of an activation function", self.get(key))
        if self.heads % self.kv_heads:
            raise RblnQuantError(
                f"config.json: num_attention_heads ({self.heads}) is not a multiple of "
                f"num_key_value_heads ({self.kv_heads}). Restore the model's own config."
            )

    def get(self, key: str) -> Any:
        return self.given.get(key, self.defaults.get(key))

    def changed(self, settings: Mapping[str, Any]) -> "DecoderConfig":
        return DecoderConfig({**self.given, **settings}, self.defaults)

    def count(self, key: str, *, if_null: int | None = None, most: int = 2**31) -> int:
        value = self.get(key)
        if value is None:
            value = if_null
        if type(value) is not int or not 1 <= value <= most:
            raise bad_setting(key, f"a positive whole number, at most {most}", value)
        return value

    def whole_number(self, key: str) -> int:
        value = self.get(key)
        if type(value) is not int:
            raise bad_setting(key, "a whole number", value)
        return value

    def positive(self, key: str) -> float:
        return positive_number(key, self.get(key))
