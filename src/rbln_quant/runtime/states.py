"""Batches of hidden states, kept on the device, then in memory, each up to a budget, and on disk beyond that."""

import itertools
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
        self._store = store
        self._kept = [store.keep(batch) for batch in batches]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(kept.shape) for kept in self._kept]

    def __len__(self) -> int:
        return len(self._kept)

    def __iter__(self) -> Iterator[Tensor]:
        return map(self._store.fetch, self._kept)

    def __getitem__(self, index: int) -> Tensor:
        return self._store.fetch(self._kept[index])

    def __setitem__(self, index: int, batch: Tensor) -> None:
        self._store.drop(self._kept[index])
        self._kept[index] = self._store.keep(batch)

    def append(self, batch: Tensor) -> None:
        self._kept.append(self._store.keep(batch))

    def clear(self) -> None:
        while self._kept:
            self._store.drop(self._kept.pop())
