"""The jobs that the planner would accept for a model on an NPU, the most accurate first."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..errors import RblnQuantError
from ..families import Architecture
from ..options.groups import JobOptions
from ..planning.plan import CONVERT, QUANTIZE, Plan, Preset
from ..planning.planner import decide
from ..quant.formats import FP8, INT4, INT8, MXFP4, NVFP4
from ..targets import DEFAULT_LAYOUT, DEFAULT_SDK, EXPERTS_LAYOUT, SDKS, Contents, Target, npu_named, target_for
from ..targets.scheme import QuantizationConfig, eight_bit_activations
from .outline import ConfigOnlyModel


@dataclass(frozen=True, kw_only=True)
class Offer:
    contents: Contents
    target: Target
    job: tuple[Preset, JobOptions] | None = None  # None if the source is ready as it is
    notes: tuple[str, ...] = ()

    @property
    def scheme(self) -> QuantizationConfig:
        return self.contents.scheme


def _jobs(outline: ConfigOnlyModel, npu: str) -> Iterator[tuple[Preset, JobOptions]]:
    architecture, sdk, has_fp8 = outline.architecture, SDKS[DEFAULT_SDK], npu_named(npu).fp8
    formats = [INT4, INT8, FP8, NVFP4, MXFP4] if has_fp8 else [INT4, INT8, MXFP4]
    native = target_for(DEFAULT_SDK, EXPERTS_LAYOUT)
    formats = [format for format in formats if not native.unsupported_weights(architecture, format)]
    is_served = not sdk.lacks_family(architecture) and not sdk.serving_obstacle(architecture.class_name)
    for format, cache in itertools.product(formats, [None, FP8.name] if has_fp8 else [None]):
        job = JobOptions(weights=format.name, kv_cache=cache, npu=npu, layout=DEFAULT_LAYOUT)
        if outline.quantized:  # or the scheme would depend on the scales that the source turns out to have
            job = replace(job, activations="fp16", kv_cache=cache or "fp16")
        is_kept = format == outline.experts_format
        converts = outline.quantized and (is_kept or not format.is_coarse) and not cache
        if is_kept and cache:
            job = replace(job, effort="fast")
        preset = CONVERT if converts else QUANTIZE
        tries_sdk = not (sdk.unsupported_weights(architecture, format) or (sdk.lacks_family(architecture) and has_fp8))
        if tries_sdk:
            yield preset, job
        if tries_sdk and not format.for_experts:
            yield QUANTIZE, replace(job, activations=eight_bit_activations(format.name), effort="balanced")
        if format.is_float if architecture.has_experts else not is_served and not native.lacks_family(architecture):
            yield preset, replace(job, layout=EXPERTS_LAYOUT)


def _rank(offer: Offer, outline: ConfigOnlyModel) -> tuple[bool, ...]:
    """What costs most in docs/benchmarks.md comes first. Weights lose nothing more in the source's own format."""
    scheme = offer.scheme
    return (
        scheme.weight_format != outline.experts_format,
        scheme.weight_format.is_coarse,
        scheme.weight_format.is_coarse and not scheme.weight_format.is_float,
        scheme.integer_inputs and scheme.static_activations,
        scheme.float_inputs,
        scheme.quantizes_cache,
        scheme.integer_inputs,
        (scheme.weight_format.is_float) != outline.seems_fp8,
        (offer.target.layout == EXPERTS_LAYOUT) != (outline.quantized and outline.architecture.has_experts),
    )


def _as_planned(architecture: Architecture, stand_in: Plan) -> Architecture:
    """With the projections that are kept in float in the stand-in's few blocks, kept so in all."""
    if not stand_in.options.keep_float:
        return architecture
    kept = {name for block in stand_in.output.contents.architecture.blocks for name in block.float_linears}
    indices = range(len(architecture.blocks))
    return architecture.with_float({architecture.names.in_block(index, name) for index in indices for name in kept})


def offers(outline: ConfigOnlyModel, npu: str) -> tuple[list[Offer], list[str]]:
    """The offers, and why the other jobs are refused."""
    source, found, refusals = outline.stand_in(), [], []
    for preset, job in _jobs(outline, npu):
        try:
            plan = decide(source, preset, job)
            if ragged := plan.output.target.ragged_projections(plan.output.contents):
                job = replace(job, keep_float=ragged)
                plan = decide(source, preset, job)
        except RblnQuantError as error:
            refusals.append(str(error))
            continue
        target = plan.output.target
        contents = replace(plan.output.contents, architecture=_as_planned(outline.architecture, plan))
        if reason := target.unsupported_on_npu(contents):
            refusals.append(f"With {target.name} it would run only on a GPU: {reason}.")
            continue
        is_usual = job.layout == DEFAULT_LAYOUT == decide(source, preset, replace(job, layout=None)).options.layout
        if is_usual and not (plan.leaves_experts_in_float and npu_named(npu).fp8):  # which has to be asked for
            job = replace(job, layout=None)
        found.append(Offer(contents=contents, target=target, job=(preset, job), notes=tuple(target.notes(contents))))
    return sorted(found, key=lambda offer: _rank(offer, outline)), list(dict.fromkeys(refusals))


def as_published(outline: ConfigOnlyModel, npu: str) -> tuple[list[Offer], list[str]]:
    """For a checkpoint in MXFP4, which both runtimes read as it is."""
    found, refusals = offers(outline, npu)
    return [replace(offer, job=None) for offer in found], refusals
