"""Read tensors, or some of their rows, with plain reads: a memory map would grow to the file's size."""

import math
from pathlib import Path

import torch
from torch import Tensor

from ..errors import RblnQuantError
from .disk import read_bytes
from .header import ITEM_SIZES, TensorInfo

DTYPES = {
    **{"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E8M0": torch.float8_e8m0fnu},
    **{"F8_E5M2": torch.float8_e5m2, "F8_E5M2FNUZ": torch.float8_e5m2fnuz},
    **{"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64},
    **{"U8": torch.uint8, "U16": torch.uint16, "U32": torch.uint32, "U64": torch.uint64, "BOOL": torch.bool},
}
# A value is not finite exactly when all of these bits are set.
_NOT_FINITE = {torch.bfloat16: 0x7F80, torch.float16: 0x7C00, torch.float8_e4m3fn: 0x7F, torch.float8_e5m2: 0x7C}


def read_tensor(folder: Path, tensor: TensorInfo, rows: range | None = None) -> Tensor:
    shape = tensor.shape if rows is None else (len(rows), *tensor.shape[1:])
    skip = 0 if rows is None else rows.start * math.prod(shape[1:]) * ITEM_SIZES[tensor.dtype]
    size = math.prod(shape) * ITEM_SIZES[tensor.dtype]
    buffer = read_bytes(folder / tensor.file, tensor.offset + skip, size)
    if len(buffer) < size:
        raise RblnQuantError(f"{folder / tensor.file} got shorter while {tensor.name} was read. Run again.")
    return torch.from_numpy(buffer).view(DTYPES[tensor.dtype]).view(shape)


def not_finite(tensor: TensorInfo) -> RblnQuantError:
    return RblnQuantError(
        f"{tensor} holds or gives a non-finite value (NaN or infinity). The checkpoint is damaged: "
        "download or export it again."
    )


def finite(values: Tensor, tensor: TensorInfo) -> Tensor:
    """`values`, once they are known to be finite. `tensor` is where they came from."""
    if mask := _NOT_FINITE.get(values.dtype):
        bits = values.view(torch.uint8 if values.element_size() == 1 else torch.uint16).numpy()
        sound = (bits & mask).max() != mask
    else:
        sound = not values.is_floating_point() or bool(values.float().isfinite().all())
    if not sound:
        raise not_finite(tensor)
    return values


def read_floats(folder: Path, tensor: TensorInfo) -> Tensor:
    return finite(read_tensor(folder, tensor).float(), tensor)
