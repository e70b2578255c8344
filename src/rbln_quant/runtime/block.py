"""One decoder block on its way through the pipeline: how it is read, and the folds that leave its function as it is."""

from collections.abc import Iterable, Set
from dataclasses import dataclass, field, replace
from functools import cache, partial

import torch
from torch import Tensor

from ..families import Architecture, BlockSpec, InputGroup
from ..formats import scales
from ..formats.decode import decoder_for, merged_bias
from ..formats.describe import Source
from ..formats.reader import read_floats
from ..output.layout import Output
from ..planning import Plan
from ..quant.formats import Grid
from ..quant.matmul import product
from ..quant.rounding import outer_scale_for
from ..quant.weight import QuantizedWeight
from ..results import CARRIED, FLOAT, Range, Treatment
from .pool import tile_pool
from .rounder import Rounder
from .weights import SpilledWeight, StoredWeight, Weight, floats, scale_rows, stored_weight


@dataclass
class Projection:
    """A linear of the block: its weight as it now stands, and what the steps have found."""

    weight: Weight
    grid: Grid | None = None  # None if it stays in float
    treatment: Treatment = FLOAT
    input_scale: float | None = None
    input_range: Range | None = None  # what calibration saw
    folded_input_scale: float | None = None
    error: float = 0.0
    damping: float | None = None  # if the solver needed more than was planned
    tokens: int | None = None  # that calibration routed to its expert


