"""An output folder's files, tensor names, dtypes and shapes, known in full before anything is computed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..errors import RblnQuantError
from ..families import Adjustment, Architecture, Shape
from ..formats import scales
from ..formats.checkpoint import MANIFEST
from ..formats.describe import Linear, Source
from ..formats.header import TensorInfo
from ..formats.producers import without_settings
from ..formats.storage import Inputs
from ..quant.formats import Grid
from ..results import CARRIED, FITTED, FLOAT, Manifest, Treatment
from ..targets import Target
from ..targets.base import Contents, ProjectionKeys
from ..targets.scheme import QuantizationConfig
from .manifest import grid_of, target_of

Tensors = dict[str, tuple[str, Shape]]


def float_config(source: Source) -> dict[str, Any]:
    return without_settings(source.architecture.float_config())


def as_target_takes(source: Source, target: Target) -> Source:
    architecture = target.takes(source.architecture)
    if architecture.relabelling is source.architecture.relabelling:
        return replace(source, architecture=architecture)

    def as_stored(linears: dict[str, Linear]) -> dict[str, Linear]:
        return {name: replace(linear, adjustment=Adjustment()) for name, linear in linears.items()}

    blocks = [replace(block, linears=as_stored(block.linears)) for block in source.blocks]
    return replace(source, architecture=architecture, blocks=blocks, tables=as_stored(source.tables))


def projection_grids(architecture: Architecture, target: Target, grid: Grid) -> dict[str, Grid]:
    """By full name, for each projection that a scheme with this grid quantizes."""
    beside = target.grid_beside(grid)
    return {
        architecture.names.in_block(index, name): own
        for index, block in enumerate(architecture.blocks)
        for name in block.projections
        if (own := grid if name in block.routed else beside)
    }


@dataclass(frozen=True)
class Place:
    """Where a linear is written: by itself, or as some rows of a fused one."""

    name: str
    shape: Shape
    first_row: int = 0


@dataclass(frozen=True, kw_only=True)
class Output:
    """One shard per block, then one for the embedding, and one for the final norm, the head and all else."""

    source: Source
    target: Target
    scheme: QuantizationConfig
    grid: Grid  # that the scheme names
    grids: dict[str, Grid]  # by the full name of each projection that does not stay in float
    treatments: dict[str, Treatment]  # by every projection's
    transformed: frozenset[str] = frozenset()  # the tables and other tensors outside the blocks whose values change

    @cached_property
    def contents(self) -> Contents:
        source, head = self.source, self.source.architecture.names.head
        in_float = [head] if head else []
        blocks, names = list(enumerate(source.architecture.blocks)), source.architecture.names
        for index, spec in blocks:
            left = [name for name in spec.projections if self.treatments[names.in_block(index, name)] == FLOAT]
            in_float += dict.fromkeys(self.place(index, name).name for name in left)
        in_float += [self.place(index, name).name for index, spec in blocks for name in spec.float_linears]
        for name, tensor in source.passed_through.items():
            if name.endswith(".weight") and len(tensor.shape) == 2:
                in_float.append(name.removesuffix(".weight"))
        kept = self.treatments.keys() - self.grids.keys()
        return Contents(
            source.architecture.with_float(kept), self.scheme, self.grid, in_float=tuple(in_float), tied=self.tied
        )

    @cached_property
    def tied(self) -> bool:
        """Whether the head is still the embedding, and the runtime needs no copy of it."""
        source, names = self.source, self.source.architecture.names
        is_same = source.tied_head and source.tables.get(str(names.head)) == source.tables.get(names.embedding)
        return self.target.keeps_ties and is_same and not self.transformed

    @cached_property
    def fused(self) -> Mapping[str, tuple[str, ...]]:
        """The linears that are fused again for the family's own class, unless a block of scales would span two."""
        architecture, height = self.source.architecture, self.grid.block_size[0] if self.grid.block_size else 1
        parts = [architecture.blocks[0].linears[part] for parts in architecture.fused.values() for part in parts[:-1]]
        is_whole = all(part.shape[0] % height == 0 for part in parts)
        return architecture.fused if is_whole and self.target.keeps_class(architecture) else {}

    @property
    def is_relabelled(self) -> bool:
        return bool(self.source.architecture.relabelling) and not self.fused

    @property
    def class_name(self) -> str:
        architecture = self.source.architecture
        return (
            architecture.relabelling.class_name if architecture.relabelling and self.fused else architecture.class_name
        )

    @property
    def embedding_shard(self) -> int:
        return len(self.source.blocks)

    @property
    def shards(self) -> int:
        return self.embedding_shard + 2

    def file(self, shard: int) -> str:
        return f"model-{shard + 1:05d}-of-{self.shards:05d}.safetensors"

    def place(self, index: int, name: str) -> Place:
        """Beside stacked experts, the router has transformers' name as they do."""
        architecture = self.source.architecture
        linears, experts = architecture.blocks[index].linears, architecture.blocks[index].experts
        for whole, parts in self.fused.items():
            if name in parts:
                heights = [linears[part].shape[0] for part in parts]
                shape, first_row = (sum(heights), linears[name].shape[1]), sum(heights[: parts.index(name)])
                return Place(architecture.names.in_block(index, whole), shape, first_row)
        is_router = experts and name == experts.router and self.stacked(index)
        written = experts.router_module if experts and is_router else name
        return Place(self.key(index, written), linears[name].shape)

    def key(self, index: int, name: str) -> str:
        architecture = self.source.architecture
        return architecture.published_name(architecture.names.in_block(index, name))

    def stacked(self, index: int) -> frozenset[str]:
        """A block's linears that are written as parts of its stacks of experts."""
        architecture, block = self.source.architecture, self.source.architecture.blocks[index]
        one_by_one = block.experts and not block.experts.interleaved and self.target.quantizes_experts(architecture)
        return frozenset() if one_by_one else block.routed

    def keys(self, name: str, shape: Shape, grid: Grid) -> ProjectionKeys:
        return self.target.projection_keys(self.contents, name, shape, grid)

    def tensors(self, shard: int) -> Tensors:
        source, names = self.source, self.source.architecture.names
        if shard < self.embedding_shard:
            return self._block_tensors(shard)
        if shard == self.embedding_shard:
            return self._float_weight(names.embedding, source.tables[names.embedding])
        tensors: Tensors = {f"{names.final_norm}.weight": ("F32", source.final_norm.shape)}
        if names.head and not self.tied:
            tensors |= self._float_weight(names.head, source.tables[names.head])
        for name, tensor in source.passed_through.items():
            tensors[name] = ("F32" if name in self.transformed else tensor.dtype, tensor.shape)
        return tensors

    def _float_dtype(self, name: str, linear: Linear) -> str:
        dtype = self.target.float_dtype or linear.storage.codes.tensor.dtype
        if linear.quantized or linear.pre_scale or linear.lora or linear.adjustment.gain != 1 or dtype == "F64":
            dtype = "F32"
        if dtype == "F16" and name in self.transformed:  # it may leave that range
            dtype = "F32"
        return dtype

    def _float_weight(self, name: str, linear: Linear) -> Tensors:
        return {f"{name}.weight": (self._float_dtype(name, linear), linear.shape)}

    def _block_tensors(self, index: int) -> Tensors:
        block, architecture = self.source.blocks[index], self.source.architecture
        names, attention = architecture.names, architecture.blocks[index].attention
        vectors = architecture.blocks[index].vectors
        tensors: Tensors = {self.key(index, name): ("F32", shape) for name, shape in vectors.items()}
        rescaled, stacked = self._rescaled(index), self.stacked(index)
        tensors |= self._stacks(index)
        for name, linear in block.linears.items():
            if name in stacked:
                continue
            place = self.place(index, name)
            if name in rescaled:
                tensors[f"{place.name}.weight"] = ("F32", place.shape)
            elif grid := self.grids.get(names.in_block(index, name)):
                tensors |= self._quantized_weight(place.name, place.shape, grid)
            else:
                tensors[f"{place.name}.weight"] = (self._float_dtype(place.name, linear), place.shape)
        if attention and self.scheme.quantizes_cache:
            for key in self.target.cache_keys(names.in_block(index, attention.module)):
                tensors[key] = ("F32", self.target.scalar_shape)
        return tensors

    @cached_property
    def _changes_floats(self) -> bool:
        return FITTED in self.treatments.values() or self.scheme.static_activations

    def _rescaled(self, index: int) -> set[str]:
        """A block's float linears that take part in transforms and folds."""
        spec = self.source.architecture.blocks[index]
        names = {name for feed in spec.feeds for name in feed.float_readers}
        if self._changes_floats and not self.grid.format.for_experts:
            kept = (
                name
                for name in spec.projections
                if self.source.architecture.names.in_block(index, name) not in self.grids
            )
            names.update(spec.experts.gates if spec.experts else (), kept)
        return names

    def _stacks(self, index: int) -> Tensors:
        architecture, linears = self.source.architecture, self.source.blocks[index].linears
        experts = architecture.blocks[index].experts
        if not experts or not self.stacked(index):
            return {}
        count, (width, hidden) = len(experts.routed), linears[experts.linears[0]].shape
        entries, exits = (architecture.names.in_block(index, name) for name in experts.stacks_in_transformers)
        shapes = {entries: (count, 2 * width, hidden), exits: (count, hidden, width)}
        if grid := self.grids.get(architecture.names.in_block(index, experts.linears[0])):
            size, tensors = grid.group_size or 1, Tensors()
            for name, (*rows, columns) in shapes.items():
                tensors[f"{name}_blocks"] = ("U8", (*rows, columns // size, size * grid.format.bits // 8))
                tensors[f"{name}_scales"] = ("U8", (*rows, columns // size))
            return tensors
        dtypes = {self._float_dtype(name, linears[name]) for name in experts.linears}
        dtype = dtypes.pop() if len(dtypes) == 1 else "F32"
        return {name: (dtype, shape) for name, shape in shapes.items()}

    def _quantized_weight(self, name: str, shape: Shape, grid: Grid) -> Tensors:
        keys, (rows, columns) = self.keys(name, shape, grid), shape
        scales = grid.format.group_scales
        tensors: Tensors = dict.fromkeys(keys.scales, (scales.format.stored_as if scales else "F32", keys.scale_shape))
        if keys.outer_scale:
            tensors[keys.outer_scale] = ("F32", ())
        if keys.unpacked_shape:
            tensors[keys.codes] = ("I32", (rows, math.ceil(columns * grid.format.bits / 32)))
            tensors[keys.unpacked_shape] = ("I64", (2,))
        else:
            tensors[keys.codes] = (grid.format.stored_as, (rows, columns // 2) if scales else shape)
        if self.scheme.static_activations:
            tensors[keys.input_scale] = ("F32", self.target.scalar_shape)
        return tensors

    def all_tensors(self) -> Tensors:
        return {name: kind for shard in range(self.shards) for name, kind in self.tensors(shard).items()}

    @cached_property
    def size(self) -> int:
        return sum(TensorInfo(name, *kind).size for name, kind in self.all_tensors().items())

    def index(self) -> dict[str, object]:
        places = {name: self.file(shard) for shard in range(self.shards) for name in self.tensors(shard)}
        return {"metadata": {"total_size": self.size}, "weight_map": dict(sorted(places.items()))}

    def config(self) -> dict[str, Any]:
        config, entries = float_config(self.source), self.target.config_entries(self.contents)
        if self.fused:
            config |= {"model_type": self.source.architecture.source_type, "architectures": [self.class_name]}
        if self.tied:
            for settings in (config, config.get(str(self.source.architecture.config_key), {})):
                settings["tie_word_embeddings"] = True
        for key, entry in entries.items():
            is_nested = isinstance(entry, dict) and isinstance(config.get(key), dict)
            config[key] = entry | config[key] if is_nested else entry
        return config


def read_output(source: Source, manifest: Manifest) -> Output:
    """A folder that this tool wrote, once its tensors and config are known to be what its manifest says."""
    checkpoint, target = source.checkpoint, target_of(manifest)
    source = as_target_takes(source, target)
    scheme = QuantizationConfig.from_dict(manifest["quantization"])
    treatments: dict[str, Treatment] = {
        name: CARRIED if linear.quantized else FLOAT for name, linear in source.projections()
    }
    grid = grid_of(manifest)
    grids = projection_grids(source.architecture, target, grid)
    grids = {name: each for name, each in grids.items() if treatments[name] != FLOAT}
    output = Output(source=source, target=target, scheme=scheme, grid=grid, grids=grids, treatments=treatments)
    if not _is_as_described(output):
        raise RblnQuantError(
            f"{checkpoint.folder.where(MANIFEST)} does not describe the tensors and config beside it. "
            "The folder was edited: run `rbln-quant convert` on it, or write it again."
        )
    if checkpoint.local:
        scales.check_carried(
            source, inputs=output.grids if scheme.static_activations else (), cache=scheme.quantizes_cache
        )
        checkpoint.check_companions()
    return output


def _is_as_described(output: Output) -> bool:
    source, scheme, target = output.source, output.scheme, output.target
    expected = {name: shape for name, (_, shape) in output.all_tensors().items()}
    if expected != {name: tensor.shape for name, tensor in source.checkpoint.tensors.items()}:
        return False
    inputs = Inputs(scheme.activations, dynamic=scheme.dynamic) if scheme.input_format else None
    for name, linear in source.projections():
        if name not in output.grids:
            is_float_by_scheme = target.grid_beside(output.grid) is None
            if linear.quantized or (not is_float_by_scheme and target.unsupported_float(source.architecture)):
                return False
        elif linear.storage.format != output.grids[name].format or (
            target.quantizes_activations and linear.inputs != inputs
        ):
            return False
    return not (scheme.dynamic and target.unsupported_dynamic_inputs(source.architecture))
