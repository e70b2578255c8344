"""Batches of hidden states, kept on the device, then in memory, each up to a budget, and on disk beyond that."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class _Spilled:
    path: Path
    shape: torch.Size


class Store:
    """Budgets that several `States` share. Spilling is lossless, so a budget never changes a result."""

    def __init__(self, folder: Path, budget: int, device: torch.device, *, device_budget: int = 0) -> None:
        self._folder = folder
        self._free = budget
        self._free_on_device = device_budget
        self.device = device
        self._names = itertools.count()
        self._mapped: set[int] = set()

    def keep(self, batch: Tensor) -> Tensor | _Spilled:
        if self.device.type != "cpu" and batch.nbytes <= self._free_on_device:
            self._free_on_device -= batch.nbytes
            return batch.detach().to(self.device).contiguous()
        batch = batch.detach().cpu().contiguous()
        if batch.nbytes <= self._free:
            self._free -= batch.nbytes
            return batch
        self._folder.mkdir(parents=True, exist_ok=True)
        spilled = _Spilled(self._folder / str(next(self._names)), batch.shape)
        spilled.path.write_bytes(batch.numpy().data)
        return spilled

    def matrix(self, rows: int, columns: int) -> Tensor:
        """Zeros, for rows that are used in any order. Beyond the budgets they are a mapped file."""
        size = 4 * rows * columns
        if self.device.type != "cpu" and size <= self._free_on_device:
            self._free_on_device -= size
            return torch.zeros(rows, columns, device=self.device)
        if size <= self._free:
            self._free -= size
            return torch.zeros(rows, columns)
        self._folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self._folder) as file:
            for _ in range(rows):  # so that a full disk is an error now, and not a signal later
                file.write(bytes(4 * columns))
            file.flush()
            mapped = torch.from_numpy(np.memmap(file, np.float32, "r+", shape=(rows, columns)))
        self._mapped.add(id(mapped))
        return mapped

    def drop_matrix(self, matrix: Tensor) -> None:
        if id(matrix) in self._mapped:
            self._mapped.remove(id(matrix))
        else:
            self.drop(matrix)

    def fetch(self, kept: Tensor | _Spilled) -> Tensor:
        if isinstance(kept, _Spilled):
            kept = torch.from_numpy(np.fromfile(kept.path, np.float32)).view(kept.shape)
        return kept.to(self.device)

    def drop(self, kept: Tensor | _Spilled) -> None:
        if isinstance(kept, _Spilled):
            kept.path.unlink()
        elif kept.is_cpu:
            self._free += kept.nbytes
        else:
            self._free_on_device += kept.nbytes


class States:
    """A list of float32 batches."""

    def __init__(self, store: Store, batches: Iterable[Tensor] = ()) -> None:
        self.store = store
        self._kept = [store.keep(batch) for batch in batches]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(kept.shape) for kept in self._kept]

    def __len__(self) -> int:
        return len(self._kept)

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.store.fetch, self._kept)

    def __getitem__(self, index: int) -> Tensor:
        return self.store.fetch(self._kept[index])

    def __setitem__(self, index: int, batch: Tensor) -> None:
        self.store.drop(self._kept[index])
        self._kept[index] = self.store.keep(batch)

    def append(self, batch: Tensor) -> None:
        self._kept.append(self.store.keep(batch))

    def clear(self) -> None:
        while self._kept:
            self.store.drop(self._kept.pop())
