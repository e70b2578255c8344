"""A matrix in one of its states: still in the source, as floats, as codes, or as codes that wait in a file."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load, save
from torch import Tensor

from ..formats.decode import decoder_for
from ..formats.describe import Linear, Source
from ..formats.reader import read_floats
from ..quant.matmul import product
from ..quant.weight import QuantizedWeight, dense


@dataclass(frozen=True)
class StoredWeight:
    """A matrix of the source, and the gains that it is due."""

    folder: Path
    linear: Linear
    column_gain: Tensor | None = None  # [in]; applied before rounding
    row_gain: Tensor | None = None  # [out, 1]; applied after rounding, so only the scales change
    # Changes of basis that are due: the weight stands for output_map @ weight @ input_map.T.
    input_map: Tensor | None = None
    output_map: Tensor | None = None

    @property
    def is_mapped(self) -> bool:
        return self.input_map is not None or self.output_map is not None


@dataclass(frozen=True)
class SpilledWeight:
    """An expert's fitted codes, in a file from the rank that fitted it to the one that writes it."""

    path: Path

    def save(self, weight: QuantizedWeight) -> None:
        self.path.parent.mkdir(exist_ok=True)
        facts = {"group_size": torch.tensor(weight.group_size), "outer": torch.tensor(weight.outer)}
        self.path.write_bytes(save({"codes": weight.codes.contiguous(), "scale": weight.scale.contiguous(), **facts}))

    def take(self) -> QuantizedWeight:
        parts = load(self.path.read_bytes())
        self.path.unlink()
        return QuantizedWeight(parts["codes"], parts["scale"], int(parts["group_size"]), outer=float(parts["outer"]))


Weight = StoredWeight | Tensor | QuantizedWeight | SpilledWeight


def stored_weight(source: Source, linear: Linear) -> StoredWeight:
    folder = source.checkpoint.folder.path
    return StoredWeight(folder, linear, read_floats(folder, linear.pre_scale) if linear.pre_scale else None)


class RowReader:
    """Reads a stored weight a few rows at a time, from any thread. It holds the scales, and packed codes if need be."""

    def __init__(self, weight: StoredWeight) -> None:
        self._weight = weight
        self.decoder = decoder_for(weight.folder, weight.linear)
        self.shape = weight.linear.shape

    def floats(self, rows: range | None = None) -> Tensor:
        """The rows, or the whole matrix, with the gains."""
        values, weight = self.decoder.floats(rows), self._weight
        if weight.column_gain is not None:
            values = values * weight.column_gain
        if weight.row_gain is not None:
            values = values * (weight.row_gain if rows is None else weight.row_gain[rows.start : rows.stop])
        return values


def table_reader(source: Source, name: str) -> RowReader:
    """For the embedding or the head."""
    return RowReader(stored_weight(source, source.tables[name]))


def floats(weight: Weight) -> Tensor:
    assert not isinstance(weight, SpilledWeight)
    if not isinstance(weight, StoredWeight):
        return dense(weight)
    values = RowReader(weight).floats()
    if weight.input_map is not None:
        values = product(values.to(weight.input_map.device), weight.input_map)
    if weight.output_map is not None:
        values = product(weight.output_map, values.to(weight.output_map.device).T)
    return values


def scale_rows(weight: Weight, gain: Tensor | float) -> Weight:
    """The weight times one gain, or times one for each row. Codes stay as they are."""
    gains = torch.as_tensor(gain).cpu().reshape(-1, 1)
    if isinstance(weight, QuantizedWeight):
        return replace(weight, scale=weight.scale * gains)
    if isinstance(weight, Tensor):
        return weight * gains.to(weight.device)
    assert isinstance(weight, StoredWeight)
    gains = gains.expand(weight.linear.shape[0], 1)
    return replace(weight, row_gain=gains if weight.row_gain is None else weight.row_gain * gains)
