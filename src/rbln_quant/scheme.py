"""Number formats, and the quantization settings that optimum-rbln takes."""

from collections.abc import Mapping
from dataclasses import InitVar, dataclass
from typing import Any, Final, Literal, NotRequired, TypedDict

from .errors import UsageError, check_choice

WEIGHTS = ("int4", "int8", "fp8")
ACTIVATIONS = ("fp16", "int8", "fp8")
KV_CACHES = ("fp16", "fp8")

# The smallest and largest code of each dtype. "fp8" always means float8_e4m3fn.
CODE_RANGE = {"int4": (-8, 7), "int8": (-128, 127), "fp8": (-448, 448)}
BITS = {"int4": 4, "int8": 8, "fp8": 8, "fp16": 16}


# How a projection gets from the source to the output, as the manifest names it.
Treatment = Literal["carried", "rescaled", "rounded", "fitted", "float"]
CARRIED: Final = "carried"  # the same codes
RESCALED: Final = "rescaled"  # another fp8 format, moved by value
ROUNDED: Final = "rounded"  # to the nearest level
FITTED: Final = "fitted"  # by the error-compensating solver
FLOAT: Final = "float"  # left in float


@dataclass(frozen=True)
class Grid:
    """The output's weight format. Without a block size or `per_tensor`, each row has one scale."""

    dtype: str
    per_tensor: bool = False
    block_size: tuple[int, int] | None = None  # (1, group size), or an fp8 block

    @property
    def group_size(self) -> int | None:
        """If each row has a scale of its own for every so many columns."""
        return self.block_size[1] if self.block_size and self.block_size[0] == 1 else None

    def __str__(self) -> str:
        if self.block_size is None:
            return f"{self.dtype} per {'tensor' if self.per_tensor else 'channel'}"
        rows, columns = self.block_size
        if rows == 1:
            return f"{self.dtype} per group of {columns}"
        return f"{self.dtype} per block of {rows}x{columns}"


class Quantization(TypedDict):
    """The dict that optimum-rbln takes."""

    format: str
    weights: str
    activations: str
    kv_caches: str
    dynamic: NotRequired[bool]


def eight_bit_activations(weights: str) -> str:
    """The activation format that the SDK pairs with these weights; it ignores the other one without a word."""
    return "fp8" if weights == "fp8" else "int8"


@dataclass(frozen=True, kw_only=True)
class QuantizationConfig:
    """The vendor's `quantization` dict, limited to what the SDK runs correctly.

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
    def static_activations(self) -> bool:
        return self.activations != "fp16" and not self.dynamic

    def __str__(self) -> str:
        kind = ""
        if self.activations != "fp16":
            kind = "dynamic " if self.dynamic else "static "
        return f"{self.weights} weights, {kind}{self.activations} activations, {self.kv_caches} KV cache"
