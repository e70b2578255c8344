"""A stored matrix with its LoRA merged in, a few rows at a time."""

from pathlib import Path

from torch import Tensor

from ..quant.weight import dense
from .decode import Decoder, adjusted_bias
from .describe import Linear
from .lora import Lora
from .reader import finite, read_floats


class MergingDecoder(Decoder):
    """Holds the two thin factors, and gives float32 rows."""

    def __init__(self, folder: Path, linear: Linear, lora: Lora) -> None:
        super().__init__(folder, linear)

        def by_row(values: Tensor) -> Tensor:
            """Splitting, reordering and scaling the update's rows equals doing so after the merge."""
            return adjusted_bias(values[linear.rows.start : linear.rows.stop], linear.adjustment)

        a, b = read_floats(folder, lora.a), read_floats(folder, lora.b)
        up, down = (a.T, b.T) if lora.transposed else (b, a)
        self._lora = lora
        self._up = by_row(up) * lora.scaling  # [out, rank]
        self._down = down  # [rank, in]
        self._magnitude = by_row(read_floats(folder, lora.magnitude))[:, None] if lora.magnitude else None

    def rows(self, rows: range) -> Tensor:
        base = finite(dense(super().rows(rows)), self.storage.codes.tensor)
        merged = base + self._up[rows.start : rows.stop] @ self._down
        if self._magnitude is not None:
            merged *= self._magnitude[rows.start : rows.stop] / merged.norm(dim=1, keepdim=True)
        return finite(merged, self._lora.b)


def decoder_for(folder: Path, linear: Linear) -> Decoder:
    return MergingDecoder(folder, linear, linear.lora) if linear.lora else Decoder(folder, linear)


def merged_bias(folder: Path, linear: Linear, bias: Tensor) -> Tensor:
    if linear.lora and linear.lora.bias:
        bias = bias + linear.lora.scaling * read_floats(folder, linear.lora.bias)
    return adjusted_bias(bias, linear.adjustment)
