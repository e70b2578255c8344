"""How a matrix or a stack of experts is stored, in terms that no longer depend on who produced it.

Each expert's part of a stack is contiguous, so it is described as a tensor of its own and read like any other.
"""

import math
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..errors import RblnQuantError
from ..families import Shape
from ..quant.formats import FORMATS, NumberFormat, stored_format
from .header import FLOAT_DTYPES, TensorInfo
from .repository import Folder

# Spellings that the vendor's loader accepts, so that checkpoints of any producer may carry them.
WEIGHT_SCALES = ("weight_scale", "scales", "w_scale", "scale")
INPUT_SCALES = ("input_scale", "act_scale", "activation_scale", "a_scale")
CODES = ("weight", "qweight", "weight_packed")
_NEGATIVE_LOOKAROUND = re.compile(r"(?<!\\)\(\?<?!")


@dataclass(frozen=True)
class Field:
    """A tensor that stands for an [out, n] matrix of codes, zero points or scales."""

    tensor: TensorInfo
    transposed: bool = False  # stored as [n, out]
    packed_along: str | None = None  # "in" or "out": several values share a word, the first in the lowest bits
    interleaved: bool = False  # a word holds values 0, 2, 4, 6, 1, 3, 5, 7 (for 8 bits: 0, 2, 1, 3)
    unsigned: bool = False  # stored as value + 2 ** (bits - 1), not in two's complement
    minus_one: bool = False  # 1 was subtracted from every value, word by word


@dataclass(frozen=True)
class Storage:
    """weight = (codes - zero) * scale * outer_scale, with one scale and zero for each block of the weight."""

    shape: Shape  # [out, in]
    codes: Field
    dtype: str = "float"  # or int2, int4, int8, fp8, e4m3fnuz, e5m2, e5m2fnuz, e2m1
    scale: Field | None = None
    block_size: Shape = (1, 1)  # rows and columns that share a scale; the last block may be short
    zero: Field | None = None
    symmetric: bool = True  # if so, a stored zero point must be 0
    group_index: TensorInfo | None = None  # each column's group
    reordered: bool = False  # if not, a stored group index must be the plain one
    outer_scale: TensorInfo | None = None
    outer_divides: bool = False
    recorded_shape: TensorInfo | None = None
    scale_divides: bool = False  # the tensor holds 1 / scale

    @property
    def scale_shape(self) -> Shape:
        return tuple(math.ceil(size / step) for size, step in zip(self.shape, self.block_size, strict=True))

    @property
    def format(self) -> NumberFormat | None:
        """None for a float matrix."""
        return stored_format(self.dtype, has_outer_scale=bool(self.outer_scale))

    @property
    def bits(self) -> int:
        return self.format.bits if self.format else 8

    @property
    def is_fp4(self) -> bool:
        return self.format is not None and self.format.is_float and self.format.is_coarse

    @property
    def is_fp8(self) -> bool:
        return self.format is not None and self.format.is_float and not self.format.is_coarse

    @property
    def is_int(self) -> bool:
        return self.format is not None and not self.format.is_float

    @property
    def granularity(self) -> str:
        if self.scale_shape[1] > 1:
            return "group" if self.block_size[0] == 1 else "block"
        return "tensor" if self.block_size[0] >= self.shape[0] else "channel" if self.block_size[0] == 1 else "block"

    def __str__(self) -> str:
        if self.format is None:
            return self.codes.tensor.dtype.lower()
        size = {"group": f" of {self.block_size[1]}", "block": f" of {self.block_size[0]}x{self.block_size[-1]}"}
        kind = "" if self.symmetric else "asymmetric "
        return f"{kind}{self.dtype} per {self.granularity}{size.get(self.granularity, '')}"


@dataclass(frozen=True)
class Inputs:
    """How the producer quantized a linear's input."""

    dtype: str  # fp8, int8, or a name for something that the NPU lacks
    dynamic: bool = False

    @property
    def format(self) -> NumberFormat | None:
        return FORMATS.get(self.dtype)

    def __str__(self) -> str:
        return f"{'dynamic' if self.dynamic else 'static'} {self.dtype}"


def contradiction(tensor: TensorInfo, expected: str) -> RblnQuantError:
    return RblnQuantError(
        f"{tensor} contradicts the config, which calls for {expected}. "
        "Restore the config that belongs to these weights, or export them again."
    )


