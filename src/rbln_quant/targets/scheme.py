"""A scheme: the quantization settings that optimum-rbln takes."""

from collections.abc import Mapping
from dataclasses import InitVar, dataclass
from typing import Any

from ..errors import UsageError, check_choice
from ..quant.formats import FORMATS, NumberFormat
from ..results import Quantization

WEIGHTS = ("int4", "int8", "fp8", "nvfp4", "mxfp4")
ACTIVATIONS = ("fp16", "int8", "fp8")
KV_CACHES = ("fp16", "fp8")


def eight_bit_activations(weights: str) -> str:
    """The activation format that the SDK pairs with these weights; it ignores the other one without a word."""
    return "fp8" if weights == "fp8" else "int8"


@dataclass(frozen=True, kw_only=True)
class QuantizationConfig:
    """The vendor's `quantization` dict, limited to what the SDK runs correctly, and the formats for experts.

    >>> QuantizationConfig.from_dict({"precision": "w4a16"}).to_dict()
    {'format': 'rbln', 'weights': 'int4', 'activations': 'fp16', 'kv_caches': 'fp16'}
    """

    format: str = "rbln"
    weights: str = ""
    activations: str = ""
    kv_caches: str = "fp16"
    dynamic: bool = False
    precision: InitVar[str | None] = None

    def __post_init__(self, precision: str | None) -> None:
        check_choice("precision", precision, ["w4a16"])
        if precision and (self.weights or self.activations):
            raise UsageError("precision stands for weights and activations: give one or the other.")
        defaults = {"format": "rbln", "weights": "int4" if precision else "fp16", "dynamic": False}
        for name, default in (defaults | {"activations": "fp16", "kv_caches": "fp16"}).items():
            object.__setattr__(self, name, getattr(self, name) or default)

        if self.weights == "fp16":
            raise UsageError(
                "The SDK cannot quantize activations or the KV cache alone: set weights to int4, int8 or fp8."
            )
        check_choice("format", self.format, ["rbln"])
        check_choice("weights", self.weights, WEIGHTS)
        check_choice("activations", self.activations, ACTIVATIONS)
        check_choice("kv_caches", self.kv_caches, KV_CACHES)
        if self.weight_format.for_experts and self.input_format:
            raise UsageError(f"No runtime quantizes activations beside {self.weights} weights: use fp16 activations.")
        if self.activations not in ("fp16", paired := eight_bit_activations(self.weights)):
            raise UsageError(
                f"The SDK silently ignores {self.activations} activations with {self.weights} weights: "
                f"use {paired} or fp16 activations."
            )
        if not isinstance(self.dynamic, bool):
            raise UsageError(f"dynamic must be true or false, not {self.dynamic!r}.")
        if self.dynamic and self.activations != "int8":
            raise UsageError("The SDK has dynamic scales for int8 activations only: drop dynamic or choose int8.")

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> "QuantizationConfig":
        for key in settings:
            check_choice("A quantization key", key, cls.__dataclass_fields__)
        return cls(**settings)

    def to_dict(self) -> Quantization:
        """Exactly what optimum-rbln takes. `dynamic` is left out when false: releases before 0.12 reject the key."""
        settings = Quantization(
            format=self.format, weights=self.weights, activations=self.activations, kv_caches=self.kv_caches
        )
        if self.dynamic:
            settings["dynamic"] = True
        return settings

    @property
    def weight_format(self) -> NumberFormat:
        return FORMATS[self.weights]

    @property
    def input_format(self) -> NumberFormat | None:
        return FORMATS.get(self.activations)

    @property
    def cache_format(self) -> NumberFormat | None:
        return FORMATS.get(self.kv_caches)

    @property
    def float_inputs(self) -> bool:
        return self.input_format is not None and self.input_format.is_float

    @property
    def integer_inputs(self) -> bool:
        return self.input_format is not None and not self.input_format.is_float

    @property
    def quantizes_cache(self) -> bool:
        return self.cache_format is not None

    @property
    def static_activations(self) -> bool:
        return self.input_format is not None and not self.dynamic

    @property
    def activation_words(self) -> str:
        if not self.input_format:
            return self.activations
        return f"{'dynamic' if self.dynamic else 'static'} {self.activations}"

    def __str__(self) -> str:
        return f"{self.weights} weights, {self.activation_words} activations, {self.kv_caches} KV cache"
