"""A stored matrix with its LoRA merged in, a few rows at a time."""

from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from ..quant.weight import dense
from .decode import Decoder, adjusted_bias, tiles
from .describe import Linear
from .files import Stamp, stamp
from .header import TensorInfo
from .lora import Lora, TrainedRows
from .reader import finite, read_floats


@lru_cache(maxsize=2)
def _shared_factor(folder: Path, tensor: TensorInfo, seen: Stamp | None) -> Tensor:
    """Every expert of a block has some columns of it."""
    return read_floats(folder, tensor)


class MergingDecoder(Decoder):
    """Holds the two thin factors, and gives float32 rows."""

    def __init__(self, folder: Path, linear: Linear, lora: Lora) -> None:
        super().__init__(folder, linear)

        def by_row(values: Tensor) -> Tensor:
            """Splitting, reordering and scaling the update's rows equals doing so after the merge."""
            return adjusted_bias(values[lora.first_row :][linear.rows.start : linear.rows.stop], linear.adjustment)

        a = read_floats(folder, lora.a)
        b = _shared_factor(folder, lora.b, stamp(folder / lora.b.file))[:, lora.expert :: lora.experts]
        up, down = (a.T, b.T) if lora.transposed else (b, a)
        self._lora = lora
        self._up = by_row(up) * lora.scaling  # [out, rank]
        self._down = down  # [rank, in]
        self._row_lengths = self._column_gains = None
        if lora.magnitude and lora.transposed:
            squares = torch.stack([self._merged(rows).square().sum(0) for rows in tiles(self.shape)]).sum(0)
            self._column_gains = read_floats(folder, lora.magnitude) * linear.adjustment.gain / squares.sqrt()
        elif lora.magnitude:
            self._row_lengths = by_row(read_floats(folder, lora.magnitude))[:, None]

    def _merged(self, rows: range) -> Tensor:
        base = finite(dense(super().rows(rows)), self.storage.codes.tensor)
        return base + self._up[rows.start : rows.stop] @ self._down

    def rows(self, rows: range) -> Tensor:
        merged = self._merged(rows)
        if self._row_lengths is not None:
            merged *= self._row_lengths[rows.start : rows.stop] / merged.norm(dim=1, keepdim=True)
        if self._column_gains is not None:
            merged *= self._column_gains
        return finite(merged, self._lora.b)


class ReplacingDecoder(Decoder):
    def __init__(self, folder: Path, linear: Linear, trained: TrainedRows) -> None:
        super().__init__(folder, linear)
        self._tokens = torch.tensor(trained.tokens, dtype=torch.long)
        self._values = read_floats(folder, trained.values) * linear.adjustment.gain

    def rows(self, rows: range) -> Tensor:
        inside = (self._tokens >= rows.start) & (self._tokens < rows.stop)
        return dense(super().rows(rows)).index_copy(0, self._tokens[inside] - rows.start, self._values[inside])


def decoder_for(folder: Path, linear: Linear) -> Decoder:
    if isinstance(linear.lora, TrainedRows):
        return ReplacingDecoder(folder, linear, linear.lora)
    return MergingDecoder(folder, linear, linear.lora) if linear.lora else Decoder(folder, linear)


def merged_bias(folder: Path, linear: Linear, bias: Tensor) -> Tensor:
    if isinstance(linear.lora, Lora) and linear.lora.bias:
        bias = bias + linear.lora.scaling * read_floats(folder, linear.lora.bias)
    return adjusted_bias(bias, linear.adjustment)
