"""Choose the output's weight format, and each projection's way into it."""

from collections.abc import Iterator, Mapping

from ..errors import RblnQuantError
from ..families import InputGroup
from ..formats import scales
from ..formats.describe import Linear, Source
from ..quant.formats import FORMATS, FP8, INT8, MXFP4, NVFP4, Grid, NumberFormat, turns_off
from ..results import CARRIED, FLOAT, RESCALED, ROUNDED, Treatment
from ..targets import GROUP_SIZES
from ..targets.scheme import QuantizationConfig
from .plan import Request


def _scales_fit(linear: Linear, grid: Grid) -> bool:
    """Whether each of the output's scale blocks lies within one of the source's."""
    storage = linear.storage
    rows, columns = grid.block_size or (1, storage.shape[1])
    if grid.per_tensor:
        rows = storage.shape[0]
    stored_rows, stored_columns = storage.block_size
    if stored_columns < storage.shape[1] and stored_columns % columns:
        return False
    if stored_rows >= storage.shape[0] or rows == 1:
        return True
    # Splitting a fused matrix or reordering its rows must not move a row into another block.
    shuffled = linear.adjustment.interleaved_rows or 1
    return stored_rows % rows == 0 and linear.rows.start % rows == 0 and rows % shuffled == 0


def treatment(linear: Linear, grid: Grid) -> Treatment:
    storage = linear.storage
    if not linear.quantized or linear.lora or not _scales_fit(linear, grid):
        return ROUNDED
    if grid.format.is_float:
        if storage.format == grid.format:
            return CARRIED
        return RESCALED if storage.is_fp8 and not grid.block_size else ROUNDED
    plain_integers = storage.is_int and storage.symmetric and not storage.reordered
    return CARRIED if plain_integers and storage.bits <= grid.format.bits else ROUNDED


def _carries(linear: Linear, grid: Grid) -> bool:
    whole_blocks = grid.block_size is None or linear.shape[1] % grid.block_size[1] == 0
    return whole_blocks and treatment(linear, grid) == CARRIED


def _grouped_grid(request: Request, grid: Grid) -> Grid:
    if grid not in request.target.carrying_grids:
        raise RblnQuantError(
            f"{request.target.name} cannot run {grid}. Groups need --layout vllm, with --weights int4 or int8."
        )
    for name, linear in request.source.projections():
        if name not in request.kept and linear.shape[1] % (grid.group_size or 1):
            smaller = "use --group-size 64" if linear.shape[1] % min(GROUP_SIZES) == 0 else "drop --group-size"
            raise RblnQuantError(
                f"{name} has {linear.shape[1]} inputs, which are not whole groups of {grid.group_size}: {smaller}."
            )
    return grid


def _for_quantized_experts(request: Request) -> NumberFormat | None:
    """Their own format if it is one for experts, and else, for an NPU, the nearest one that it has a kernel for."""
    source, target = request.source, request.target
    formats = {linear.storage.format for linear in source.routed_experts()} - {None}
    if not formats or not target.quantizes_experts(source.architecture):
        return None
    usable = [each for each in (MXFP4, NVFP4) if not target.unsupported_weights(source.architecture, each)]
    if all(each and each.for_experts for each in formats) or target.unsupported_weights(source.architecture, FP8):
        return usable[0]
    if not request.for_npu or target.lacks_family(source.architecture):
        return None
    return usable[0] if all(each and each.is_coarse for each in formats) else FP8


def choose_grid(request: Request, *, pre_scales_fold: bool) -> Grid:
    grid, architecture = _nearest_grid(request, pre_scales_fold=pre_scales_fold), request.source.architecture
    if reason := request.target.unsupported_weights(architecture, grid.format):
        raise RblnQuantError(reason)
    for block in architecture.blocks if grid.format.group_scales else ():
        for name in block.experts.routed[0] if block.experts else ():
            if (columns := block.linears[name].shape[1]) % (grid.group_size or 1):
                raise RblnQuantError(
                    f"{name} has {columns} inputs, which are not whole groups of {grid.group_size}: use --weights fp8."
                )
    return grid


