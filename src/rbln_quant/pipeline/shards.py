"""Round and write one shard, a tile of rows at a time, on several threads."""

from collections.abc import Iterable
from concurrent.futures import Executor

import torch
from torch import Tensor

from ..calibrate.transforms import OuterMaps
from ..formats.decode import read_passed, tiles
from ..formats.reader import finite
from ..output.layout import Output, Place
from ..output.writer import ShardWriter
from ..planning import Plan
from ..quant.formats import FP8, NumberFormat
from ..quant.matmul import product
from ..quant.weight import pack, pack_e2m1
from ..results import BlockRecord, ProjectionRecord, Range, significant
from ..runtime.block import Block, Projection, read_final_norm
from ..runtime.pool import tile_pool
from ..runtime.rounder import relative_error
from ..runtime.weights import RowReader, StoredWeight, stored_weight


def _write_floats(
    writer: ShardWriter, pool: Executor, *, place: Place, weight: StoredWeight, row_map: Tensor | None = None
) -> None:
    """A matrix that stays in float. If nothing changes its rows they are checked and copied without being decoded."""
    reader = RowReader(weight)
    unchanged = row_map is None and weight.column_gain is None and weight.row_gain is None

    def write_tile(rows: range) -> None:
        if unchanged and not weight.linear.quantized:
            values = reader.decoder.rows(rows)
            assert isinstance(values, Tensor)
            values = finite(values, weight.linear.storage.codes.tensor)
        else:
            values = reader.floats(rows)
        values = values if row_map is None else product(values, row_map)
        writer.put(f"{place.name}.weight", values, place.first_row + rows.start)

    list(pool.map(write_tile, tiles(reader.shape)))


def _write_stacks(writer: ShardWriter, pool: Executor, block: Block) -> None:
    """Float experts, as transformers stacks them. One that has a change of basis due is taken whole."""
    experts = block.spec.experts
    assert experts
    entries, exits = map(block.full_name, experts.stacks_in_transformers)
    width, hidden = block.spec.linears[experts.linears[0]].shape
    places = []
    for number, (gate, up, down) in enumerate(experts.routed):
        places += [(gate, entries, 2 * number * width), (up, entries, (2 * number + 1) * width)]
        places.append((down, exits, number * hidden))

    def write_part(name: str, stack: str, first_row: int) -> None:
        weight = block.projections[name].weight
        assert isinstance(weight, StoredWeight)
        reader = RowReader(weight)
        for rows in tiles(reader.shape):
            writer.put(stack, reader.floats(rows), first_row + rows.start)

    first = block.projections[experts.linears[0]].weight
    if isinstance(first, StoredWeight) and not first.is_mapped:
        list(pool.map(write_part, *zip(*places, strict=True)))
    else:
        for name, stack, first_row in places:
            writer.put(stack, block.floats(name), first_row)


def _write_packed_stacks(writer: ShardWriter, pool: Executor, block: Block, format: NumberFormat) -> None:
    """Experts in stacks of `_blocks` and `_scales`, with the gate's and the up projection's rows in turn."""
    experts = block.spec.experts
    assert experts and experts.interleaved

    def write_expert(number: int) -> None:
        gate, up, down = map(block.codes, experts.routed[number])
        for stack, parts in zip(map(block.full_name, experts.stacks), ([gate, up], [down]), strict=True):
            codes = torch.stack([pack_e2m1(part.codes) for part in parts], 1)
            scales = torch.stack([part.stored_scales(format) for part in parts], 1).flatten(0, 1)
            writer.put(f"{stack}_blocks", codes, number * scales.numel())
            writer.put(f"{stack}_scales", scales, number * len(scales))

    list(pool.map(write_expert, range(len(experts.routed))))


