"""All the tokens that reach a block's experts, over every batch and rank, so that one rank reads each expert once."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from .experts import Experts, Routes
from .ranks import Ranks
from .states import Store

_CHUNK_TOKENS = 2048  # that pass through an expert, or between the ranks, at a time


class RoutedTokens:
    """Each rank has a copy of the experts' inputs, and adds its own experts' outputs to a sum over the ranks."""

    def __init__(
        self,
        batches: Iterable[tuple[Tensor, ...]],
        shapes: Sequence[tuple[int, ...]],
        *,
        experts: int,
        store: Store,
        ranks: Ranks,
    ) -> None:
        """`batches` are this rank's arguments for the experts, and `shapes` those of its hidden states."""
        self._store, self._ranks = store, ranks
        sizes = [math.prod(shape[:-1]) for shape in shapes]
        totals = ranks.sum(torch.tensor([sum(sizes) * (rank == ranks.rank) for rank in range(ranks.size)])).tolist()
        first, total = sum(totals[: ranks.rank]), sum(totals)
        self._rows = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=first))]
        self._inputs, self._outputs = (store.matrix(total, shapes[0][-1]) for _ in range(2))

        routing = []
        for rows, (hidden, *chosen) in zip(self._rows, batches, strict=True):
            self._inputs[rows] = hidden.to(self._inputs.device)
            routing.append(chosen)
        self._add_up(self._inputs)
        around = (0, 0, first, total - first - sum(sizes))
        choices, shares = (ranks.sum(F.pad(torch.cat(parts), around)) for parts in zip(*routing, strict=True))
        self._routes = Routes.of(choices, shares, experts)
        self.counts = [len(tokens) for tokens in self._routes.tokens]
        self.own = range(ranks.rank, experts, ranks.size)

    def _add_up(self, matrix: Tensor) -> None:
        for part in matrix.split(_CHUNK_TOKENS) if self._ranks.size > 1 else ():
            part.copy_(self._ranks.sum(part.to(self._store.device)))

    def chunks(self, expert: int) -> list[tuple[Tensor, Tensor]]:
        """Its tokens and its weights in their sums. An expert that has none gets one empty chunk."""
        tokens, shares = self._routes.tokens[expert], self._routes.shares[expert]
        return list(zip(tokens.split(_CHUNK_TOKENS), shares.split(_CHUNK_TOKENS), strict=True))

    def inputs(self, tokens: Tensor) -> Tensor:
        return self._inputs.index_select(0, tokens.to(self._inputs.device)).to(self._store.device)

    def batch_inputs(self) -> Iterator[Tensor]:
        """This rank's, each [1, tokens, channels]."""
        return (self._inputs[None, rows].to(self._store.device, copy=True) for rows in self._rows)

    def add(self, tokens: Tensor, shares: Tensor, outputs: Tensor) -> None:
        place = self._outputs.device
        self._outputs.index_add_(0, tokens.to(place), (outputs * shares[:, None]).to(place))

    def add_up(self) -> None:
        """Once every rank has added its experts' outputs."""
        self._add_up(self._outputs)

    def run(self, experts: Experts) -> None:
        for number in self.own:
            if self.counts[number]:
                expert = experts.read(number).decoded(self._store.device)
                for tokens, shares in self.chunks(number):
                    outputs = experts.mapped_outputs(expert(experts.mapped_inputs(self.inputs(tokens))))
                    self.add(tokens, shares, outputs)
        self.add_up()

    def output(self, batch: int) -> Tensor:
        return self._outputs[self._rows[batch]].to(self._store.device, copy=True)

    def clear(self) -> None:
        for name in ("_inputs", "_outputs"):
            self._store.drop_matrix(vars(self).pop(name))