def expect(tensor: TensorInfo, shape: Shape, dtypes: Sequence[str] = FLOAT_DTYPES) -> TensorInfo:
    if tensor.shape != shape:
        raise contradiction(tensor, f"the shape {list(shape)}")
    if tensor.dtype not in dtypes:
        raise contradiction(tensor, " or ".join(dtypes))
    return tensor


class Module:
    """The tensors below one module's name. Each is taken out of `pool` once understood, so leftovers show."""

    def __init__(self, name: str, shape: Shape, pool: dict[str, TensorInfo], *, kind: str = "Linear") -> None:
        self.prefix = name
        self._pool = pool
        self.shape = shape
        self.kind = kind  # its class in torch
        weight = self.peek(*CODES)
        self.name = weight.name.rpartition(".")[0] if weight else name  # as it is stored
        self.names: tuple[str, ...] = (self.name,)  # a producer's config may use any of these

    def also_known_as(self, aliases: Sequence[str]) -> None:
        self.names = tuple(dict.fromkeys((*self.names, *aliases)))

    def matches(self, pattern: str, find: Callable[[str, str], object] = re.match) -> bool:
        """Whether a regular expression finds one of its names, and rules out none with a negative lookaround."""
        without_exceptions = _NEGATIVE_LOOKAROUND.sub("(?=|", pattern)
        found = [name for name in self.names if find(without_exceptions, name)]
        return bool(found) and all(find(pattern, name) for name in found)

    def rule_in(self, rules: Mapping[str, Any]) -> str | None:
        """The key that is exactly one of its names."""
        found = [name for name in self.names if name in rules]
        for name in found[1:]:
            if rules[name] != rules[found[0]]:
                raise RblnQuantError(
                    f"The quantization config has different rules for {found[0]} and {name}, which are the same "
                    "module. Remove the stale one."
                )
        return found[0] if found else None

    def _key(self, spellings: Sequence[str]) -> str:
        keys = [f"{self.prefix}.{spelling}" for spelling in spellings]
        return next((key for key in keys if key in self._pool), keys[0])

    def peek(self, *spellings: str) -> TensorInfo | None:
        return self._pool.get(self._key(spellings))

    def take(self, *spellings: str) -> TensorInfo | None:
        return self._pool.pop(self._key(spellings), None)

    def need(self, *spellings: str) -> TensorInfo:
        found = self.take(*spellings)
        if found is None:
            raise RblnQuantError(
                f"{self.name}.{spellings[0]} is missing. The checkpoint is incomplete, or its config describes "
                "another model: download or export it again."
            )
        return found

    def scale_of(self, weight: TensorInfo, *spellings: str) -> TensorInfo:
        found = self.take(*spellings, *WEIGHT_SCALES)
        if found is None:
            raise RblnQuantError(
                f"{weight} holds quantized codes, but {self.name}.weight_scale is missing and a scale is never "
                "guessed. Download or export the checkpoint again."
            )
        return found

    def float_storage(self) -> Storage | None:
        """The weight, if it was left in float."""
        weight = self.peek("weight")
        if weight is None or weight.dtype not in FLOAT_DTYPES:
            return None
        if scale := self.peek(*WEIGHT_SCALES):
            raise RblnQuantError(
                f"{weight} is a float tensor, yet {scale.name} exists, so it is unclear whether the scale applies. "
                "Export real quantized codes, or run `rbln-quant quantize` on the float model."
            )
        return Storage(self.shape, Field(expect(self.need("weight"), self.shape)))


Pool = dict[str, TensorInfo]


@dataclass(frozen=True)
class Stack:
    """One stacked matrix, with its scales if it has any."""

    name: str
    fields: Pool  # by the names that a linear would give them: weight, weight_scale and so on
    shape: Shape  # of one expert's part, as stored
    transposed: bool

    def part(self, expert: int) -> tuple[Module, Pool]:
        """One expert's tensors as a linear's, and the pool from which they are taken."""
        pool = {}
        for field, tensor in self.fields.items():
            offset = tensor.offset + expert * tensor.size // tensor.shape[0]
            pool[f"{self.name}.{field}"] = replace(tensor, shape=tensor.shape[1:], offset=offset)
        return Module(self.name, self.shape, pool), pool

    def upright(self, storage: Storage) -> Storage:
        """A part's storage as that of an [out, in] matrix."""
        if not self.transposed:
            return storage
        if storage.codes.packed_along or storage.zero or storage.group_index:
            raise RblnQuantError(
                f"{self.fields['weight']} is a transposed stack of {storage} experts, which cannot be read. "
                "Run `rbln-quant quantize` on the float model."
            )
        return replace(
            storage,
            shape=storage.shape[::-1],
            block_size=storage.block_size[::-1],
            codes=replace(storage.codes, transposed=True),
            scale=storage.scale and replace(storage.scale, transposed=True),
        )


