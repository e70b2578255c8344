"""Write a safetensors shard in pieces, in any order and from any thread."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ..families import Shape
from .header import lay_out
from .reader import DTYPES


class ShardWriter:
    """The header goes first, from the plan; each piece is then written straight to its place."""

    def __init__(self, path: Path, tensors: Mapping[str, tuple[str, Shape]]) -> None:
        header, self.places = lay_out(path.name, tensors)
        self._written: list[int] = []
        self._file = path.open("wb", buffering=0)
        self._write(memoryview(header), 0)

    def _write(self, data: memoryview, offset: int) -> None:
        while len(data):
            count = os.pwrite(self._file.fileno(), data, offset)
            data, offset = data[count:], offset + count

    def put(self, name: str, values: Tensor, first_row: int = 0) -> None:
        place = self.places[name]
        data = values.to("cpu", DTYPES[place.dtype]).contiguous().reshape(-1).view(torch.uint8).numpy().data
        skip = first_row * place.size // place.shape[0] if first_row else 0
        if skip + len(data) > place.size:
            raise AssertionError(f"{name} overruns its place in the shard")
        self._write(data, place.offset + skip)
        self._written.append(len(data))

    def check_complete(self) -> None:
        if sum(self._written) != sum(place.size for place in self.places.values()):
            raise AssertionError(f"{self._file.name} was not written in full")

    def close(self) -> None:
        self._file.close()
