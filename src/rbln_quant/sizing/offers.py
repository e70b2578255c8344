"""The jobs that the planner would accept for a model on an NPU, the most accurate first."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..errors import RblnQuantError
from ..options.groups import JobOptions
from ..planning.plan import CONVERT, QUANTIZE, Preset
from ..planning.planner import decide
from ..quant.formats import FP8, INT4, INT8
from ..targets import EXPERTS_LAYOUT, Contents, Target, npu_named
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
    formats = [format for format in (INT4, INT8, FP8) if npu_named(npu).fp8 or not format.is_float]
    for format, cache in itertools.product(formats, [None, FP8.name] if npu_named(npu).fp8 else [None]):
        job = JobOptions(weights=format.name, kv_cache=cache, npu=npu)
        if outline.quantized:  # or the scheme would depend on the scales that the source turns out to have
            job = replace(job, activations="fp16", kv_cache=cache or "fp16")
        converts = outline.quantized and not format.is_coarse and not cache
        preset = CONVERT if converts else QUANTIZE
        yield preset, job
        yield QUANTIZE, replace(job, activations=eight_bit_activations(format.name), effort="balanced")
        if outline.architecture.has_experts and format.is_float:
            yield preset, replace(job, layout=EXPERTS_LAYOUT)


def _rank(offer: Offer, outline: ConfigOnlyModel) -> tuple[bool, ...]:
    """What costs most in docs/benchmarks.md comes first. fp8 weights lose nothing more if the source has them."""
    scheme = offer.scheme
    return (
        scheme.weight_format.is_coarse,
        scheme.integer_inputs and scheme.static_activations,
        scheme.float_inputs,
        scheme.quantizes_cache,
        scheme.integer_inputs,
        (scheme.weight_format.is_float) != outline.seems_fp8,
        offer.target.layout == EXPERTS_LAYOUT,
    )


def offers(outline: ConfigOnlyModel, npu: str) -> tuple[list[Offer], list[str]]:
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
        if reason := target.unsupported_on_npu(contents):
            refusals.append(f"With {target.name} it would run only on a GPU: {reason}.")
            continue
        found.append(Offer(contents=contents, target=target, job=(preset, job), notes=tuple(target.notes(contents))))
    return sorted(found, key=lambda offer: _rank(offer, outline)), list(dict.fromkeys(refusals))
