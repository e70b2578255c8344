"""The plan: a described source, a recipe, and every decision that follows from the two."""

from dataclasses import dataclass, field
from typing import Any

from ..errors import RblnQuantError
from ..families import Feed, V, layer_prefix
from ..formats import scales
from ..formats.describe import Source
from ..recipe import Recipe
from ..scheme import QuantizationConfig
from ..target import SDKS, Sdk, check_npu, npu_named
from .activations import Chooser
from .notes import plan_notes
from .weights import CARRIED, FITTED, Grid, choose_grid, choose_treatments


@dataclass(frozen=True)
class Plan:
    source: Source
    recipe: Recipe
    scheme: QuantizationConfig
    grid: Grid
    effort: str
    treatments: dict[str, str]  # by each projection's full name
    multiplied: frozenset[str]  # projections whose pre-scale goes into the weight, not into what feeds it
    labels: dict[str, Any]  # entries that replace the source config's
    notes: list[str] = field(default_factory=list)

    @property
    def sdk(self) -> Sdk:
        return SDKS[self.recipe.sdk]

    @property
    def fits(self) -> bool:
        """Whether the weights are transformed and fitted to data."""
        return self.effort != "fast"

    @property
    def rotates(self) -> bool:
        """Rotation helps the integer grids that are short of levels, and harms fp8."""
        return self.fits and (self.scheme.weights == "int4" or self.scheme.activations == "int8")

    def _measures(self, asked: str | None) -> bool:
        command = self.recipe.command
        return command == "calibrate" or (command == "quantize" and (bool(asked) or self.fits))

    @property
    def measures_inputs(self) -> bool:
        return self.scheme.static_activations and self._measures(self.recipe.activations)

    @property
    def measures_kv(self) -> bool:
        return self.scheme.kv_caches == "fp8" and self._measures(self.recipe.kv_cache)

    @property
    def needs_data(self) -> bool:
        return self.fits or self.measures_inputs or self.measures_kv

    @property
    def folded_feeds(self) -> tuple[Feed, ...]:
        """Where the SDK would mishandle an input scale, so that it has to be folded away."""
        architecture = self.source.architecture
        return tuple(
            feed
            for feed in architecture.feeds * self.scheme.static_activations
            if self.scheme.activations == "int8" or any(name in architecture.biased for name in feed.readers)
        )


def make_plan(source: Source, recipe: Recipe) -> Plan:
    """Headers and configs decide nearly everything. A local source's scales are read and checked as well."""
    _check_target(source, recipe)
    labels = source.architecture.unfused_labels()
    multiplied = _unfoldable_pre_scales(source, recipe)
    grid = choose_grid(source, recipe, pre_scales_fold=not multiplied)
    treatments = choose_treatments(source, recipe, grid, multiplied)

    effort = recipe.effort or ("balanced" if recipe.command == "quantize" and grid.dtype == "int4" else "fast")
    if set(treatments.values()) == {CARRIED}:
        effort = "fast"
    if effort != "fast":
        treatments = dict.fromkeys(treatments, FITTED)
        multiplied = {name for name, linear in source.projections() if linear.pre_scale}

    notes: list[str] = []
    chooser = Chooser(source, recipe, grid.dtype, bool(multiplied), effort != "fast", notes)
    scheme = chooser.kv_cache(chooser.activations())
    if recipe.npu:
        check_npu(recipe.npu, scheme)
    if objection := SDKS[recipe.sdk].objection(scheme):
        raise RblnQuantError(objection)

    plan = Plan(source, recipe, scheme, grid, effort, treatments, frozenset(multiplied), labels, notes)
    _check_data_use(plan)
    if source.checkpoint.local:
        scales.check_stray_biases(source)
        source.checkpoint.check_companions()
    notes += plan_notes(plan)  # reads, and so checks, every scale that is carried over
    return plan


def _check_target(source: Source, recipe: Recipe) -> None:
    architecture = source.architecture
    if recipe.layout == "vllm":
        if recipe.npu and not npu_named(recipe.npu).fp8:
            raise RblnQuantError(f"vllm-rbln refuses its native path on ATOM ({recipe.npu}): drop --layout vllm.")
    elif architecture.family.experts:
        raise RblnQuantError(
            f"{source.checkpoint.folder.name} is a mixture-of-experts model ({architecture.model_type}). optimum-rbln "
            "drops quantized experts and leaves them uninitialised. Use --layout vllm, which converts the experts."
        )
    if architecture.model_type in SDKS[recipe.sdk].missing_families:
        raise RblnQuantError(f"SDK {recipe.sdk} has no {architecture.model_type} class: use --sdk 0.12.")


def _unfoldable_pre_scales(source: Source, recipe: Recipe) -> set[str]:
    names: set[str] = set()
    for index, layer in enumerate(source.layers):
        smoothed = {name for name, linear in layer.projections.items() if linear.pre_scale}
        for feed in source.architecture.feeds:
            # A factor per row needs a scale per row, and one per value channel outdates the V scale.
            coarse = SDKS[recipe.sdk].legacy or recipe.layout == "vllm"
            integers = feed.from_norm or (layer.projections[feed.source].storage.is_int and recipe.weights != "fp8")
            rows_fixed = coarse and not integers
            cached = feed.source == V and layer.kv and recipe.command != "calibrate" and recipe.kv_cache != "fp16"
            if rows_fixed or cached or not smoothed.issuperset(feed.readers):
                continue
            if not source.checkpoint.local or scales.pre_scale_folds(source, index, feed):
                smoothed -= set(feed.readers)
        for name in smoothed if source.checkpoint.local else ():
            scales.pre_scale(source.checkpoint, layer.projections[name])
        names |= {layer_prefix(index) + name for name in smoothed}
    return names


def _check_data_use(plan: Plan) -> None:
    recipe = plan.recipe
    if plan.needs_data and plan.source.architecture.family.experts:
        raise RblnQuantError(
            "A mixture-of-experts model cannot be calibrated. Use --effort fast, and no --kv-cache fp8."
        )
    if recipe.command == "calibrate" and not plan.needs_data and not plan.scheme.dynamic:
        raise RblnQuantError(
            f"There is nothing to calibrate: {plan.scheme} has no scales to measure. "
            "Ask for --activations int8 or --kv-cache fp8, or run `rbln-quant convert`."
        )
    if recipe.static and not plan.scheme.static_activations:
        raise RblnQuantError("--static applies to quantized activations: add --activations int8, or drop it.")
    if recipe.data and not plan.needs_data:
        plan.notes.append(f"--data is not used: {plan.scheme} at effort {plan.effort} needs none.")
    if recipe.seq_len and plan.needs_data and recipe.seq_len > (context := plan.source.architecture.context):
        raise RblnQuantError(f"--seq-len {recipe.seq_len} is more than the model's {context} positions: lower it.")