@dataclass(kw_only=True)
class Block:
    index: int
    architecture: Architecture
    projections: dict[str, Projection]  # routers among them, in float
    vectors: dict[str, Tensor]  # norm weights and biases, float32
    kv_scales: tuple[float, float] | None = None
    kv_ranges: dict[str, Range] = field(default_factory=dict)  # what calibration saw
    _peaks: dict[str, float] = field(default_factory=dict)

    @property
    def spec(self) -> BlockSpec:
        return self.architecture.blocks[self.index]

    def full_name(self, name: str) -> str:
        return self.architecture.names.in_block(self.index, name)

    def floats(self, name: str) -> Tensor:
        return floats(self.projections[name].weight)

    def map_inputs(self, names: Iterable[str], mapping: Tensor) -> None:
        """Give these linears the weights `weight @ mapping.T`. Routed experts stay on disk until each is needed."""
        composed = cache(lambda earlier: mapping if earlier is None else mapping.to(earlier.device) @ earlier)
        for name in names:
            projection = self.projections[name]
            if name in self.spec.routed and isinstance(projection.weight, StoredWeight):
                projection.weight = replace(projection.weight, input_map=composed(projection.weight.input_map))
            else:
                projection.weight = product(self.floats(name).to(mapping.device), mapping)

    def map_outputs(self, names: Iterable[str], mapping: Tensor) -> None:
        """Likewise `mapping @ weight`, with the bias. It is done at most once."""
        for name in names:
            projection, bias = self.projections[name], f"{name}.bias"
            if name in self.spec.routed and isinstance(projection.weight, StoredWeight):
                projection.weight = replace(projection.weight, output_map=mapping)
            else:
                projection.weight = product(mapping, self.floats(name).to(mapping.device).T)
            if bias in self.vectors:
                self.vectors[bias] = mapping.cpu() @ self.vectors[bias]

    def _peak(self, name: str) -> float:
        if name not in self._peaks:
            weight = self.projections[name].weight
            assert isinstance(weight, StoredWeight)
            gain = 1.0 if weight.column_gain is None else float(weight.column_gain.abs().max())
            self._peaks[name] = decoder_for(weight.folder, weight.linear).peak() * gain
        return self._peaks[name]

    def rounder(self, name: str, *, search: bool = False) -> Rounder:
        projection, outer = self.projections[name], 1.0
        assert projection.grid and isinstance(projection.weight, StoredWeight)
        scales, experts = projection.grid.format.group_scales, self.spec.experts
        if experts and scales and scales.has_outer and projection.treatment != CARRIED:
            gate, up, down = experts.routed[experts.numbers[name]]
            sharing = [down] if name == down else [gate, up]  # vLLM on a GPU takes the gate's for both
            outer = outer_scale_for(max(map(self._peak, sharing)), projection.grid.format)
        return Rounder(projection.weight, projection.grid, projection.treatment, search=search, outer=outer)

    def codes(self, name: str, *, search: bool = False) -> QuantizedWeight:
        """A projection's final ones. Those that need no data are rounded now, and not kept."""
        projection = self.projections[name]
        if isinstance(projection.weight, SpilledWeight):
            return projection.weight.take()
        if isinstance(projection.weight, QuantizedWeight):
            return projection.weight
        weight, projection.error = self.rounder(name, search=search).whole()
        return weight

    def round(self, *, search: bool = False) -> None:
        """Bring into memory the codes that need no data, but for those of routed experts."""
        names = [name for name, each in self.projections.items() if each.grid and name not in self.spec.routed]
        with tile_pool() as pool:
            for name, codes in zip(names, pool.map(partial(self.codes, search=search), names), strict=True):
                self.projections[name].weight = codes

    def bias(self, name: str) -> Tensor | None:
        experts = self.spec.experts
        if not (experts and experts.biases and name in experts.numbers):
            return self.vectors.get(f"{name}.bias")
        entries, exits = (self.vectors[stack][experts.numbers[name]] for stack in experts.biases)
        gate, up = entries.view(-1, 2).T if experts.interleaved else entries.chunk(2)
        return (gate, up, exits)[experts.routed[experts.numbers[name]].index(name)]

    def scale_input(self, feed: InputGroup, gain: Tensor | float) -> None:
        """Multiply the input of the feed's readers by `gain`, one number or one per channel, at its source."""
        gain = torch.as_tensor(gain).cpu()
        if feed.through == "norm":
            offset, name = self.architecture.spec.norm_offset, f"{feed.source}.weight"
            self.vectors[name] = (self.vectors[name] + offset) * gain - offset
            self._scale_bias(feed.source, gain)
            if feed.bystanders:  # which keep their function
                self.map_inputs(feed.bystanders, torch.diag(1 / gain.expand(self.architecture.hidden)))
            return
        attention = self.spec.attention
        if feed.through == "values" and attention:
            if gain.ndim:  # the query heads that share a value head have the same gains
                gain = gain.view(attention.kv_heads, -1, attention.head_dim)[:, 0].flatten()
            elif self.kv_scales:
                self.kv_scales = (self.kv_scales[0], self.kv_scales[1] * float(gain))
        source = self.projections[feed.source]
        source.weight = scale_rows(source.weight, gain)
        self._scale_bias(feed.source, gain)

    def _scale_bias(self, module: str, gain: Tensor) -> None:
        bias = f"{module}.bias"
        if bias in self.vectors:
            self.vectors[bias] = self.vectors[bias] * gain

    def rescale(self, feed: InputGroup, gain: Tensor) -> None:
        """Multiply the input's channels by `gain` and divide the readers' columns by it: the same function."""
        self.scale_input(feed, gain)
        for name in feed.all_readers:
            self.projections[name].weight = self.floats(name) / gain

    def fold_input_scale(self, feed: InputGroup) -> None:
        """Divide the input by its scale at the source and multiply the weight scales by it: the same codes."""
        readers = [self.projections[name] for name in feed.readers]
        scale = max(reader.input_scale or 1.0 for reader in readers)
        if scale == 1:
            return
        self.scale_input(feed, 1 / scale)
        for reader in readers:
            reader.weight = scale_rows(reader.weight, scale)
            reader.input_scale = 1.0
            reader.folded_input_scale = scale
        for name in feed.float_readers:
            self.projections[name].weight = scale_rows(self.projections[name].weight, scale)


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
