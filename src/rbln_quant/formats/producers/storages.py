"""The ways to store a matrix that several producers share."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ...errors import RblnQuantError
from ...families import Shape
from ..header import FLOAT_DTYPES, FP8_DTYPES, TensorInfo
from ..stored import Field, Inputs, Module, Storage, contradiction, expect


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
