"""One decoder layer on its way through the pipeline. Weights stay on disk until a step asks for their rows."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..families import Architecture, Feed, V, layer_prefix
from ..formats import scales
from ..formats.decode import Decoder, tiles
from ..formats.describe import Linear, Source
from ..formats.reader import finite, not_finite, read_floats
from ..planning import Plan
from ..planning.weights import CARRIED, FLOAT, RESCALED, Grid
from ..quant.rounding import move_to_fp8, round_rows, round_rows_clipped, scale_for
from ..quant.weight import QuantizedWeight, dense, widen


class Projection:
    """A matrix of the source, and how its rows become the output's."""

    def __init__(self, folder: Path, linear: Linear, treatment: str = FLOAT, grid: Grid | None = None) -> None:
        self._folder, self._linear, self.shape = folder, linear, linear.shape
        self.treatment, self.grid = treatment, grid
        self.column_gain = read_floats(folder, linear.pre_scale) if linear.pre_scale else None  # before rounding
        self.row_gain: Tensor | None = None  # [out, 1]; after rounding, so only the scales change
        self.input_scale: float | None = None
        self.held: QuantizedWeight | None = None  # the output's codes, once they are in memory
        self._values: Tensor | None = None
        self.record: dict[str, Any] = {}  # for the manifest

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self._folder, self._linear)

    def prepare(self) -> None:
        """Do the work that all rows share, before threads ask for them."""
        if not self.held:
            _ = self.decoder, self._shared_peak

    def release(self) -> None:
        self.__dict__.pop("decoder", None)

    def scale_rows(self, gain: Tensor | float) -> None:
        gain = torch.as_tensor(gain).cpu().reshape(-1, 1).expand(self.shape[0], 1)
        self.row_gain = gain if self.row_gain is None else self.row_gain * gain

    def floats(self, rows: range | None = None) -> Tensor:
        """The values before rounding, with any gains."""
        part = slice(None) if rows is None else slice(rows.start, rows.stop)
        values = self.decoder.floats(rows) if self._values is None else self._values[part]
        values = values if self.column_gain is None else values * self.column_gain.to(values.device)
        return values if self.row_gain is None else values * self.row_gain[part].to(values.device)

    def set_floats(self, values: Tensor) -> None:
        """Replace the source's values by transformed ones, which include every gain so far."""
        self._values, self.column_gain, self.row_gain = values, None, None
        self.release()

    def _unrounded(self, rows: range) -> Tensor | QuantizedWeight:
        stored = self.decoder.rows(rows)
        return stored if self.column_gain is None else dense(stored) * self.column_gain

    @cached_property
    def _shared_peak(self) -> Tensor | None:
        """Where all rows get one new scale: the largest magnitude, among the codes if they are moved by value."""
        if not (self.grid and self.grid.per_tensor) or self.treatment == CARRIED:
            return None
        parts = map(self._unrounded, tiles(self.shape))
        by_code = self.treatment == RESCALED
        values = (widen(p.codes) if by_code and isinstance(p, QuantizedWeight) else dense(p) for p in parts)
        return torch.stack([part.abs().max() for part in values]).max()

    def _encode(self, rows: range) -> tuple[QuantizedWeight, Tensor | None]:
        assert self.grid
        stored, number, tensor = self._unrounded(rows), self.grid.dtype, self.decoder.storage.codes.tensor
        peak = self._shared_peak
        if isinstance(stored, QuantizedWeight) and self.treatment == CARRIED:
            size = self.grid.block_size[1] if self.grid.block_size else 0
            groups = torch.arange(0, self.shape[1], size) // stored.group_size if size else slice(None)
            return QuantizedWeight(finite(stored.codes, tensor), stored.scale[:, groups], size), None
        if isinstance(stored, QuantizedWeight) and self.treatment == RESCALED:
            weight, sums = move_to_fp8(stored, peak)
        elif number == "int4":
            weight, sums = round_rows_clipped(stored, number)
        else:
            scale = None if peak is None else scale_for(peak, number).expand(len(rows), 1)
            weight, sums = round_rows(stored, number, scale)
        if not weight.scale.isfinite().all():
            raise not_finite(tensor)
        return weight, sums.sum(0)

    def encoded(self, rows: range) -> tuple[QuantizedWeight, Tensor | None]:
        """The output's codes and scales for some rows, with their squared error and norm if they were just rounded."""
        weight, sums = (self.held.rows(rows.start, rows.stop), None) if self.held else self._encode(rows)
        if self.row_gain is not None:
            weight = replace(weight, scale=weight.scale * self.row_gain[rows.start : rows.stop])
        return weight, sums

    def note_error(self, sums: list[Tensor | None]) -> None:
        error, norm = sum((part for part in sums if part is not None), torch.zeros(2, dtype=torch.float64)).tolist()
        self.record.setdefault("error", significant((error / norm) ** 0.5) if norm else 0.0)

    def hold(self, weight: QuantizedWeight | None = None) -> QuantizedWeight:
        """Keep the output's codes in memory: the given ones, or else the planned ones."""
        if weight is None:
            parts, sums = zip(*map(self.encoded, tiles(self.shape)), strict=True)
            self.note_error(list(sums))
            codes, scale = torch.cat([part.codes for part in parts]), torch.cat([part.scale for part in parts])
            weight = QuantizedWeight(codes, scale, parts[0].group_size)
        self.held, self.row_gain, self._values = weight, None, None
        self.release()
        return weight


