"""The checks that need torch or the data. They run once the source is at hand, before any work is done."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from ..formats.plausibility import check_plausible
from ..notes import Note
from ..options.groups import HubOptions
from ..planning import Plan
from ..planning.notes import cache_harm
from ..planning.planner import with_fp16_cache
from .finish import earlier_manifest

if TYPE_CHECKING:
    from ..data.windows import Samples

_TOKENS_PER_INPUT = 4  # with fewer, a fit follows the calibration text too closely


def preflight(plan: Plan, *, device: torch.device, hub: HubOptions | None) -> tuple[Plan, "Samples | None"]:
    """The plan as it will be run, and the samples if it needs any."""
    earlier_manifest(plan.source)  # it is copied last, so one that is damaged has to be found first
    notes, samples = check_plausible(plan.source), None
    if plan.source.architecture.spec.passes_through:
        from ..runtime.model import check_outer_tensors, empty_model

        check_outer_tensors(plan.source, empty_model(plan.source))
    if plan.needs_data:
        from ..calibrate.kv_cache import probe_cache
        from ..data.calibration_set import load_samples

        samples = load_samples(plan.source, plan.options, plan.effort, hub=hub)
        by_default = plan.method.measure_cache_scales and plan.options.kv_cache is None
        if by_default and (harm := cache_harm(probe_cache(plan.source, samples, device))):
            plan = with_fp16_cache(plan, harm)
        notes += [*samples.notes, *_scarcity_notes(plan, samples)]
    return replace(plan, notes=(*notes, *plan.notes)), samples if plan.needs_data else None


def _scarcity_notes(plan: Plan, samples: "Samples") -> list[Note]:
    widest = plan.source.widest
    if not plan.method.solve or samples.tokens >= _TOKENS_PER_INPUT * widest:
        return []
    more = "more text (--data can be repeated)" if samples.exhausted else "more --samples"
    text = (
        f"{samples.tokens} tokens are few for fitting {widest} inputs, so the fit is damped more and follows the text "
        f"less: {more} will keep more accuracy."
    )
    return [Note("few_tokens", text)]
