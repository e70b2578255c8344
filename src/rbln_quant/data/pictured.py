"""A sequence with images."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor


@dataclass(frozen=True)
class Pictured:
    """One sequence with images, as the model's processor gives it."""

    ids: Tensor  # [1, T]
    image: dict[str, Tensor]  # the processor's other outputs that the model takes: pixels, grids, token types
    answers: Tensor  # [T] bool: the tokens of the assistant's answers, if there are any
    images: int = 1  # how many it has
    files: tuple[Path, ...] = ()  # of those that were not embedded in the data

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for name, values in [("ids", self.ids), *sorted(self.image.items())]:
            digest.update(f"{name} {values.dtype} {list(values.shape)}".encode())
            digest.update(values.contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.digest()
