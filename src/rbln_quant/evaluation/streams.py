"""Take the scored text through the blocks: once for the reference, and once for each kind of rounding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from ..data.windows import spread
from ..formats.decode import tiles
from ..formats.describe import Source
from ..progress import track
from ..quant.matmul import product
from ..results import LayerError, significant
from ..runtime.block import Block, read_float_block
from ..runtime.loading import ModelLoader
from ..runtime.ranks import Ranks
from ..runtime.runner import Inputs, Runner
from ..runtime.states import States, Store
from ..runtime.weights import table_reader


@dataclass(frozen=True)
class Stream:
    """Hidden states, and the model that they pass through."""

    runner: Runner
    states: States

    def advance(self, block: Block, *, dynamic: bool = False) -> None:
        module = self.runner.build(block, dynamic=dynamic)
        routed = self.runner.run_experts(module, block.index, self.states, Ranks())
        self.runner.advance(module, block.index, self.states, routed)


def added(totals: dict[str, float]) -> dict[str, float]:
    """What each kind of rounding adds to those before it."""
    steps = pairwise([0.0, *totals.values()])
    return {part: significant(total - before) for part, (before, total) in zip(totals, steps, strict=True)}


def _kinds_of_rounding(model: ModelLoader) -> list[str]:
    kinds = ["weights"]
    if model.scheme and model.scheme.input_format:
        kinds.append("activations")
    if model.quantizes_cache:
        kinds.append("kv_cache")
    return kinds


def _rotation_back(source: Source, reference: Source) -> Tensor | None:
    """The rotation from a checkpoint's hidden states to the reference's, found from their embeddings."""
    readers = [table_reader(model, model.architecture.names.embedding) for model in (source, reference)]
    every_tile = tiles(readers[0].shape)
    chosen = spread(every_tile, math.ceil(4 * source.architecture.hidden / len(every_tile[0])))
    ours, theirs = (torch.cat([reader.floats(rows) for rows in chosen]) for reader in readers)
    if torch.equal(ours, theirs):
        return None
    left, _, right = torch.linalg.svd(product(theirs.T, ours.T).double())
    return (left @ right).float()


def _distances(stream: Stream, reference: Stream, rotation: Tensor | None) -> float:
    """The sum of each token's relative error, so that a few tokens with huge activations do not decide it."""
    total = 0.0
    for ours, theirs in zip(stream.states, reference.states, strict=True):
        if rotation is not None:
            ours = product(ours, rotation.to(ours.device))
        total += float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-20)).sum())
    return total


class ScoredModel:
    """A model that is scored, and how far its hidden states have been from the reference's."""

    def __init__(self, model: ModelLoader, reference: Source | None, device: torch.device) -> None:
        self.model = model
        self.runner = Runner(model.source, device)
        self.parts = _kinds_of_rounding(model)  # each has those before it too, so the last is the whole checkpoint
        ours, theirs = model.source.architecture, reference.architecture if reference else None
        self._alike = theirs is not None and (theirs.layers, theirs.hidden) == (ours.layers, ours.hidden)
        self._rotation = _rotation_back(model.source, reference) if reference and self._alike else None
        self._distances = [dict.fromkeys(self.parts, 0.0) for _ in range(ours.layers)]
        self._tokens = 0

    def start(self, batches: list[Inputs], store: Store) -> dict[str, Stream]:
        self._tokens += sum(inputs["input_ids"].numel() for inputs in batches)
        embedded = States(store, self.runner.embed(batches))
        streams = {part: Stream(self.runner, States(store, embedded)) for part in self.parts[1:]}
        return {self.parts[0]: Stream(self.runner, embedded), **streams}

    def advance(self, streams: dict[str, Stream], index: int, reference: Stream | None) -> None:
        if index < len(self._distances):
            _advance_parts(streams, self.model.block(index), dynamic=self.model.dynamic)
        if reference and self._alike and index < len(self._distances):
            for part, stream in streams.items():
                self._distances[index][part] += _distances(stream, reference, self._rotation)

    def layers(self) -> list[LayerError]:
        found = []
        for index, sums in enumerate(self._distances if self._alike else ()):
            errors = {part: significant(total / self._tokens) for part, total in sums.items()}
            found.append(LayerError(layer=index, error=errors[self.parts[-1]], error_by_source=added(errors)))
        return found


def _advance_parts(parts: dict[str, Stream], block: Block, *, dynamic: bool) -> None:
    """Each kind of rounding is taken away once its stream has passed."""
    if "kv_cache" in parts:
        parts["kv_cache"].advance(block, dynamic=dynamic)
        block.kv_scales = None
    if "activations" in parts:
        parts["activations"].advance(block, dynamic=dynamic)
        for projection in block.projections.values():
            projection.input_scale = None
    parts["weights"].advance(block)


def run_streams(
    subjects: Sequence[ScoredModel], reference: Runner | None, batches: list[Inputs], store: Store
) -> tuple[list[dict[str, Stream]], Stream | None]:
    """Every model takes each block in turn, so that the reference's states serve them all."""
    ours = [subject.start(batches, store) for subject in subjects]
    theirs = Stream(reference, States(store, reference.embed(batches))) if reference else None
    their_depth = reference.source.architecture.layers if reference else 0
    depth = max(their_depth, *(subject.model.source.architecture.layers for subject in subjects))
    for index in track(range(depth), "Running the layers"):
        if theirs and index < their_depth:
            theirs.advance(read_float_block(theirs.runner.source, index))
        for subject, streams in zip(subjects, ours, strict=True):
            subject.advance(streams, index, theirs)
    return ours, theirs
