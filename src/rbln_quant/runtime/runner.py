"""Run transformers' own model a block at a time, with no more than a block's weights in memory."""

import copy
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ..formats.decode import tiles
from ..formats.describe import Source
from ..quant.linear import FloatLinear
from .attention import UNPADDED
from .block import Block
from .hooks import input_of, replaying
from .modules import empty_model, fill_block, set_weight
from .reading import read_final_norm
from .weights import table_reader

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Recorder(nn.Module):
    """Stands in for a block, and keeps the arguments that were meant for it."""

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.arguments = (args, kwargs)
        return hidden


class Runner:
    """Sequences in a batch have equal lengths, so there is never any padding."""

    def __init__(self, source: Source, device: torch.device, attention: str = UNPADDED) -> None:
        self.source = source
        self.device = device
        self._names = source.architecture.names
        self._model = empty_model(source, attention)
        self._decoder = self._model.get_submodule(self._names.decoder)
        self._empty_blocks = list(self._model.get_submodule(self._names.blocks))
        self._recorders = [_Recorder() for _ in self._empty_blocks]
        self._model.set_submodule(self._names.blocks, nn.ModuleList(self._recorders))
        set_weight(self._model, self._names.final_norm, read_final_norm(source).to(device))
        for module in self._decoder.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        self._arguments = lru_cache(maxsize=64)(self._record)

    def _blank(self, batch: int, length: int) -> dict[str, Any]:
        """Arguments for a forward pass whose embeddings do not matter."""
        return {"inputs_embeds": torch.zeros(batch, length, 1, device=self.device), "use_cache": False}

    def _record(self, length: int) -> list[Arguments]:
        """Each block's own mask and positions, which differ between blocks in some families."""
        input_of(self._model.get_submodule(self._names.final_norm), partial(self._decoder, **self._blank(1, length)))
        return [recorder.arguments for recorder in self._recorders]

    def embed(self, batches: list[Tensor]) -> Iterator[Tensor]:
        """The first block's input for each batch of token ids. Only the rows of the table that they use are held."""
        table = table_reader(self.source, self._names.embedding)
        used = torch.cat([ids.flatten() for ids in batches]).unique()
        parts = []
        for rows in tiles(table.shape):
            wanted = used[(used >= rows.start) & (used < rows.stop)]
            if len(wanted):
                parts.append(table.floats(rows)[wanted - rows.start])
        embedding = self._model.get_submodule(self._names.embedding)
        embedding.padding_idx = None
        empty = embedding.weight
        set_weight(self._model, self._names.embedding, torch.cat(parts).to(self.device))
        for ids in batches:
            positions = torch.searchsorted(used, ids.contiguous()).to(self.device)
            yield input_of(self._recorders[0], partial(self._decoder, input_ids=positions, use_cache=False))
        embedding.weight = empty

    def build(self, block: Block, *, dynamic: bool = False) -> nn.Module:
        shared = {id(self._decoder.config): self._decoder.config}
        empty = copy.deepcopy(self._empty_blocks[block.index], shared)
        return fill_block(empty, block, dynamic=dynamic).to(self.device)

    def run(self, module: nn.Module, index: int, hidden: Tensor) -> Tensor:
        args, kwargs = self._arguments(hidden.shape[1])[index]
        return module(hidden, *args, **kwargs)

    def last_hidden_state(self, hidden: Tensor) -> Tensor:
        """From the last block's output to the decoder's."""
        return self._model.get_submodule(self._names.final_norm)(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        """From the last block's output [tokens, channels], through whatever the model does around its head."""
        assert self._names.head
        if self._model.get_submodule(self._names.head).weight.is_meta:
            head = FloatLinear(table_reader(self.source, self._names.head).floats())
            self._model.set_submodule(self._names.head, head.to(self.device))
        with replaying(self._recorders[-1], hidden[:, None]):
            return self._model(**self._blank(len(hidden), 1)).logits[:, 0]
