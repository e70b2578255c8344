"""Round and write one shard, a tile of rows at a time, on several threads."""

from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..families import ATTENTION, layer_prefix
from ..formats.decode import tiles
from ..formats.reader import finite
from ..formats.writer import ShardWriter
from ..planning.layout import Layout
from ..planning.weights import FLOAT
from ..quant.packing import pack
from ..runtime.block import Layer, Projection, significant
from ..scheme import BITS, CODE_RANGE

RowMap = Callable[[Tensor], Tensor]


def _copy_tile(writer: ShardWriter, key: str, matrix: Projection, change: RowMap | None, rows: range) -> None:
    """Rows that stay in float. If nothing changes them they are checked and copied without being decoded."""
    storage = matrix.decoder.storage
    if change or storage.dtype != "float" or matrix.column_gain is not None or matrix.row_gain is not None:
        values = matrix.floats(rows)
        writer.put(key, change(values) if change else values, rows.start)
    else:
        stored = matrix.decoder.rows(rows)
        assert isinstance(stored, Tensor)
        writer.put(key, finite(stored, storage.codes.tensor), rows.start)


def write_floats(writer: ShardWriter, pool: Executor, name: str, matrix: Projection, change: RowMap | None) -> None:
    matrix.prepare()
    list(pool.map(partial(_copy_tile, writer, f"{name}.weight", matrix, change), tiles(matrix.shape)))
    matrix.release()


def _write_codes(writer: ShardWriter, pool: Executor, layout: Layout, name: str, projection: Projection) -> None:
    grid = layout.plan.grid

    def write_tile(rows: range) -> tuple[Tensor, Tensor | None]:
        weight, sums = projection.encoded(rows)
        codes = pack(weight.codes, BITS[grid.dtype]) if layout.packed else weight.codes
        writer.put(layout.codes_key(name), codes, rows.start)
        return weight.scale, sums

    projection.prepare()
    scales, sums = zip(*pool.map(write_tile, tiles(projection.shape)), strict=True)
    projection.note_error(list(sums))
    projection.release()

    height = projection.shape[0] if grid.per_tensor else grid.block_size[0] if grid.block_size else 1
    scale = torch.cat(scales)
    if not torch.equal(scale, scale[::height].repeat_interleave(height, 0)[: len(scale)]):
        raise AssertionError(f"the scales of {name} are not {grid}")
    for key in layout.scale_keys(name):
        writer.put(key, scale[::height])
    if layout.packed:
        writer.put(f"{name}.weight_shape", torch.tensor(projection.shape))
    if projection.input_scale is not None:
        writer.put(f"{name}.input_scale", torch.tensor(projection.input_scale))


def write_layer(writer: ShardWriter, pool: Executor, layout: Layout, layer: Layer) -> dict[str, Any]:
    """Returns the layer's part of the manifest."""
    plan, prefix = layout.plan, layer_prefix(layer.index)
    for projection in layer.projections.values():
        if projection.input_scale is not None:
            limit = projection.input_scale * CODE_RANGE[plan.scheme.activations][1]
            projection.record.setdefault("input", {"limit": significant(limit)})
    ranges = {
        x: layer.kv_record.get(x) or {"limit": significant(scale * CODE_RANGE["fp8"][1])}
        for x, scale in zip("kv", layer.kv_scales or (), strict=False)
    }
    for feed in plan.folded_feeds:
        layer.fold_input_scale(feed)

    for name, projection in layer.projections.items():
        if projection.treatment == FLOAT:
            write_floats(writer, pool, prefix + name, projection, None)
            projection.note_error([])
        else:
            _write_codes(writer, pool, layout, prefix + name, projection)
    for name, vector in layer.vectors.items():
        writer.put(prefix + name, vector)
    for key, scale in zip(layout.kv_keys(), layer.kv_scales or (), strict=False):
        writer.put(prefix + key, torch.tensor(scale))
    records = {prefix + name: p.record for name, p in layer.projections.items() if prefix + name in plan.treatments}
    return {"layers": records, "kv_cache": {prefix + ATTENTION: ranges} if ranges else {}}
