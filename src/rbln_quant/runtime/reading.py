"""Read one block of a float model, of an output, or of a source that is about to be quantized."""

from collections.abc import Set
from dataclasses import replace

import torch
from torch import Tensor

from ..formats import scales
from ..formats.describe import Source
from ..formats.merging import merged_bias
from ..formats.output import Output
from ..formats.reader import read_floats
from ..planning import Plan
from .block import Block, Projection
from .weights import StoredWeight, stored_weight


def read_final_norm(source: Source) -> Tensor:
    return read_floats(source.checkpoint.folder.path, source.final_norm)


def read_float_block(source: Source, index: int) -> Block:
    stored = source.blocks[index]
    vectors = {name: read_floats(source.checkpoint.folder.path, tensor) for name, tensor in stored.vectors.items()}
    for name in source.architecture.zero_biases:
        vectors[name] = torch.zeros(source.architecture.blocks[index].vectors[name])
    projections = {}
    for name, linear in stored.linears.items():
        projections[name] = Projection(stored_weight(source, linear))
        if f"{name}.bias" in vectors:
            vectors[f"{name}.bias"] = merged_bias(source.checkpoint.folder.path, linear, vectors[f"{name}.bias"])
    return Block(index=index, architecture=source.architecture, projections=projections, vectors=vectors)


def _read(output: Output, index: int, *, input_scales: bool, cache_scales: bool) -> Block:
    source = output.source
    block = read_float_block(source, index)
    for name in block.spec.projections:
        projection = block.projections[name]
        projection.treatment = output.treatments[block.full_name(name)]
        projection.grid = output.grids.get(block.full_name(name))
        if input_scales and projection.grid:
            projection.input_scale = scales.input_scale(source.checkpoint, source.blocks[index].linears[name])
    if cache_scales and block.spec.attention:
        block.kv_scales = scales.kv_scales(source, index)
    return block


def read_written_block(output: Output, index: int) -> Block:
    scheme = output.scheme
    return _read(output, index, input_scales=scheme.static_activations, cache_scales=scheme.quantizes_cache)


def read_planned_block(plan: Plan, index: int) -> Block:
    """With the plan's treatments, the scales that carry over, and its pre-scales folded where planned."""
    block = _read(
        plan.output,
        index,
        input_scales=plan.method.carry_input_scales,
        cache_scales=plan.method.carry_cache_scales,
    )
    _fold_pre_scales(block, plan.multiplied)
    return block


def _fold_pre_scales(block: Block, multiplied: Set[str]) -> None:
    for feed in block.spec.feeds:
        if block.full_name(feed.readers[0]) in multiplied:
            continue
        gain = None  # the planner has checked that the readers agree on it
        for name in feed.readers:
            reader = block.projections[name]
            if isinstance(reader.weight, StoredWeight) and reader.weight.column_gain is not None:
                gain = reader.weight.column_gain
                reader.weight = replace(reader.weight, column_gain=None)
        if gain is not None:
            block.scale_input(feed, gain)
