"""Which method each scheme and effort takes. docs/benchmarks.md has the ablations behind these choices."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..families import InputGroup
from ..formats.describe import Source
from ..quant.formats import Grid, NumberFormat
from ..targets.scheme import QuantizationConfig
from .plan import Request
from .steps import (
    BalanceColumns,
    FitHead,
    MeasureCacheScales,
    MeasureInputScales,
    Method,
    Refit,
    RotateResidual,
    RotateValues,
    SmoothInputs,
    Solve,
    Transform,
    WeighOutputs,
)

_NARROW = 2048  # channels; the longer a row, the less there is to gain by luck from trying several scales for it


def rotation_helps(scheme: QuantizationConfig) -> bool:
    """It helps the integer grids that are short of levels, and harms fp8."""
    return (scheme.weight_format.is_coarse and not scheme.weight_format.is_float) or scheme.integer_inputs


def unsupported_rotation(source: Source) -> str | None:
    """Why the residual stream has to keep its basis."""
    blocks = source.architecture.blocks
    if source.embeds:
        return "the last hidden states are the model's output, and no later layer could turn them back"
    if source.architecture.has_drafts:
        return "the draft layers read the last hidden states"
    if not all(
        branch.entry.takes_gains for block in blocks for branch in block.branches if branch.entry and branch.norm
    ):
        return f"{source.architecture.model_type} gates its norms"
    if source.architecture.has_post_norms:
        return f"{source.architecture.model_type} normalizes each branch's output"
    if source.architecture.spec.centred_norms:
        return f"{source.architecture.model_type} has LayerNorm, whose centring depends on the basis"
    return None


def fixed_inputs(feeds: Iterable[InputGroup]) -> str:
    """The linears among these whose input can take no gain, for a message."""
    readers = [name for feed in feeds if not feed.takes_gains for name in feed.readers]
    return ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in readers))


def choose_method(
    request: Request,
    scheme: QuantizationConfig,
    *,
    grid: Grid,
    rounds: bool,
    effort: str,
    measures_inputs: bool,
    measures_cache: bool,
) -> Method:
    source, options, fits = request.source, request.options, effort != "fast"
    method = _fitting(request, scheme, grid, effort) if fits else Method()
    if scheme.input_format and scheme.static_activations:
        measure = MeasureInputScales(options.observer or scheme.input_format.observer) if measures_inputs else None
        method = replace(
            method,
            measure_input_scales=measure,
            carry_input_scales=not measure,
            # A pass over data takes far longer than this search.
            search_scales=bool(measure and rounds and not fits and grid.format.top_levels and not grid.shares_rows),
            fold_input_scales=request.target.fold(scheme, source.architecture),
        )
    if scheme.cache_format:
        cache = MeasureCacheScales(
            options.observer or scheme.cache_format.observer, align_keys=fits and not grid.format.for_experts
        )
        method = replace(
            method, measure_cache_scales=cache if measures_cache else None, carry_cache_scales=not measures_cache
        )
    return method


def _transforms(source: Source, scheme: QuantizationConfig, seed: int) -> Iterator[Transform]:
    if rotation_helps(scheme) and not unsupported_rotation(source):
        yield RotateResidual(seed)
    if rotation_helps(scheme) and not any(attention.gated for attention in source.architecture.attentions):
        yield RotateValues(seed)
    if scheme.weight_format.is_coarse and not scheme.weight_format.is_float:
        yield BalanceColumns()


def _weighing(source: Source, scheme: QuantizationConfig, *, effort: str, seed: int) -> WeighOutputs | None:
    if effort == "best" and not source.architecture.has_experts:
        return WeighOutputs(tokens=16384, whole_model=True, seed=seed)
    return None if scheme.float_inputs else WeighOutputs(tokens=2048, whole_model=False, seed=seed)


def _trials(format: NumberFormat, *, is_narrow: bool, effort: str) -> int:
    if effort == "best":
        return 12
    if format.is_float:
        return 8 if is_narrow else 2
    if format.is_coarse:
        return 4 if is_narrow else 1
    return 2


def _fitting(request: Request, scheme: QuantizationConfig, grid: Grid, effort: str) -> Method:
    source, seed, coarse = request.source, request.options.seed, grid.format.is_coarse
    architecture = source.architecture
    has_set_scales = bool(grid.format.group_scales) or (grid.shares_rows and not grid.per_tensor)
    keeps_last_norm = source.embeds or architecture.has_drafts or architecture.spec.centred_norms
    has_own_head = not (keeps_last_norm or request.target.needs_tie(architecture))
    trials = _trials(grid.format, is_narrow=architecture.hidden <= _NARROW, effort=effort)
    return Method(
        transforms=tuple(_transforms(source, scheme, seed)),
        smooth_inputs=SmoothInputs(0.5, headroom=4.0 if scheme.float_inputs else 1.0) if scheme.input_format else None,
        weigh_outputs=None if has_set_scales else _weighing(source, scheme, effort=effort, seed=seed),
        refit=Refit(entry_ridge=0.3, exit_ridge=1.5) if coarse else Refit(entry_ridge=2.0, exit_ridge=8.0),
        solve=Solve(damping=0.3 if scheme.float_inputs else 0.03, trials=1 if has_set_scales else trials),
        fit_head=FitHead(ridge=0.01) if coarse and has_own_head else None,
    )