def _nearest_grid(request: Request, *, pre_scales_fold: bool) -> Grid:
    source, target, asked = request.source, request.target, request.options.weights
    quantized = [linear for name, linear in source.projections() if linear.quantized and name not in request.kept]
    if not quantized and asked is None and not any(linear.quantized for linear in source.routed_experts()):
        raise RblnQuantError(
            f"{source.checkpoint.folder.name} is a float model, with no codes to {request.preset.command}. "
            "Run `rbln-quant quantize` with --weights int4, int8 or fp8."
        )
    if request.options.group_size:
        return _grouped_grid(request, Grid(FORMATS[str(asked)], block_size=(1, request.options.group_size)))
    if asked is None and (format := _for_quantized_experts(request)):
        return target.rounding_grid(format)
    if quantized and pre_scales_fold and not request.preset.requantizes:
        # The vendor's own tests expect groups not to compile on the one NPU that could run them.
        for carrying in (grid for grid in target.carrying_grids if not (grid.group_size and request.options.npu)):
            if asked in (None, carrying.format.name) and all(_carries(linear, carrying) for linear in quantized):
                return carrying

    all_fp8 = pre_scales_fold and all(linear.storage.is_fp8 for linear in quantized)
    has_blocks = target.rounding_grid(FP8).block_size  # onto which other scales cannot move, so int8 loses less
    nearest = FP8 if all_fp8 and request.npu_has_fp8 and not has_blocks else INT8
    grid = target.rounding_grid(FORMATS[asked] if asked else nearest)
    if grid.per_tensor and not request.preset.requantizes:
        _check_one_scale_suffices(request, quantized)
    return grid


def _check_one_scale_suffices(request: Request, linears: list[Linear]) -> None:
    target = request.target
    finer = [linear.storage for linear in linears if linear.storage.is_fp8 and linear.storage.granularity != "tensor"]
    if not finer:
        return
    ways = "--sdk 0.12"
    if not target.unsupported_scheme(QuantizationConfig(weights="int8")):
        ways += ", --weights int8"
    raise RblnQuantError(
        f"{target.name} has one fp8 scale per tensor and would load {finer[0].codes.tensor.name} ({finer[0]}) wrongly. "
        f"Use {ways}, or round again with `rbln-quant quantize --weights fp8 --sdk {target.sdk}`."
    )


def fitted_projections(source: Source, grid: Grid, treatments: Mapping[str, Treatment]) -> Iterator[str]:
    """Draft layers are never run, so they are rounded. Beside four-bit experts no basis changes, so codes can stay."""
    architecture, left = source.architecture, (FLOAT, CARRIED) if grid.format.for_experts else (FLOAT,)
    for index, block in enumerate(architecture.blocks[: architecture.layers]):
        for fused in (*(feed.readers for feed in block.feeds), block.routed):
            names = [architecture.names.in_block(index, name) for name in fused if name in block.projections]
            if any(treatments[name] not in left for name in names):
                yield from names


def choose_treatments(request: Request, grids: Mapping[str, Grid], multiplied: set[str]) -> dict[str, Treatment]:
    """`multiplied` names the projections whose pre-scale has to go into the weight."""
    source = request.source
    treatments: dict[str, Treatment] = {
        name: treatment(linear, grids[name]) if name in grids else FLOAT for name, linear in source.projections()
    }
    for name in multiplied & grids.keys():
        treatments[name] = ROUNDED
    treatments |= dict.fromkeys(request.kept, FLOAT)
    if not request.target.has_ignore_list or request.preset.requantizes or not source.quantized:
        return treatments

    linears = dict(source.projections())
    for names in source.architecture.fused_projections():
        if not any(linears[name].quantized or linears[name].pre_scale for name in names):
            treatments |= dict.fromkeys(names, FLOAT)
    rounded = (name for name, how in treatments.items() if how == ROUNDED)
    if mixed := [name for name in rounded if grids[name] != request.target.rounding_grid(grids[name].format)]:
        raise RblnQuantError(
            f"{mixed[0]} was left in float, but vLLM fuses it with projections that are {grids[mixed[0]]}. "
            "Run `rbln-quant quantize --weights int8 --layout vllm` to round them all alike."
        )
    return treatments


def unfoldable_pre_scales(request: Request) -> set[str]:
    """The projections whose pre_quant_scale cannot move into what feeds them."""
    source, names = request.source, set()
    for index, spec in enumerate(source.architecture.blocks):
        linears = source.blocks[index].linears
        smoothed = {name for name, linear in linears.items() if linear.pre_scale and name in spec.projections}
        for feed in spec.feeds:
            if smoothed.issuperset(feed.readers) and _takes_pre_scale(request, index, feed):
                smoothed -= set(feed.readers)
        for name in smoothed:
            if source.checkpoint.local:
                scales.pre_scale(source.checkpoint, linears[name])  # which checks its values
            names.add(source.architecture.names.in_block(index, name))
    return names


def _takes_pre_scale(request: Request, index: int, feed: InputGroup) -> bool:
    source, options = request.source, request.options
    block = source.blocks[index]
    if not feed.takes_gains or feed.float_readers or feed.bystanders:
        return False
    if feed.through != "norm" and not request.target.fp8_per_channel:  # a gain per row needs a scale per row
        asks_for_floats = options.weights and FORMATS[options.weights].is_float
        if asks_for_floats or not block.linears[feed.source].storage.is_int:
            return False
    may_carry_cache = block.kv and not request.preset.measures_all and not turns_off(options.kv_cache)
    if feed.through == "values" and may_carry_cache:  # a gain per channel would outdate the V scale
        return False
    return not source.checkpoint.local or scales.pre_scale_folds(source, index, feed)
