"""Number formats, and the grids on which weights lie. Nothing here needs torch."""

from dataclasses import dataclass, replace

from ..results import GridRecord


@dataclass(frozen=True, kw_only=True)
class NumberFormat:
    """Its levels, how a code is stored, and how scales are best chosen for it."""

    name: str
    bits: int
    low: int  # the smallest level
    high: int
    mantissa_bits: int | None = None  # None for integers
    lowest_exponent: int = 0  # of a float; below that power of two the step stays the same
    stored_as: str = "I8"  # the safetensors dtype of one code by itself
    clipping: tuple[float, ...] = ()  # without data: factors to try on the scale that just holds a row
    trial_span: tuple[float, float] = (1, 1)  # with data: the range of factors that the solver tries
    # A float's error grows with the value, so a row's largest weights make most of it. A scale that puts the largest on
    # one of these levels stores it exactly, and each of them gives the others another chance.
    top_levels: tuple[int, ...] = ()
    observer: str = "minmax"  # for activations; docs/calibrating.md says why
    headroom: float = 1.0  # for activations beyond those that were seen
    group_scales: "GroupScales | None" = None  # if its scales are a part of the format
    for_experts: bool = False  # only routed experts take it
    beside: "NumberFormat | None" = None  # then the other projections take this, or else stay in float

    @property
    def bits_with_scales(self) -> float:
        scales = self.group_scales
        return self.bits + (scales.format.bits / scales.size if scales else 0)

    @property
    def is_float(self) -> bool:
        return self.mantissa_bits is not None

    @property
    def is_coarse(self) -> bool:
        """So short of levels that it takes data to round well."""
        return self.bits <= 4

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, kw_only=True)
class GroupScales:
    """A small float for every `size` weights of a row."""

    size: int
    format: NumberFormat
    has_outer: bool  # a float32 for the whole matrix, which brings the scales into that format's range
    steps: range  # the levels to try, counted from the one that puts a group's peak on the largest code


INT4 = NumberFormat(name="int4", bits=4, low=-8, high=7, clipping=(1, 0.96, 0.92, 0.88), trial_span=(0.94, 1.16))
INT8 = NumberFormat(name="int8", bits=8, low=-128, high=127, trial_span=(0.95, 1.1), observer="mse", headroom=1.05)
FP8 = NumberFormat(
    name="fp8",  # float8_e4m3fn
    bits=8,
    low=-448,
    high=448,
    mantissa_bits=3,
    lowest_exponent=-6,
    stored_as="F8_E4M3",
    top_levels=(448, 416, 384, 352, 320, 288, 256, 240, 224),
    headroom=2.0,  # nearly free, and a power of two keeps a model's few massive activations on a level
)
_E8M0 = NumberFormat(name="e8m0", bits=8, low=0, high=2**100, mantissa_bits=0, lowest_exponent=-100, stored_as="U8")
_E2M1 = NumberFormat(name="e2m1", bits=4, low=-6, high=6, mantissa_bits=1, stored_as="U8", for_experts=True)
NVFP4 = replace(
    _E2M1,
    name="nvfp4",
    group_scales=GroupScales(size=16, format=FP8, has_outer=True, steps=range(-1, 6)),
    beside=FP8,
)
MXFP4 = replace(
    _E2M1, name="mxfp4", group_scales=GroupScales(size=32, format=_E8M0, has_outer=False, steps=range(-1, 2))
)
_ONLY_READ = (
    NumberFormat(name="int2", bits=2, low=-2, high=1),
    NumberFormat(name="e4m3fnuz", bits=8, low=-240, high=240, mantissa_bits=3, lowest_exponent=-7),
    NumberFormat(name="e5m2", bits=8, low=-57344, high=57344, mantissa_bits=2, lowest_exponent=-14),
    NumberFormat(name="e5m2fnuz", bits=8, low=-57344, high=57344, mantissa_bits=2, lowest_exponent=-15),
)
FORMATS = {each.name: each for each in (INT4, INT8, FP8, NVFP4, MXFP4, *_ONLY_READ)}


def stored_format(dtype: str, *, has_outer_scale: bool) -> NumberFormat | None:
    """Two formats share e2m1's codes, and their scales tell them apart."""
    if dtype == _E2M1.name:
        return NVFP4 if has_outer_scale else MXFP4
    return FORMATS.get(dtype)


def turns_off(option: str | None) -> bool:
    """Whether an option asks for no quantization, as opposed to a format or the default."""
    return option is not None and option not in FORMATS


@dataclass(frozen=True)
class Grid:
    """A format, and the weights that share a scale. Without a block size or `per_tensor`, each row has one."""

    format: NumberFormat
    per_tensor: bool = False
    block_size: tuple[int, int] | None = None  # (1, group size), or rows and columns

    @property
    def group_size(self) -> int | None:
        """If each row has a scale of its own for every so many columns."""
        return self.block_size[1] if self.block_size and self.block_size[0] == 1 else None

    @property
    def has_integer_groups(self) -> bool:
        return bool(self.group_size) and not self.format.is_float

    @property
    def shares_rows(self) -> bool:
        return self.per_tensor or bool(self.block_size and not self.group_size)

    def record(self) -> GridRecord:
        block = list(self.block_size) if self.block_size else None
        return GridRecord(format=self.format.name, per_tensor=self.per_tensor, block_size=block)

    @classmethod
    def of(cls, record: GridRecord) -> "Grid":
        block = record["block_size"]
        return cls(FORMATS[record["format"]], record["per_tensor"], (block[0], block[-1]) if block else None)

    def __str__(self) -> str:
        if self.block_size is None:
            return f"{self.format} per {'tensor' if self.per_tensor else 'channel'}"
        rows, columns = self.block_size
        if rows == 1:
            return f"{self.format} per group of {columns}"
        return f"{self.format} per block of {rows}x{columns}"