def _unblock(pool: Pool, name: str) -> None:
    """Give MXFP4's `_blocks` [experts, out, groups, 16] and `_scales` the names and shapes of any other stack."""
    if name not in pool and (blocks := pool.pop(f"{name}_blocks", None)):
        pool[name] = replace(blocks, shape=(*blocks.shape[:2], math.prod(blocks.shape[2:])))
        if scales := pool.pop(f"{name}_scales", None):
            pool[f"{name}_scale"] = scales


def take_stacks(pool: Pool, shapes: dict[str, Shape], *, count: int, may_be_transposed: bool) -> list[Stack]:
    """A layer's stacks, or none if its experts are stored one by one. `shapes` are of one expert, as [out, in]."""
    for name in shapes:
        _unblock(pool, name)
    if not any(name in pool for name in shapes):
        return []
    for name in shapes:
        if name not in pool:
            raise RblnQuantError(f"{name} is missing. The checkpoint is incomplete: download or export it again.")
    # A square matrix does not show which way it lies, but the two are never both square.
    transposed = may_be_transposed and all(pool[name].shape[1:] == shape[::-1] for name, shape in shapes.items())
    stacks = []
    for name, shape in shapes.items():
        stored = shape[::-1] if transposed else shape
        per_byte = 2 if pool[name].dtype == "U8" else 1
        if pool[name].shape != (count, stored[0], stored[1] // per_byte):
            raise contradiction(pool[name], f"the shape {[count, *shape]}")
        fields = {"weight" + key.removeprefix(name): pool.pop(key) for key in list(pool) if key.startswith(name)}
        for tensor in fields.values():
            if tensor.shape[:1] != (count,):
                raise contradiction(tensor, f"a part for each of {count} experts")
        stacks.append(Stack(name, fields, stored, transposed))
    return stacks


def _matrix(tensor: TensorInfo) -> TensorInfo:
    if len(tensor.shape) != 2 or not tensor.count:
        raise contradiction(tensor, "a matrix")
    return tensor


def _beside(module: Module, codes: TensorInfo, *spellings: str) -> TensorInfo:
    found = module.peek(*spellings)
    if found is None:
        raise RblnQuantError(
            f"{codes} holds packed codes, but {module.name}.{spellings[0]} is missing, and with it their shape. "
            "Download or export the checkpoint again."
        )
    return found


def _recorded(tensor: TensorInfo, folder: Folder) -> Shape:
    expect(tensor, (2,), ["I32", "I64"])
    shape = struct.unpack(
        "<2q" if tensor.dtype == "I64" else "<2i", folder.read(tensor.file, tensor.offset, tensor.size)
    )
    if min(shape) < 1:
        raise contradiction(tensor, "two positive numbers")
    return shape


def stored_shape(module: Module, folder: Folder) -> Shape:
    """[out, in]. The producer then checks every tensor against it."""
    codes = module.peek(*CODES)
    assert codes
    height, width = _matrix(codes).shape
    if codes.dtype not in ("U8", "I32"):
        return (height, width)
    if codes.dtype == "I32" and module.peek("weight_packed"):
        return _recorded(_beside(module, codes, "weight_shape"), folder)
    scale = _beside(module, codes, *WEIGHT_SCALES, "qscales")
    if codes.dtype == "U8":  # ModelOpt's int4 pairs rows, and fp4, whose scales have 8 bits, pairs columns
        return (2 * height, width) if scale.dtype in FLOAT_DTYPES else (height, 2 * width)
    rows = _matrix(scale).shape[1]
    if width != rows:  # AWQ and Quark pack along the output
        return (rows, height)
    if index := module.peek("g_idx"):
        return (rows, index.count)
    per_word = round(rows / _matrix(_beside(module, codes, "qzeros")).shape[1])
    return (rows, height * per_word)
