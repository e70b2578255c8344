"""Write a safetensors shard in pieces, in any order and from any thread."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ..families import Shape
from .disk import write_bytes
from .header import lay_out
from .reader import DTYPES


class ShardWriter:
    """The header goes first, from the plan; each piece is then written straight to its place."""

    def __init__(self, path: Path, tensors: Mapping[str, tuple[str, Shape]]) -> None:
        header, self._places = lay_out(path.name, tensors)
        self._path, self._size = path, sum(place.size for place in self._places.values())
        self._written: list[int] = []
        path.write_bytes(header)
        os.truncate(path, len(header) + self._size)

    def put(self, name: str, values: Tensor, first_row: int = 0) -> None:
        place = self._places[name]
        data = values.to("cpu", DTYPES[place.dtype]).contiguous().reshape(-1).view(torch.uint8).numpy()
        skip = first_row * place.size // place.shape[0] if first_row else 0
        if skip + len(data) > place.size:
            raise AssertionError(f"{name} overruns its place in the shard")
        write_bytes(self._path, place.offset + skip, data)
        self._written.append(len(data))

    def check_complete(self) -> None:
        if sum(self._written) != self._size:
            raise AssertionError(f"{self._path} was not written in full")
