"""Choose the output's weight format, and each projection's way into it."""

from dataclasses import dataclass

from ..errors import RblnQuantError
from ..families import Shape, layer_prefix
from ..formats.describe import Source
from ..formats.stored import Storage
from ..recipe import Recipe
from ..target import SDKS, VLLM_BLOCK, VLLM_GROUP_SIZES, npu_named

# Treatments, as the manifest names them.
CARRIED = "carried"  # the same codes
RESCALED = "rescaled"  # another fp8 format, moved by value
ROUNDED = "rounded"  # to the nearest level
FITTED = "fitted"  # by the error-compensating solver
FLOAT = "float"  # left in float


@dataclass(frozen=True)
class Grid:
    """The output's weight format. Without a block or `per_tensor`, each row has one scale."""

    dtype: str
    per_tensor: bool = False
    block_size: Shape | None = None  # (1, group size), or an fp8 block

    def __str__(self) -> str:
        if self.block_size:
            rows, columns = self.block_size
            return f"{self.dtype} per " + (f"group of {columns}" if rows == 1 else f"block of {rows}x{columns}")
        return f"{self.dtype} per {'tensor' if self.per_tensor else 'channel'}"


def _plain_int(storage: Storage) -> bool:
    return storage.is_int and storage.symmetric and not storage.reordered


def treatment(storage: Storage, grid: Grid) -> str:
    rows, columns = grid.block_size or (1, storage.shape[1])
    if grid.per_tensor:
        rows = storage.shape[0]
    # The source's scales fit if each block of the output lies within one of the source's.
    fits = all(
        have >= size or have % want == 0
        for have, want, size in zip(storage.block_size, (rows, columns), storage.shape, strict=True)
    )
    if not fits or storage.dtype == "float":
        return ROUNDED
    if grid.dtype == "fp8":
        return CARRIED if storage.dtype == "fp8" else RESCALED if storage.is_fp8 else ROUNDED
    return CARRIED if _plain_int(storage) and storage.bits <= int(grid.dtype[3:]) else ROUNDED


def choose_grid(source: Source, recipe: Recipe, pre_scales_fold: bool) -> Grid:
    stored = [linear.storage for _, linear in source.projections() if linear.quantized]
    if not stored and recipe.weights is None:
        raise RblnQuantError(
            f"{source.checkpoint.folder.name} is a float model, with no codes to {recipe.command}. "
            "Run `rbln-quant quantize` with --weights int4, int8 or fp8."
        )
    if recipe.layout == "vllm":
        return _vllm_grid(stored, recipe, pre_scales_fold)

    sdk, has_fp8 = SDKS[recipe.sdk], recipe.npu is None or npu_named(recipe.npu).fp8
    dtype = recipe.weights or "int8"
    if recipe.weights is None and pre_scales_fold:
        if all(storage.is_fp8 for storage in stored) and has_fp8:
            dtype = "fp8"
        elif all(treatment(storage, Grid("int4")) == CARRIED for storage in stored):
            dtype = "int4"
    grid = Grid(dtype, per_tensor=sdk.legacy and dtype == "fp8")
    finer = next((s for s in stored if s.is_fp8 and s.granularity != "tensor"), None)
    if grid.per_tensor and finer and recipe.command != "quantize":
        ways = "--sdk 0.12, " + "--weights int8, " * ("int8" in sdk.weights)
        raise RblnQuantError(
            f"SDK {sdk.name} has one fp8 scale per tensor and would load {finer.codes.tensor.name} ({finer}) wrongly. "
            f"Use {ways}or round again with `rbln-quant quantize --weights fp8 --sdk {sdk.name}`."
        )
    return grid


def _vllm_grid(stored: list[Storage], recipe: Recipe, pre_scales_fold: bool) -> Grid:
    """The coarsest format of vllm-rbln's native path that holds every code as it is; otherwise integers per row."""
    blocks: list[Shape | None] = [None, *((1, size) for size in VLLM_GROUP_SIZES)]
    grids = [Grid(dtype, block_size=block) for dtype in ("int4", "int8") for block in blocks]
    if stored and pre_scales_fold and recipe.command != "quantize":
        for grid in (*grids, Grid("fp8", block_size=VLLM_BLOCK)):
            whole = not grid.block_size or all(storage.shape[1] % grid.block_size[1] == 0 for storage in stored)
            kept = all(treatment(storage, grid) == CARRIED for storage in stored)
            if whole and kept and recipe.weights in (None, grid.dtype):
                return grid
    if recipe.weights == "fp8":
        raise RblnQuantError(
            "--layout vllm has fp8 only for sources that are already fp8 per tensor or per 128x128 block, with input "
            "widths that are multiples of 128. Use --weights int8, or the default layout."
        )
    return Grid(recipe.weights or "int8")


def choose_treatments(source: Source, recipe: Recipe, grid: Grid, multiplied: set[str]) -> dict[str, str]:
    """`multiplied` names the projections whose pre-scale has to go into the weight."""
    treatments = {
        name: ROUNDED if name in multiplied else treatment(linear.storage, grid)
        for name, linear in source.projections()
    }
    if recipe.layout == "vllm" and recipe.command == "convert" and source.quantized:
        for index, layer in enumerate(source.layers):
            # vLLM fuses linears that share an input, and all of a layer's experts, so they must be all float or none.
            fused = [feed.readers for feed in source.architecture.feeds]
            rest = tuple(name for name in layer.projections if not any(name in readers for readers in fused))
            for names in (*fused, rest):
                if not any(layer.projections[name].quantized or layer.projections[name].pre_scale for name in names):
                    treatments |= {layer_prefix(index) + name: FLOAT for name in names}
        if grid.block_size and (mixed := [name for name, how in treatments.items() if how == ROUNDED]):
            raise RblnQuantError(
                f"{mixed[0]} was left in float, but vLLM fuses it with projections that are {grid}. "
                "Run `rbln-quant quantize --weights int8 --layout vllm` to round them all alike."
            )
    return treatments
