"""Safetensors headers, read and written without torch so that any byte range of a tensor can be addressed."""

import json
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass

from ..errors import RblnQuantError
from ..families import Shape
from .repository import LFS_POINTER, Folder, lfs_error, parse_json

MAX_HEADER_BYTES = 100_000_000  # the format's own limit

FLOAT_DTYPES = ("BF16", "F16", "F32", "F64")
FP8_DTYPES = {"F8_E4M3": "fp8", "F8_E4M3FNUZ": "e4m3fnuz", "F8_E5M2": "e5m2", "F8_E5M2FNUZ": "e5m2fnuz"}
ITEM_SIZES = {
    **dict.fromkeys(["BOOL", "U8", "I8", "F8_E8M0", *FP8_DTYPES], 1),
    **dict.fromkeys(["BF16", "F16", "I16", "U16"], 2),
    **dict.fromkeys(["F32", "I32", "U32"], 4),
    **dict.fromkeys(["F64", "I64", "U64"], 8),
}


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: str
    shape: Shape
    file: str = ""
    offset: int = 0  # from the start of the file

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.count * ITEM_SIZES[self.dtype]

    def __str__(self) -> str:
        return f"{self.name} ({self.dtype} {list(self.shape)} in {self.file})"


def read_header(folder: Folder, file: str) -> dict[str, TensorInfo]:
    """A file's tensors, once the header is known to account for every byte."""
    where, size = folder.where(file), folder.size(file)

    def damaged(cause: str) -> RblnQuantError:
        return RblnQuantError(f"{where} {cause}. Download or export it again.")

    start = folder.read(file, 0, min(size, 32))
    if start.startswith(LFS_POINTER):
        raise lfs_error(where)
    if len(start) < 10:
        raise damaged(f"is truncated: it has only {size} bytes")
    (length,) = struct.unpack_from("<Q", start)
    if start[8:9] != b"{":
        raise damaged("is not a safetensors file")
    if length > MAX_HEADER_BYTES:
        raise damaged(f"claims a header of {length} bytes, over the limit of {MAX_HEADER_BYTES}")
    if 8 + length > size:
        raise damaged("is truncated inside its header")

    tensors = {}
    for name, entry in parse_json(folder.read(file, 8, length), f"The header of {where}").items():
        if name == "__metadata__":
            continue
        match entry:
            case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(begin), int(end)]} if all(
                type(n) is int and n >= 0 for n in shape
            ):
                if dtype not in ITEM_SIZES:
                    raise damaged(f"stores {name} as {dtype}, which is not a supported dtype")
                tensors[name] = TensorInfo(name, dtype, tuple(shape), file, 8 + length + begin)
                if end - begin != tensors[name].size:
                    raise damaged(f"gives {name} {end - begin} bytes, which contradicts its shape {shape}")
            case _:
                raise damaged(f"has a malformed header entry for {name}")

    position = 8 + length
    for tensor in sorted(tensors.values(), key=lambda t: (t.offset, t.size)):
        if tensor.offset != position:
            raise damaged(f"has a gap or an overlap before {tensor.name}")
        position += tensor.size
    if position != size:
        cause = "is truncated" if size < position else "has trailing bytes"
        raise damaged(f"{cause}: it has {size} bytes where its header describes {position}")
    return tensors


def lay_out(file: str, tensors: Mapping[str, tuple[str, Shape]]) -> tuple[bytes, dict[str, TensorInfo]]:
    """The header for these dtypes and shapes, and where each tensor goes. Widest first keeps all of them aligned."""
    entries: dict[str, dict] = {}
    position = 0
    for name, (dtype, shape) in sorted(tensors.items(), key=lambda item: (-ITEM_SIZES[item[1][0]], item[0])):
        end = position + TensorInfo(name, dtype, shape).size
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [position, end]}
        position = end
    text = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    places = {
        name: TensorInfo(name, entry["dtype"], entry["shape"], file, 8 + len(text) + entry["data_offsets"][0])
        for name, entry in entries.items()
    }
    return struct.pack("<Q", len(text)) + text, places
