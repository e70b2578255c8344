"""Why a checkpoint fails its gates. A gate covers every measure that was taken."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ..notes import Note
from ..options.scoring import ScoringOptions
from ..results import COSINE_LIMITS, Measures, Pair, Scores
from .intervals import Ratio
from .observed import Observed

NO_WORSE = 1.1  # times the other's loss
_NOISE = 1e-7  # of float32 in one token's loss, so that exact models are equal
_VOIDING = {
    "other_tokenizer": "its tokenizer or processor does not read the data as the reference's does",
    "damaged": "its weights are not as they were written",
}


def _failure(code: str, text: str, shared: str | None = None) -> Note:
    return Note(code, text, severity="failure", shared=shared)


def _kl_failures(scores: Scores, limit: float) -> Iterator[Note]:
    def above(measures: Measures, where: str) -> str:
        return f"KL {measures['kl']:.5f}{where} is above --max-kl {limit}"

    for kind, measures in scores["by_kind"].items():
        if (measures["kl"] or 0) > limit:
            where, shared = (f" on {kind}", " on one kind of text") if len(scores["by_kind"]) > 1 else ("", "")
            yield _failure("max_kl", above(measures, where), above(measures, shared))
    if (images := scores["images"]) and (images["kl"] or 0) > limit:
        yield _failure("max_kl", above(images, " on answers about images"))


def limit_failures(scores: Scores, notes: Iterable[Note], options: ScoringOptions) -> Iterator[Note]:
    if options.has_gate:
        yield from (_failure(note.code, _VOIDING[note.code]) for note in notes if note.code in _VOIDING)
    if options.max_kl is not None:
        yield from _kl_failures(scores, options.max_kl)
    cosine = scores["cosine"]
    if cosine is None:
        return
    if options.min_cosine is not None and cosine < options.min_cosine:
        yield _failure("min_cosine", f"the cosine, {cosine:.5f}, is below --min-cosine {options.min_cosine}")
    elif options.min_cosine is None and options.max_kl is not None and cosine < COSINE_LIMITS[-1]:
        text = f"the cosine of its embeddings, {cosine:.5f}, is below {COSINE_LIMITS[-1]}, which --min-cosine changes"
        yield _failure("min_cosine", text)


def _losses(observed: Observed) -> dict[str, Tensor]:
    """For each measure, every window's sum."""
    kinds = {kind: tally for kind, tally in observed.by_kind.items() if tally.tokens}
    tallies = {
        f"KL on text {number}" if len(kinds) > 1 else "KL": each for number, each in enumerate(kinds.values(), 1)
    }
    tallies["KL on answers about images"] = observed.images
    losses = {name: each.kls.clamp(min=0) + _NOISE * each.counts for name, each in tallies.items() if each.tokens}
    if observed.cosines:
        losses["cosine distance"] = (1 - torch.cat(observed.cosines).double()).clamp(min=0) + 10 * _NOISE
    return losses


def ratio_failure(ratio: Ratio) -> str | None:
    """None only if the interval shows the ratio to be within the limit."""
    needed = ratio.windows_to_decide(NO_WORSE)
    if needed and needed <= ratio.windows:
        return None if ratio.value < NO_WORSE else "which is measurably worse than --no-worse allows"
    undecided = f"and too few windows ({ratio.windows}) were scored to show that it is within a tenth"
    return (
        f"{undecided}: about {needed} would decide --no-worse (--samples)"
        if needed
        else f"{undecided}: it is at the very limit"
    )


def no_worse_failures(observed: Mapping[str, Observed], pairs: Sequence[Pair]) -> Iterator[Note]:
    """Of the first checkpoint."""
    first, *others = observed
    ours = _losses(observed[first])
    for other in others:
        for measure, theirs in _losses(observed[other]).items():
            ratio = Ratio.of(ours[measure], theirs) if measure in ours else None
            if ratio and (cause := ratio_failure(ratio)):
                text, shared = (
                    f"its {measure} is {ratio.value:.3g} times that of {name}, {cause}"
                    for name in (other, "another candidate")
                )
                yield _failure("no_worse", text, shared)
    for pair in pairs[: len(others)]:
        for each in pair["differences"]:
            if each["measure"] in observed[first].tasks and each["better"] == pair["second"]:
                text, shared = (
                    f"it is measurably worse on {each['measure']} than {name}, against --no-worse"
                    for name in (pair["second"], "another candidate")
                )
                yield _failure("no_worse", text, shared)
