"""A stored tensor's values, a few rows at a time: as codes and scales, or as floats with any LoRA merged in."""

import math
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from ..errors import RblnQuantError
from ..families import Adjustment
from ..quant.weight import QuantizedWeight, deinterleave, dense, unpack, unpack_e2m1, widen
from .describe import Linear, Source
from .files import Stamp, stamp
from .header import TensorInfo
from .lora import Lora, TrainedRows
from .reader import finite, read_floats, read_tensor
from .storage import Field, contradiction

TILE_VALUES = 1 << 21  # small enough for the processor's cache, large enough to hide Python's overhead


def tiles(shape: tuple[int, ...], multiple: int = 16) -> list[range]:
    """Row ranges that cover a matrix, each starting at a multiple of this many rows."""
    rows, columns = shape
    step = max(1, TILE_VALUES // columns // multiple) * multiple
    return [range(start, min(start + step, rows)) for start in range(0, rows, step)]


def _from_halves(rows: range, size: int) -> Tensor:
    """The stored row behind each of these, where runs of `size` interleaved rows are sorted into two halves."""
    wanted = torch.arange(rows.start, rows.stop)
    within = wanted % size
    return wanted - within + 2 * (within % (size // 2)) + within // (size // 2)


def adjusted_bias(bias: Tensor, adjustment: Adjustment) -> Tensor:
    if adjustment.interleaved_rows:
        bias = bias[_from_halves(range(len(bias)), adjustment.interleaved_rows)]
    return bias * adjustment.gain


class Decoder:
    """Holds one matrix's scales, checked. Codes are read when asked for, unless they are stored transposed."""

    def __init__(self, folder: Path, linear: Linear) -> None:
        self._folder = folder
        self._linear = linear
        self.shape = linear.shape
        self.storage = storage = linear.storage
        self._words = read_tensor(folder, storage.codes.tensor) if storage.codes.transposed else None
        self.outer_scale = 1.0
        self._scale = self._read_scale(storage.scale) if storage.scale else None
        self._zero = self._read_zero(storage.zero) if storage.zero else None
        self._group_index = self._read_group_index()
        if storage.recorded_shape and read_tensor(folder, storage.recorded_shape).tolist() != list(storage.shape):
            raise contradiction(storage.recorded_shape, f"the values {list(storage.shape)}")

    def _per_block(self, values: Tensor, field: Field) -> Tensor:
        return (values.T if field.transposed else values).reshape(self.storage.scale_shape).contiguous()

    def _read_scale(self, field: Field) -> Tensor:
        storage, stored = self.storage, read_tensor(self._folder, field.tensor)
        scale = widen(stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored)
        scale = finite(self._per_block(scale, field), field.tensor)
        if storage.scale_divides:
            if scale.min() <= 0:
                raise contradiction(field.tensor, "values above zero")
            scale = finite(1 / scale, field.tensor)
        if storage.outer_scale:
            outer = read_floats(self._folder, storage.outer_scale).reshape(())
            if outer <= 0:
                raise contradiction(storage.outer_scale, "a value above zero")
            scale = finite(scale / outer if storage.outer_divides else scale * outer, storage.outer_scale)
            self.outer_scale = float(1 / outer if storage.outer_divides else outer)
        if not scale.any() and self._codes(0, storage.shape[0]).view(torch.uint8).any():
            raise RblnQuantError(f"{field.tensor} is all zero, which would erase the weight. Export it again.")
        return scale

    def _read_zero(self, field: Field) -> Tensor | None:
        storage, stored = self.storage, read_tensor(self._folder, field.tensor)
        if field.minus_one:
            # GPTQModel and auto-round subtract from whole words, so a zero point of 0 borrows from its neighbour.
            stored = (stored.long() + sum(1 << shift for shift in range(0, 32, storage.bits))).int()
        if field.packed_along:
            zero = self._unpacked(stored, field)[: storage.shape[0]].float().contiguous()
        else:
            zero = finite(self._per_block(widen(stored), field), field.tensor)
        if not zero.any():
            return None
        if storage.symmetric:
            raise contradiction(field.tensor, "symmetric codes, with every zero point at the centre")
        return zero

    def _read_group_index(self) -> Tensor | None:
        storage = self.storage
        if storage.group_index is None:
            return None
        index = read_tensor(self._folder, storage.group_index).long()
        if torch.equal(index, torch.arange(storage.shape[1]) // storage.block_size[1]):
            return None
        if not storage.reordered:
            raise contradiction(storage.group_index, f"columns in order, in groups of {storage.block_size[1]}")
        if index.min() < 0 or index.max() >= storage.scale_shape[1]:
            raise contradiction(storage.group_index, f"groups from 0 to {storage.scale_shape[1] - 1}")
        return index

    def _unpacked(self, words: Tensor, field: Field) -> Tensor:
        """Stored words as [out, n] values, possibly padded at the ends."""
        words = words.T if field.transposed else words
        along_rows = field.packed_along == "out"
        values = unpack(words.T if along_rows else words, self.storage.bits, field.unsigned)
        values = deinterleave(values) if field.interleaved else values
        return values.T if along_rows else values

    def _codes(self, start: int, stop: int) -> Tensor:
        storage, field = self.storage, self.storage.codes
        sharing = 1
        if field.packed_along == "out":  # that many rows share a word
            sharing = field.tensor.size // field.tensor.count * 8 // storage.bits
        stored = range(start // sharing, math.ceil(stop / sharing))
        if self._words is None:
            codes = read_tensor(self._folder, field.tensor, stored)
        else:
            codes = self._words[:, stored.start : stored.stop]
        if storage.is_fp4:
            return unpack_e2m1(codes)
        if field.packed_along:
            codes = self._unpacked(codes, field)[start % sharing :][: stop - start, : storage.shape[1]].contiguous()
        elif field.transposed:
            codes = codes.T.contiguous()
        if storage.format and storage.format.is_coarse and not field.packed_along:
            low, high = storage.format.low, storage.format.high
            if codes.numpy().min() < low or codes.numpy().max() > high:
                raise contradiction(field.tensor, f"{storage.format} codes, from {low} to {high}")
        return codes

    def rows(self, rows: range) -> Tensor | QuantizedWeight:
        """Float rows as stored, or codes with their scales. Neither floats nor codes are yet known to be finite."""
        size, gain = self._linear.adjustment.interleaved_rows, self._linear.adjustment.gain
        if size:
            covering = range(rows.start // size * size, math.ceil(rows.stop / size) * size)
            stored = self._stored_rows(covering)[_from_halves(rows, size) - covering.start]
        else:
            stored = self._stored_rows(rows)
        if gain == 1:
            return stored
        if isinstance(stored, QuantizedWeight):
            return replace(stored, scale=stored.scale * gain)
        return stored.float() * gain

    def _stored_rows(self, rows: range) -> Tensor | QuantizedWeight:
        stored = self._linear.rows[rows.start : rows.stop]
        start, stop, step = stored.start, stored[-1] + 1, stored.step
        codes, (height, width) = self._codes(start, stop)[::step], self.storage.block_size
        if self._scale is None:
            return codes
        blocks = slice(start, stop, step) if height == 1 else torch.arange(start, stop, step) // height
        zero = None if self._zero is None else self._zero[blocks]
        return QuantizedWeight(codes, self._scale[blocks], width, zero, self._group_index, self.outer_scale)

    def peak(self) -> float:
        """No value is larger. The scales of plain fp8 tell, without a look at its codes."""
        storage, linear = self.storage, self._linear
        if storage.format and storage.is_fp8 and self._scale is not None and not linear.lora:
            return float(self._scale.abs().max()) * storage.format.high * linear.adjustment.gain
        parts = (self.rows(rows) for rows in tiles(self.shape))
        extremes = [torch.stack(torch.aminmax(part if isinstance(part, Tensor) else dense(part))) for part in parts]
        return float(finite(torch.cat(extremes).float(), storage.codes.tensor).abs().max())

    def floats(self, rows: range | None = None) -> Tensor:
        """The rows, or the whole matrix, as finite float32 values."""
        if rows is not None:
            return finite(dense(self.rows(rows)), self.storage.codes.tensor)
        whole = torch.empty(self.shape)
        for tile in tiles(self.shape):
            whole[tile.start : tile.stop] = self.floats(tile)
        return whole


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


def read_passed(source: Source, name: str, rows: range | None = None) -> Tensor:
    """In the dtype that `source.passed_through` gives."""
    folder, tensor = source.checkpoint.folder.path, source.passed_through[name]
    module, _, part = name.rpartition(".")
    linear = source.recomputed.get(module)
    if linear and part == "weight":
        values = decoder_for(folder, linear).floats(rows)
        return values * read_floats(folder, linear.pre_scale) if linear.pre_scale else values
    if linear and part == "bias" and (bias := source.stored_biases.get(module)):
        return merged_bias(folder, linear, read_floats(folder, bias))
    return read_tensor(folder, tensor, rows)
