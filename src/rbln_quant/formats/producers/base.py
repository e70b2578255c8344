"""What a producer's module provides, and the ways to store a matrix that several of them share."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from ...errors import RblnQuantError
from ...families import Shape
from ..checkpoint import CONFIG, Checkpoint
from ..header import FLOAT_DTYPES, FP8_DTYPES, TensorInfo
from ..storage import Field, Inputs, Module, Storage, contradiction, expect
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

    def _stated(self) -> set[tuple[str, str]]:
        return {(key, str(value).lower()) for key, value in _leaves(self.settings)}

    def seems_fp8(self) -> bool:
        """From the settings alone, which is enough to rank schemes by. Only the tensors' headers say for certain."""
        found = self._stated()
        has_four_bits = any(key.endswith("bits") and value == "4" for key, value in found)
        names = [value for _, value in found]
        has_floats = ("type", "float") in found or any(word in name for name in names for word in _FLOAT_WORDS)
        return has_floats and not has_four_bits and not any(word in name for name in names for word in _FOUR_BIT_WORDS)

    def seems_nvfp4(self) -> bool:
        """Likewise. compressed-tensors has it in no word if its format is mixed."""
        found = self._stated()
        by_numbers = {("type", "float"), ("num_bits", "4"), ("strategy", "tensor_group")} <= found
        return by_numbers or any("nvfp4" in value for _, value in found)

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


def block_of(scale: TensorInfo, shape: Shape, declared: Shape | None, dtypes: Sequence[str] = FLOAT_DTYPES) -> Shape:
    """The block that one entry of an [out, n] scale covers. `declared` is the config's word, if it has one."""
    rows, columns = shape
    if declared:
        grid = (math.ceil(rows / declared[0]), math.ceil(columns / declared[1]))
        flat = 1 in grid and scale.count == math.prod(grid) and max(scale.shape, default=1) == scale.count
        expect(scale, scale.shape if flat else grid, dtypes)
        return declared
    expect(scale, scale.shape, dtypes)
    if scale.count == 1:
        return shape
    if scale.shape in ((rows,), (rows, 1), (1, rows)):
        return (1, columns)
    if len(scale.shape) == 2 and scale.count:
        if scale.shape[0] == rows and columns % scale.shape[1] == 0:
            return (1, columns // scale.shape[1])
        if (scale.shape[0] * 128, scale.shape[1] * 128) == shape:
            return (128, 128)
    raise RblnQuantError(
        f"{scale} is not one scale per tensor, row or whole group of a {list(shape)} weight, and no config gives a "
        "block size. Restore the producer's quantization_config."
    )


def group_block(group_size: object, shape: Shape) -> Shape:
    """The block of a config's group size, where -1, 0 and null mean a whole row."""
    if group_size is not None and type(group_size) is not int:
        raise RblnQuantError(f"The config's group_size must be a whole number, not {group_size!r}.")
    return (1, min(group_size, shape[1]) if group_size and group_size > 0 else shape[1])


def square_block(size: object) -> Shape:
    """A config's block size, given as [128, 128] or "128x128"."""
    match [int(n) for n in size.split("x") if n.isdigit()] if isinstance(size, str) else size:
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return (rows, columns)
    raise RblnQuantError(f"The config's block size must be two positive whole numbers, not {size!r}.")


def byte_storage(module: Module, dtype: str | None, block: Shape | None, *scale_spellings: str) -> Storage:
    """One code per byte under the name `weight`. `dtype` and `block` are what the config declares, if it does."""
    weight = module.need("weight")
    dtypes = {None: ["I8", *FP8_DTYPES], "fp8": [*FP8_DTYPES]}.get(dtype, ["I8"])
    expect(weight, module.shape, dtypes)
    scale = module.scale_of(weight, *scale_spellings)
    if scale.name.endswith("_inv") and block is None and scale.shape == module.shape[:1]:
        raise RblnQuantError(
            f"{scale} has one value per row, like GPTQModel's scales, which divide where others multiply. "
            "No weight_scale_semantics in the config says which. Restore the producer's quantization_config."
        )
    block = block_of(scale, module.shape, block, (*FLOAT_DTYPES, "F8_E8M0"))
    return Storage(module.shape, Field(weight), FP8_DTYPES.get(weight.dtype, dtype or "int8"), Field(scale), block)


def e2m1_storage(module: Module, weight: TensorInfo, outer: TensorInfo | None, divides: bool = False) -> Storage:
    """NVFP4 (an fp8 scale per 16 values, and an outer scale) or MXFP4 (a power of two per 32)."""
    rows, columns = module.shape
    expect(weight, (rows, columns // 2), ["U8"])
    scale = module.scale_of(weight)
    block = block_of(scale, module.shape, (1, 16 if outer else 32), ["F8_E4M3"] if outer else ["U8", "F8_E8M0"])
    if outer and outer.count != 1:
        raise contradiction(outer, "a single number")
    codes = Field(weight, packed_along="in")
    return Storage(module.shape, codes, "e2m1", Field(scale), block, outer_scale=outer, outer_divides=divides)


def with_zero_point(storage: Storage, zero: TensorInfo | None, symmetric: bool | None) -> Storage:
    """Add unpacked zero points. `symmetric` is None where no config says; then only their absence proves it."""
    if zero is None:
        if symmetric is False:
            raise RblnQuantError(
                f"{storage.codes.tensor} is asymmetric, but its zero point is missing. Export the checkpoint again."
            )
        return storage
    block_of(zero, storage.shape, storage.block_size, ["I8", "I32", *FP8_DTYPES, *FLOAT_DTYPES])
    return replace(storage, zero=Field(zero), symmetric=bool(symmetric) or storage.is_fp8)


def undeclared_inputs(storage: Storage) -> Inputs:
    return Inputs({"fp8": "fp8", "e4m3fnuz": "fp8", "int8": "int8"}.get(storage.dtype, "unknown"))
