"""One decoder block on its way through the pipeline, and the folds that leave its function as it is."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..families import Architecture, BlockSpec, Feed, Role
from ..quant.matmul import product
from ..results import Range
from ..scheme import FLOAT, Grid, Treatment
from .rounder import Rounder
from .weights import StoredWeight, Weight, floats, scale_rows


@dataclass
class Projection:
    """A linear of the block: its weight as it now stands, and what the steps have found."""

    weight: Weight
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
    grid: Grid | None = None  # of the projections that do not stay in float
    kv_scales: tuple[float, float] | None = None
    kv_ranges: dict[str, Range] = field(default_factory=dict)  # what calibration saw
    # Routed experts that are still on disk stand for output_map @ down, and gate or up @ input_map.T.
    expert_input_map: Tensor | None = None
    expert_output_map: Tensor | None = None

    @property
    def spec(self) -> BlockSpec:
        return self.architecture.blocks[self.index]

    def full_name(self, name: str) -> str:
        return self.architecture.names.in_block(self.index, name)

    def floats(self, name: str) -> Tensor:
        weight = self.projections[name].weight
        values = floats(weight)
        if name not in self.spec.routed or not isinstance(weight, StoredWeight):
            return values
        if self.spec.linears[name].role != Role.DOWN:
            mapping = self.expert_input_map
            return values if mapping is None else product(values.to(mapping.device), mapping)
        mapping = self.expert_output_map
        return values if mapping is None else product(mapping, values.to(mapping.device).T)

    def map_expert_inputs(self, mapping: Tensor) -> None:
        """Give the gates and the routed experts the weights `weight @ mapping.T`, without reading the experts."""
        assert self.spec.experts
        for name in self.spec.experts.gates:
            self.projections[name].weight = product(self.floats(name).to(mapping.device), mapping)
        earlier = self.expert_input_map
        self.expert_input_map = mapping if earlier is None else mapping.to(earlier.device) @ earlier

    def round(self, *, search: bool = False) -> None:
        """Bring into memory the codes that need no data."""
        for projection in self.projections.values():
            if self.grid and projection.treatment != FLOAT and isinstance(projection.weight, StoredWeight):
                rounder = Rounder(projection.weight, self.grid, projection.treatment, search=search)
                projection.weight, projection.error = rounder.whole()

    def scale_input(self, feed: Feed, gain: Tensor | float) -> None:
        """Multiply the input of the feed's readers by `gain`, one number or one per channel, at its source."""
        gain = torch.as_tensor(gain).cpu()
        if feed.through == "norm":
            offset, name = self.architecture.spec.norm_offset, f"{feed.source}.weight"
            self.vectors[name] = (self.vectors[name] + offset) * gain - offset
            self._scale_bias(feed.source, gain)
            if self.spec.experts and feed.source == self.spec.experts.norm:  # its other readers keep their function
                self.map_expert_inputs(torch.diag(1 / gain.expand(self.architecture.hidden)))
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

    def rescale(self, feed: Feed, gain: Tensor) -> None:
        """Multiply the input's channels by `gain` and divide the readers' columns by it: the same function."""
        self.scale_input(feed, gain)
        for name in feed.all_readers:
            self.projections[name].weight = self.floats(name) / gain

    def fold_input_scale(self, feed: Feed) -> None:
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
