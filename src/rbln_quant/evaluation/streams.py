"""Take the scored text through the blocks: once for the reference, and once for each kind of rounding."""

import math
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
from ..runtime.attention import CAPPED
from ..runtime.block import Block
from ..runtime.loading import Runnable
from ..runtime.reading import read_float_block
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
        for batch, hidden in enumerate(self.states):
            self.states[batch] = self.runner.run(module, block.index, hidden, batch)


@dataclass(frozen=True)
class Streams:
    # By kind of rounding. Each has its own kind and those before it, so the last is the whole checkpoint.
    parts: dict[str, Stream]
    reference: Stream | None
    layers: list[LayerError]

    @property
    def whole(self) -> Stream:
        return list(self.parts.values())[-1]


def added(totals: dict[str, float]) -> dict[str, float]:
    """What each kind of rounding adds to those before it."""
    steps = pairwise([0.0, *totals.values()])
    return {part: significant(total - before) for part, (before, total) in zip(totals, steps, strict=True)}


def _kinds_of_rounding(model: Runnable) -> list[str]:
    kinds = ["weights"]
    if model.scheme and model.scheme.activations != "fp16":
        kinds.append("activations")
    if model.kv_cache == "fp8":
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


def _distance(stream: Stream, reference: Stream, rotation: Tensor | None) -> float:
    """Each token's relative error, averaged, so that a few tokens with huge activations do not decide it."""
    errors = []
    for ours, theirs in zip(stream.states, reference.states, strict=True):
        if rotation is not None:
            ours = product(ours, rotation.to(ours.device))
        errors.append(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-20)).flatten())
    return significant(float(torch.cat(errors).mean()))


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


def run_streams(model: Runnable, reference: Source | None, *, batches: list[Inputs], store: Store) -> Streams:
    """`reference` runs in float32 with its weights decoded exactly, and no activation or KV rounding."""
    source, runner = model.source, Runner(model.source, store.device)
    first, *others = _kinds_of_rounding(model)
    parts = {first: Stream(runner, States(store, runner.embed(batches)))}
    parts |= {kind: Stream(runner, States(store, parts[first].states)) for kind in others}
    theirs, their_depth, alike, rotation = None, 0, False, None
    if reference:
        their_runner, their_depth = Runner(reference, store.device, CAPPED), len(reference.blocks)
        theirs = Stream(their_runner, States(store, their_runner.embed(batches)))
        alike = their_depth == len(source.blocks) and reference.architecture.hidden == source.architecture.hidden
        rotation = _rotation_back(source, reference) if alike else None

    layers = []
    for index in track(range(max(len(source.blocks), their_depth)), "Evaluating"):
        if reference and theirs and index < their_depth:
            theirs.advance(read_float_block(reference, index))
        if index < len(source.blocks):
            _advance_parts(parts, model.block(index), dynamic=model.dynamic)
        if theirs and alike:
            errors = {kind: _distance(stream, theirs, rotation) for kind, stream in parts.items()}
            layers.append(LayerError(layer=index, error=list(errors.values())[-1], error_by_source=added(errors)))
    return Streams(parts, theirs, layers)