def significant(value: float) -> float:
    return float(f"{value:.4g}")


@dataclass
class Layer:
    index: int
    architecture: Architecture
    projections: dict[str, Projection]
    vectors: dict[str, Tensor]  # norm weights and biases, float32
    kv_scales: list[float] | None = None
    kv_record: dict[str, Any] = field(default_factory=dict)  # for the manifest

    def scale_input(self, feed: Feed, gain: Tensor | float) -> None:
        """Multiply the input of the feed's readers by `gain`, one number or one per channel, at its source."""
        gain = torch.as_tensor(gain).cpu()
        if feed.from_norm:
            offset, name = self.architecture.family.norm_offset, f"{feed.source}.weight"
            self.vectors[name] = (self.vectors[name] + offset) * gain - offset
            return
        if feed.source == V and gain.ndim:  # the query heads that share a value head have the same gains
            gain = gain.view(self.architecture.kv_heads, -1, self.architecture.head_dim)[:, 0].flatten()
        elif feed.source == V and self.kv_scales:
            self.kv_scales[1] *= float(gain)
        self.projections[feed.source].scale_rows(gain)
        if (bias := f"{feed.source}.bias") in self.vectors:
            self.vectors[bias] = self.vectors[bias] * gain

    def rescale(self, feed: Feed, gain: Tensor) -> None:
        """Multiply the input's channels by `gain` and divide the readers' columns by it: the same function."""
        self.scale_input(feed, gain)
        for name in feed.readers:
            self.projections[name].set_floats(self.projections[name].floats() / gain)

    def fold_input_scale(self, feed: Feed) -> None:
        """Divide the input by its scale at the source and multiply the weight scales by it: the same codes."""
        readers = [self.projections[name] for name in feed.readers]
        scale = max(reader.input_scale or 1.0 for reader in readers)
        if scale == 1:
            return
        self.scale_input(feed, 1 / scale)
        for reader in readers:
            reader.scale_rows(scale)
            reader.input_scale = 1.0
            reader.record["folded_input_scale"] = scale


def read_float_layer(source: Source, index: int) -> Layer:
    """The layer as the source means it, in float."""
    folder, stored = source.checkpoint.folder.path, source.layers[index]
    projections = {name: Projection(folder, linear) for name, linear in (stored.projections | stored.routers).items()}
    vectors = {name: read_floats(folder, tensor) for name, tensor in stored.vectors.items()}
    return Layer(index, source.architecture, projections, vectors)


def read_layer(plan: Plan, index: int) -> Layer:
    """The layer with the plan's treatments, the scales that carry over, and its pre-scales folded where planned."""
    source, prefix = plan.source, layer_prefix(index)
    layer = read_float_layer(source, index)
    for name, linear in source.layers[index].projections.items():
        projection = layer.projections[name]
        projection.treatment, projection.grid = plan.treatments[prefix + name], plan.grid
        projection.record = {"source": str(linear.storage), "treatment": projection.treatment}
        if plan.scheme.static_activations and not plan.measures_inputs:
            projection.input_scale = scales.input_scale(source.checkpoint, linear)
    if plan.scheme.kv_caches == "fp8" and not plan.measures_kv:
        layer.kv_scales = list(scales.kv_scales(source, index))
    for feed in source.architecture.feeds:
        gain = layer.projections[feed.readers[0]].column_gain
        if gain is not None and prefix + feed.readers[0] not in plan.multiplied:
            layer.scale_input(feed, gain)
            for name in feed.readers:
                layer.projections[name].column_gain = None
    return layer


def read_table(source: Source, name: str) -> Projection:
    """The embedding or the head."""
    return Projection(source.checkpoint.folder.path, source.tables[name])
