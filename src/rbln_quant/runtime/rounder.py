"""A stored weight on the output's grid, without data: carried over, moved by value, or rounded."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from ..formats.decode import decoder_for, tiles
from ..formats.reader import finite, not_finite
from ..quant.formats import Grid
from ..quant.rounding import (
    move_to_fp8,
    round_blocks,
    round_groups_clipped,
    round_groups_searched,
    round_rows,
    round_rows_clipped,
    round_rows_searched,
    scale_for,
)
from ..quant.weight import QuantizedWeight, dense, widen
from ..results import CARRIED, RESCALED, Treatment, significant
from .weights import StoredWeight


class Rounder:
    """Gives the output's codes a few rows at a time, to any thread."""

    def __init__(
        self, weight: StoredWeight, grid: Grid, treatment: Treatment, *, search: bool = False, outer: float = 1.0
    ) -> None:
        """`search` is for floats with a scale per row, and `outer` for a format with group scales."""
        self._outer = outer
        self._weight = weight
        self._grid = grid
        self._treatment = treatment
        self._search = search
        self._decoder = decoder_for(weight.folder, weight.linear)
        self.tiles = tiles(weight.linear.shape, math.lcm(16, grid.block_size[0] if grid.block_size else 1))
        self._peak = self._shared_peak() if grid.per_tensor and treatment != CARRIED else None

    def _unrounded(self, rows: range) -> Tensor | QuantizedWeight:
        stored, gain = self._decoder.rows(rows), self._weight.column_gain
        return stored if gain is None else dense(stored) * gain

    def _shared_peak(self) -> Tensor:
        """Where all rows get one new scale: the largest magnitude, among the codes if they are moved by value."""
        peaks = []
        for part in map(self._unrounded, self.tiles):
            if self._treatment == RESCALED and isinstance(part, QuantizedWeight):
                peaks.append(widen(part.codes).abs().max())
            else:
                peaks.append(dense(part).abs().max())
        return torch.stack(peaks).max()

    def _carried(self, stored: QuantizedWeight) -> QuantizedWeight:
        codes = finite(stored.codes, self._decoder.storage.codes.tensor)
        if self._grid.block_size is None:
            return QuantizedWeight(codes, stored.scale)
        size = self._grid.block_size[1]
        groups = torch.arange(0, codes.shape[1], size) // stored.group_size
        return QuantizedWeight(codes, stored.scale[:, groups], size, outer=stored.outer)

    def _rounded(self, stored: Tensor | QuantizedWeight, height: int) -> tuple[QuantizedWeight, Tensor]:
        format = self._grid.format
        if format.group_scales:
            weight, sums = round_groups_searched(dense(stored), format, self._outer)
        elif self._grid.group_size and format.clipping:
            weight, sums = round_groups_clipped(stored, format, self._grid.group_size)
        elif self._grid.block_size:
            weight, sums = round_blocks(stored, format, self._grid.block_size)
        elif isinstance(stored, QuantizedWeight) and self._treatment == RESCALED:
            weight, sums = move_to_fp8(stored, self._peak)
        elif format.clipping:
            weight, sums = round_rows_clipped(stored, format)
        elif self._search:
            weight, sums = round_rows_searched(stored, format)
        else:
            scale = None if self._peak is None else scale_for(self._peak, format).expand(height, 1)
            weight, sums = round_rows(stored, format, scale)
        if not weight.scale.isfinite().all() or (format.group_scales and not sums.isfinite().all()):
            raise not_finite(self._decoder.storage.codes.tensor)
        return weight, sums.sum(0)

    def rows(self, rows: range) -> tuple[QuantizedWeight, Tensor]:
        """The codes and scales of one of the tiles, and the sums of their squared errors and squared values."""
        stored = self._unrounded(rows)
        if isinstance(stored, QuantizedWeight) and self._treatment == CARRIED:
            weight, sums = self._carried(stored), torch.zeros(2, dtype=torch.float64)
        else:
            weight, sums = self._rounded(stored, len(rows))
        if self._weight.row_gain is not None:
            weight = replace(weight, scale=weight.scale * self._weight.row_gain[rows.start : rows.stop])
        return weight, sums

    def whole(self) -> tuple[QuantizedWeight, float]:
        """All the rows, and their relative error."""
        parts, sums = zip(*map(self.rows, self.tiles), strict=True)
        codes = torch.cat([part.codes for part in parts])
        scale = torch.cat([part.scale for part in parts])
        return replace(parts[0], codes=codes, scale=scale), relative_error(sums)


def relative_error(sums: Iterable[Tensor]) -> float:
    error, norm = torch.stack(list(sums)).sum(0).tolist()
    return significant((error / norm) ** 0.5) if norm else 0.0
