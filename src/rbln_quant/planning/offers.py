"""The jobs that the planner would accept for a model on an NPU, the most accurate first."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..errors import RblnQuantError
from ..formats.outline import Outline
from ..options.groups import JobOptions
from ..scheme import KV_CACHES, WEIGHTS, QuantizationConfig, eight_bit_activations
from ..targets import EXPERTS_LAYOUT, Contents, Target, npu_named
from .planner import decide
from .presets import CONVERT, QUANTIZE, Preset


@dataclass(frozen=True, kw_only=True)
class Offer:
    contents: Contents
    target: Target
    job: tuple[Preset, JobOptions] | None = None  # None if the source is ready as it is
    notes: tuple[str, ...] = ()

    @property
    def scheme(self) -> QuantizationConfig:
        return self.contents.scheme


def _jobs(outline: Outline, npu: str) -> Iterator[tuple[Preset, JobOptions]]:
    dtypes = [dtype for dtype in WEIGHTS if dtype != "fp8" or npu_named(npu).fp8]
    caches = [dtype for dtype in KV_CACHES if dtype != "fp8" or npu_named(npu).fp8]
    for weights, cache in itertools.product(dtypes, caches):
        job = JobOptions(weights=weights, kv_cache="fp8" if cache == "fp8" else None, npu=npu)
        if outline.quantized:  # or the scheme would depend on the scales that the source turns out to have
            job = replace(job, activations="fp16", kv_cache=cache)
        converts = outline.quantized and weights != "int4" and cache == "fp16"
        preset = CONVERT if converts else QUANTIZE
        yield preset, job
        yield QUANTIZE, replace(job, activations=eight_bit_activations(weights), effort="balanced")
        if outline.architecture.has_experts and weights == "fp8":
            yield preset, replace(job, layout=EXPERTS_LAYOUT)


def _rank(offer: Offer, outline: Outline) -> tuple[bool, ...]:
    """What costs most in docs/benchmarks.md comes first. fp8 weights lose nothing more if the source has them."""
    scheme = offer.scheme
    return (
        scheme.weights == "int4",
        scheme.activations == "int8" and scheme.static_activations,
        scheme.activations == "fp8",
        scheme.kv_caches == "fp8",
        scheme.activations == "int8",
        (scheme.weights == "fp8") != outline.seems_fp8,
        offer.target.layout == EXPERTS_LAYOUT,
    )


def offers(outline: Outline, npu: str) -> tuple[list[Offer], list[str]]:
    """The offers, and why the other jobs are refused."""
    source, found, refusals = outline.stand_in(), [], []
    for preset, job in _jobs(outline, npu):
        try:
            plan = decide(source, preset, job)
        except RblnQuantError as error:
            refusals.append(str(error))
            continue
        target = plan.output.target
        contents = replace(plan.output.contents, architecture=outline.architecture)
        if obstacle := target.npu_obstacle(contents):
            refusals.append(f"With {target.name} it would run only on a GPU: {obstacle}.")
            continue
        found.append(Offer(contents=contents, target=target, job=(preset, job), notes=tuple(target.notes(contents))))
    return sorted(found, key=lambda offer: _rank(offer, outline)), list(dict.fromkeys(refusals))
