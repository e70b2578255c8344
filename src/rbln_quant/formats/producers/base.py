"""What a producer's module provides."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ...errors import RblnQuantError
from ..checkpoint import CONFIG, Checkpoint
from ..stored import Inputs, Module, Storage
from .settings import WAY_OUT, Keys, lower, refusal, review, stated

Settings = dict[str, Any]

GPTQMODEL_FILE, AUTOAWQ_FILE, AUTOROUND_FILE = "quantize_config.json", "quant_config.json", "quantization_config.json"
_FLOAT_WORDS, _FOUR_BIT_WORDS = ("fp8", "float8", "e4m3", "e5m2"), ("fp4", "int4", "w4")
_OLD_NAMES = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size"}


def _leaves(settings: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Every value but the cache's, with the key that it stands under."""
    if not isinstance(settings, dict):
        yield key, settings
        return
    for name, value in settings.items():
        if "kv" not in name:
            yield from _leaves(value, name)


def _method(settings: Settings) -> Any:
    return lower(settings.get("quant_method") or settings.get("method"))


@dataclass(frozen=True)
class Producer:
    settings: Settings  # its quantization config, side files merged in; empty if it was recognised by its tensors
    files: dict[str, Settings] = field(default_factory=dict)  # the same, as each file has it
    remarks: tuple[str, ...] = ()  # notes that do not follow from `keys`

    format: ClassVar[str] = "default"  # what `inspect` reports
    name: ClassVar[str]
    methods: ClassVar[tuple[str, ...]] = ()  # values of quant_method
    keys: ClassVar[Keys] = Keys()  # every setting that it is known to write
    settings_files: ClassVar[tuple[str, ...]] = ()  # where it keeps settings besides config.json
    # Names of KV scales below self_attn, beyond those that the vendor's loader knows: "k", "v" or "kv" for each.
    kv_spellings: ClassVar[dict[str, str]] = {}
    unused: ClassVar[tuple[str, ...]] = ()  # endings of tensors that only its own runtime needs

    @classmethod
    def from_config(cls, settings: Settings, checkpoint: Checkpoint) -> "Producer | None":
        method = _method(settings)
        if method is not None and method not in cls.methods:
            return None
        files = {CONFIG: settings}
        for file in filter(checkpoint.folder.exists, cls.settings_files):
            side = checkpoint.folder.json(file)
            if file == AUTOROUND_FILE:  # a copy that no loader reads, so it cannot stand in for config.json
                if method and _method(side) == method:
                    files[file] = side
                continue
            claimed = _method(side) or method
            if claimed is None and file == GPTQMODEL_FILE:
                claimed = "gptq"
            if claimed is None and "w_bit" in side:
                claimed = "awq"
            if method and claimed != method:
                raise RblnQuantError(
                    f"{stated(file, 'quant_method', claimed)}, but the checkpoint's other settings are for {method}. "
                    "Remove the stale ones."
                )
            method, files[file] = claimed, side
        if method not in cls.methods:
            return None
        merged: Settings = {}
        for source in reversed(files.values()):
            merged |= {_OLD_NAMES.get(key, key): value for key, value in source.items()}
        producer = cls(merged | {"quant_method": method}, files)
        if "method" in cls.keys.read:
            producer.agreed("quant_method", "method")
        return producer

    @classmethod
    def claims(cls, tensor: str) -> bool:
        """Whether this name gives the producer away in a checkpoint without a quantization config."""
        return False

    def notes(self) -> list[str]:
        """The settings that are left out, as sentences. Raises for one that could change what the tensors mean."""
        return [*review(self.files, self.keys), *self.remarks]

    def storage(self, module: Module) -> Storage:
        """Describe a quantized weight, taking its tensors from `module`."""
        raise NotImplementedError

    def inputs(self, module: Module) -> Inputs | None:
        """The declared quantization of a module's input."""
        return None

    def kv_dtype(self) -> str | None:
        """The declared number format of the KV cache."""
        return None

    def seems_fp8(self) -> bool:
        """From the settings alone, which is enough to rank schemes by. Only the tensors' headers say for certain."""
        found = {(key, str(value).lower()) for key, value in _leaves(self.settings)}
        has_four_bits = any(key.endswith("bits") and value == "4" for key, value in found)
        names = [value for _, value in found]
        has_floats = ("type", "float") in found or any(word in name for name in names for word in _FLOAT_WORDS)
        return has_floats and not has_four_bits and not any(word in name for name in names for word in _FOUR_BIT_WORDS)

    def kv_before_rope(self) -> bool:
        return False

    def agreed(self, *synonyms: str) -> Any:
        """The one value that every file gives a setting under any of its names, in lower case; None if none does."""
        found = [
            (stated(file, key, settings[key]), lower(settings[key]))
            for file, settings in self.files.items()
            for key in synonyms
            if settings.get(key) is not None
        ]
        for setting, value in found[1:]:
            if value != found[0][1]:
                raise RblnQuantError(f"{found[0][0]}, but {setting}. They must agree: remove the stale one.")
        return found[0][1] if found else None

    def rules(self, key: str) -> Settings:
        """Rules by module name or pattern, in a side file's order where there is one: config.json may be sorted."""
        self.agreed(key)
        return next((settings[key] for settings in reversed(self.files.values()) if settings.get(key)), {})

    def first_match(self, key: str, module: Module, outcomes: Settings) -> str | None:
        """The first of the rules under `key` that match a module. `outcomes` has what each of them would mean."""
        first = next(iter(outcomes), None)
        patterns = list(self.rules(key))
        in_side_file = any(settings.get(key) for file, settings in self.files.items() if file != CONFIG)
        if first is None or in_side_file or patterns != sorted(patterns):
            return first
        for pattern, outcome in outcomes.items():
            if outcome != outcomes[first]:
                raise RblnQuantError(
                    f"{CONFIG} has the {key} rules {first!r} and {pattern!r}, which both match {module.name} and "
                    "disagree. The first should win, but saving sorts them, so their order is lost. Add a rule for "
                    "exactly the modules that need it in place of the overlapping ones."
                )
        return first

    def refused(self, *synonyms: str, reason: str | None = None) -> RblnQuantError:
        """The refusal of a top-level setting's value."""
        file, key = next((file, key) for file in self.files for key in synonyms if self.files[file].get(key))
        return refusal(stated(file, key, self.files[file][key]), reason)

    def unsupported(self, what: str) -> RblnQuantError:
        return RblnQuantError(f"This {self.name} checkpoint uses {what}, which cannot be read. {WAY_OUT}")
