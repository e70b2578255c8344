"""transformers' indexer, a chunk of queries at a time. Whole, it holds a score for each head, query and key."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_QUERY_CHUNK = 256


class _Keys:
    """Takes the place of transformers' cache."""

    def __init__(self) -> None:
        self._parts: list[Tensor] = []

    def update_indexer(self, keys: Tensor, *_: object) -> Tensor:
        self._parts.append(keys)
        return torch.cat(self._parts, 1)


def _in_chunks(
    forward: Callable[..., Tensor],
    hidden: Tensor,
    latent_queries: Tensor,
    rope: tuple[Tensor, Tensor],
    mask: Tensor | None,
    positions: Tensor,
    **cache: Any,
) -> Tensor:
    """The keys that each query attends to. One with fewer to choose from names its first again."""
    if hidden.shape[1] <= _QUERY_CHUNK or any(value is not None for value in cache.values()):
        return forward(hidden, latent_queries, rope, mask, positions, **cache)
    keys, picked = _Keys(), []
    for start in range(0, hidden.shape[1], _QUERY_CHUNK):
        part = slice(start, start + _QUERY_CHUNK)
        angles, seen = tuple(each[:, part] for each in rope), None if mask is None else mask[:, part, : part.stop]
        picked.append(forward(hidden[:, part], latent_queries[:, part], angles, seen, positions[:, part], keys))
    width = picked[-1].shape[2]
    return torch.cat([torch.cat([each, each[..., :1].expand(-1, -1, width - each.shape[2])], 2) for each in picked], 1)


def index_in_chunks(attention: nn.Module) -> None:
    indexer = attention.get_submodule("indexer")
    indexer.forward = partial(_in_chunks, indexer.forward)
