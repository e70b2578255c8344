"""Which steps each scheme and effort takes. docs/benchmarks.md has the ablations behind these choices."""

from collections.abc import Iterable
from dataclasses import replace

from ..families import Feed
from ..formats.describe import Source
from ..options.groups import DEFAULT_OBSERVER, JobOptions
from ..scheme import Grid, QuantizationConfig
from . import steps
from .steps import Step

_NARROW = 2048  # channels; the longer a row, the less there is to gain by luck from trying several scales for it


def rotation_helps(scheme: QuantizationConfig) -> bool:
    """It helps the integer grids that are short of levels, and harms fp8."""
    return scheme.weights == "int4" or scheme.activations == "int8"


def rotation_obstacle(source: Source) -> str | None:
    """Why the residual stream has to keep its basis."""
    if source.embeds:
        return "the last hidden states are the model's output, and no later layer could turn them back"
    if source.architecture.has_post_norms:
        return f"{source.architecture.model_type} normalizes each branch's output"
    if source.architecture.spec.centred_norms:
        return f"{source.architecture.model_type} has LayerNorm, whose centring depends on the basis"
    return None


def fixed_inputs(feeds: Iterable[Feed]) -> str:
    """The linears among these whose input can take no gain, for a message."""
    readers = [name for feed in feeds if not feed.takes_gains for name in feed.readers]
    return ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in readers))


def choose_steps(
    source: Source,
    options: JobOptions,
    scheme: QuantizationConfig,
    *,
    grid: Grid,
    rounds: bool,
    effort: str,
    measures_inputs: bool,
    measures_cache: bool,
) -> tuple[Step, ...]:
    fits = effort != "fast"
    chosen = _transforms(source, scheme, options.seed) if fits else []
    if scheme.static_activations:
        observer = options.observer or DEFAULT_OBSERVER[scheme.activations]
        chosen.append(steps.MeasureInputScales(observer) if measures_inputs else steps.CarryInputScales())
    if fits and scheme.activations == "fp8":
        chosen.append(steps.AlignInputs())
    if scheme.kv_caches == "fp8":
        observer = options.observer or DEFAULT_OBSERVER["fp8"]
        measure = steps.MeasureCacheScales(observer, align_keys=fits)
        chosen.append(measure if measures_cache else steps.CarryCacheScales())

    if effort == "best" and not source.architecture.has_experts:
        chosen.append(steps.WeighOutputs(tokens=16384, whole_model=True, seed=options.seed))
    elif fits and scheme.activations != "fp8":
        chosen.append(steps.WeighOutputs(tokens=2048, whole_model=False, seed=options.seed))
    if not fits and scheme.static_activations and measures_inputs and grid == Grid("fp8") and rounds:
        chosen.append(steps.SearchScales())
    chosen += _fit(source, scheme, effort) if fits else [steps.Round()]
    if scheme.static_activations and (scheme.activations == "int8" or source.architecture.has_biases):
        chosen.append(steps.FoldInputScales(only_with_bias=scheme.activations != "int8"))
    if fits and scheme.weights == "int4" and not source.embeds and not source.architecture.spec.centred_norms:
        chosen.append(steps.FitHead(ridge=0.01))
    return tuple(chosen)


def _transforms(source: Source, scheme: QuantizationConfig, seed: int) -> list[Step]:
    chosen: list[Step] = []
    if rotation_helps(scheme):
        if not rotation_obstacle(source):
            chosen.append(steps.RotateResidual(seed))
        attentions = source.architecture.attentions
        if not any(attention.gated for attention in attentions):
            chosen.append(steps.RotateValues(seed))
    if scheme.weights == "int4":
        chosen.append(steps.BalanceColumns())
    if scheme.activations != "fp16":
        chosen.append(steps.SmoothInputs(strength=0.5, headroom=4.0 if scheme.activations == "fp8" else 1.0))
    return chosen


def _fit(source: Source, scheme: QuantizationConfig, effort: str) -> list[Step]:
    refit = steps.Refit(entry_ridge=2.0, exit_ridge=8.0)
    solve = steps.Solve(damping=0.03, trials=2)
    if scheme.weights == "int4":
        refit = steps.Refit(entry_ridge=0.3, exit_ridge=1.5)
        solve = replace(solve, trials=4 if source.architecture.hidden <= _NARROW else 1)
    if scheme.weights == "fp8" and source.architecture.hidden <= _NARROW:
        solve = replace(solve, trials=8)
    if scheme.activations == "fp8":
        solve = replace(solve, damping=0.3)
    if effort == "best":
        solve = replace(solve, trials=12)
    return [refit, solve]
