"""Write a safetensors shard in pieces, in any order and from any thread."""

import math
import os
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ..errors import RblnQuantError
from ..families import Shape
from ..formats.disk import write_bytes
from ..formats.header import lay_out
from ..formats.reader import DTYPES
from .checksums import FileRecord, Piece, checksum, file_record_for


def _check_finite(name: str, stored: Tensor) -> None:
    if not stored.numel():
        return
    extremes = torch.aminmax(stored.float() if stored.element_size() == 1 else stored)  # a NaN reaches both
    if not all(extreme.isfinite() for extreme in extremes):
        raise RblnQuantError(
            f"{name} would hold a value that is not finite as {str(stored.dtype).removeprefix('torch.')}, whose "
            f"largest is {torch.finfo(stored.dtype).max:g}. Check this tensor and its scales in the source: "
            "download or export the model again if they are damaged."
        )


class ShardWriter:
    """The header goes first, from the plan; each piece is then hashed and written straight to its place."""

    def __init__(self, path: Path, tensors: Mapping[str, tuple[str, Shape]], *, direct: bool = True) -> None:
        """Unless `direct`, every piece goes through the page cache."""
        header, self._places = lay_out(path.name, tensors)
        self._path = path
        self._direct = direct
        self._size = len(header) + sum(place.size for place in self._places.values())
        self._pieces: list[Piece] = [(0, len(header), checksum(header))]
        path.write_bytes(header)
        os.truncate(path, self._size)

    def put(self, name: str, values: Tensor, first_row: int = 0) -> None:
        """Codes and half-precision values that are stored as they come have been checked by whoever read them.

        The rows of a stack of matrices are counted through all of them.
        """
        place = self._places[name]
        stored = values.to("cpu", DTYPES[place.dtype]).contiguous().reshape(-1)
        if stored.is_floating_point() and (stored.dtype != values.dtype or stored.dtype == torch.float32):
            _check_finite(name, stored)
        data = stored.view(torch.uint8).numpy()
        skip = first_row * place.size // math.prod(place.shape[:-1] or place.shape) if first_row else 0
        if skip + len(data) > place.size:
            raise AssertionError(f"{name} overruns its place in the shard")
        self._pieces.append((place.offset + skip, len(data), checksum(data.data)))
        write_bytes(self._path, place.offset + skip, data, direct=self._direct)

    def receipt(self) -> FileRecord:
        """The checksums of the file, which must be complete."""
        if sum(size for _, size, _ in self._pieces) != self._size:
            raise AssertionError(f"{self._path} was not written in full")
        return file_record_for(self._path, self._pieces)
