"""What a producer's module provides."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ...errors import RblnQuantError
from ..checkpoint import Checkpoint
from ..stored import Inputs, Module, Storage


@dataclass(frozen=True)
class Producer:
    settings: dict[str, Any]  # its quantization config; empty if it was recognised by its tensors

    format: ClassVar[str] = "default"  # what `inspect` reports
    name: ClassVar[str]
    methods: ClassVar[tuple[str, ...]] = ()  # values of quant_method
    settings_files: ClassVar[tuple[str, ...]] = ()  # where its settings are when config.json lacks them
    # Names of KV scales below self_attn, beyond those that the vendor's loader knows: "k", "v" or "kv" for each.
    kv_spellings: ClassVar[dict[str, str]] = {}
    unused: ClassVar[tuple[str, ...]] = ()  # endings of tensors that only its own runtime needs

    @classmethod
    def from_config(cls, settings: dict[str, Any], checkpoint: Checkpoint) -> "Producer | None":
        return cls(settings) if settings.get("quant_method") in cls.methods else None

    @classmethod
    def claims(cls, tensor: str) -> bool:
        """Whether this name gives the producer away in a checkpoint without a quantization config."""
        return False

    def storage(self, module: Module) -> Storage:
        """Describe a quantized weight, taking its tensors from `module`."""
        raise NotImplementedError

    def inputs(self, module: Module) -> Inputs | None:
        """The declared quantization of a module's input."""
        return None

    def kv_dtype(self) -> str | None:
        """The declared number format of the KV cache."""
        return None

    def kv_before_rope(self) -> bool:
        return False

    def unsupported(self, what: str) -> RblnQuantError:
        return RblnQuantError(
            f"This {self.name} checkpoint uses {what}, which cannot be read. "
            "Export it in a format from docs/formats.md, or run `rbln-quant quantize` on the float model."
        )