def _write_codes(writer: ShardWriter, pool: Executor | None, *, output: Output, block: Block, name: str) -> None:
    """With a pool, its threads round a tile each. Without, the projection is taken whole."""
    projection, shape = block.projections[name], block.spec.linears[name].shape
    grid, place = output.grids[block.full_name(name)], output.place(block.index, name)
    keys = output.keys(place.name, place.shape, grid)

    def write_codes(codes: Tensor, first_row: int) -> None:
        if grid.format.group_scales:
            codes = pack_e2m1(codes)
        elif keys.unpacked_shape:
            codes = pack(codes, grid.format.bits)
        writer.put(keys.codes, codes, place.first_row + first_row)

    if pool and isinstance(projection.weight, StoredWeight):
        rounder = block.rounder(name)

        def write_tile(rows: range) -> tuple[Tensor, Tensor]:
            weight, sums = rounder.rows(rows)
            write_codes(weight.codes, rows.start)
            return weight.scale, sums

        scales, sums = zip(*pool.map(write_tile, rounder.tiles), strict=True)
        scale, projection.error = torch.cat(scales), relative_error(sums)
    else:
        weight = block.codes(name)
        for rows in tiles(shape):
            write_codes(weight.codes[rows.start : rows.stop], rows.start)
        scale = weight.stored_scales(grid.format)
        if keys.outer_scale:
            writer.put(keys.outer_scale, torch.tensor(weight.outer))

    height = grid.block_size[0] if grid.block_size else 1  # of the rows that share a scale
    if grid.per_tensor:
        height = shape[0]
    if height > 1 and not torch.equal(scale, scale[::height].repeat_interleave(height, 0)[: len(scale)]):
        raise AssertionError(f"the scales of {keys.codes} are not {grid}")
    for key in keys.scales:
        writer.put(key, scale[::height], place.first_row // height)
    if keys.unpacked_shape and not place.first_row:
        writer.put(keys.unpacked_shape, torch.tensor(place.shape))
    if projection.input_scale is not None:
        writer.put(keys.input_scale, torch.tensor(projection.input_scale))


def _write_experts(writer: ShardWriter, pool: Executor, *, output: Output, block: Block) -> frozenset[str]:
    """The routed experts, a whole one on each thread. Returns the linears that it has written."""
    experts = block.spec.experts
    grid = block.projections[experts.linears[0]].grid if experts else None
    if not experts or not (grid or output.stacked(block.index)):
        return frozenset()

    def write_expert(names: Iterable[str]) -> None:
        for name in names:
            _write_codes(writer, None, output=output, block=block, name=name)

    if grid is None:
        _write_stacks(writer, pool, block)
    elif output.stacked(block.index):
        _write_packed_stacks(writer, pool, block, grid.format)
    else:
        list(pool.map(write_expert, experts.routed))
    return block.spec.routed


def _note_carried_ranges(block: Block, inputs: NumberFormat | None) -> None:
    """A scale that was not measured here still says how large a value it holds."""
    for projection in block.projections.values():
        if inputs and projection.input_scale is not None and projection.input_range is None:
            projection.input_range = Range(limit=significant(projection.input_scale * inputs.high))
    if block.kv_scales and not block.kv_ranges:
        for cached, scale in zip("kv", block.kv_scales, strict=True):
            block.kv_ranges[cached] = Range(limit=significant(scale * FP8.high))


def _record(projection: Projection, stored_as: str) -> ProjectionRecord:
    record = ProjectionRecord(source=stored_as, treatment=projection.treatment, error=projection.error)
    if projection.input_range:
        record["input"] = projection.input_range
    if projection.folded_input_scale:
        record["folded_input_scale"] = projection.folded_input_scale
    if projection.damping:
        record["damping"] = projection.damping
    if projection.tokens is not None:
        record["tokens"] = projection.tokens
    return record


def write_block(writer: ShardWriter, plan: Plan, block: Block, record: BlockRecord) -> None:
    """Also fills in `record`, the block's part of the manifest."""
    _note_carried_ranges(block, plan.scheme.input_format)
    for feed in plan.folded_groups(block.spec):
        block.fold_input_scale(feed)

    with tile_pool() as pool:
        written = _write_experts(writer, pool, output=plan.output, block=block)
        for name, projection in block.projections.items():
            if name in written:
                continue
            place = plan.output.place(block.index, name)
            if projection.grid:
                _write_codes(writer, pool, output=plan.output, block=block, name=name)
            elif isinstance(projection.weight, StoredWeight) and not projection.weight.is_mapped:
                _write_floats(writer, pool, place=place, weight=projection.weight)
            else:
                writer.put(f"{place.name}.weight", block.floats(name), place.first_row)
    for name, vector in block.vectors.items():
        writer.put(plan.output.key(block.index, name), vector)
    if block.kv_scales and block.spec.attention:
        attention = block.full_name(block.spec.attention.module)
        for key, scale in zip(plan.output.target.cache_keys(attention), block.kv_scales, strict=True):
            writer.put(key, torch.tensor(scale))
        record["kv_cache"][attention] = block.kv_ranges

    stored = plan.source.blocks[block.index].linears
    for name in block.spec.projections:
        record["layers"][block.full_name(name)] = _record(block.projections[name], str(stored[name].storage))


def write_outer_shard(writer: ShardWriter, output: Output, shard: int, maps: OuterMaps) -> None:
    """The embedding's shard, or the last one."""
    source, spec, names = output.source, output.source.architecture.spec, output.source.architecture.names
    table, row_map = (names.embedding, maps.rotation) if shard == output.embedding_shard else (names.head, maps.head)
    if table and not (table == names.head and output.tied):
        weight = stored_weight(source, source.tables[table])
        with tile_pool() as pool:
            _write_floats(writer, pool, place=Place(table, weight.linear.shape), weight=weight, row_map=row_map)
    if shard == output.embedding_shard:
        return

    norm = read_final_norm(source)
    writer.put(f"{names.final_norm}.weight", norm if maps.head is None else torch.full_like(norm, 1 - spec.norm_offset))
    for name, tensor in source.passed_through.items():
        if maps.rotation is not None and source.architecture.writes_to_stream(name):
            writer.put(name, maps.rotation @ finite(read_passed(source, name).float(), tensor))
        elif len(tensor.shape) == 2:  # a table can be gigabytes
            for rows in tiles(tensor.shape):
                writer.put(name, finite(read_passed(source, name, rows), tensor), rows.start)
        else:
            writer.put(name, finite(read_passed(source, name), tensor))
