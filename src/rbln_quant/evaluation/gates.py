"""Which of two checkpoints is closer to the reference, and why one fails its gates. A gate covers every measure."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations

import torch
from torch import Tensor

from ..notes import Note
from ..options.scoring import ScoringOptions
from ..results import COSINE_LIMITS, Difference, Measures, Pair, Scores
from .intervals import Ratio, exact_paired_test, mean_interval
from .metrics import Observed


def _difference(
    measure: str, mean: Tensor, interval: list[float] | None, *, if_lower: str, if_higher: str
) -> Difference:
    better = None
    if interval and interval[1] < 0:
        better = if_lower
    elif interval and interval[0] > 0:
        better = if_higher
    return Difference(measure=measure, difference=float(mean), interval=interval, better=better)


def score_difference(measure: str, scores: Mapping[str, Tensor], *, are_marks: bool = False) -> Difference:
    """Of two checkpoints' scores, of which higher is better. Marks that are right or wrong get the exact test."""
    (first, ours), (second, theirs) = scores.items()
    difference = partial(_difference, measure, (ours - theirs).mean(), if_lower=second, if_higher=first)
    if are_marks and set(torch.cat([ours, theirs]).tolist()) <= {0, 1}:
        p_value, interval = exact_paired_test(ours, theirs)
        return {**difference(interval), "p_value": p_value}
    return difference(mean_interval(ours - theirs, torch.ones_like(ours)))


def _differences(first: str, second: str, observed: Mapping[str, Observed]) -> Iterator[Difference]:
    """The main measure comes first."""
    ours, theirs = observed[first], observed[second]

    if ours.cosines and theirs.cosines:
        yield score_difference("cosine", {first: torch.cat(ours.cosines), second: torch.cat(theirs.cosines)})
    for measure, a, b in (("kl", ours.text, theirs.text), ("image_kl", ours.images, theirs.images)):
        if a.tokens:
            mean, interval = (a.kls - b.kls).sum() / a.counts.sum(), mean_interval(a.kls - b.kls, a.counts)
            yield _difference(measure, mean, interval, if_lower=first, if_higher=second)
    for task, outcome in ours.tasks.items():
        marks = {first: torch.tensor(outcome.by_question), second: torch.tensor(theirs.tasks[task].by_question)}
        yield score_difference(task, marks, are_marks=True)


def pairs(observed: Mapping[str, Observed]) -> list[Pair]:
    found = []
    for first, second in combinations(observed, 2):
        differences = list(_differences(first, second, observed))
        distinguishable = differences[0]["better"] is not None
        found.append(Pair(first=first, second=second, distinguishable=distinguishable, differences=differences))
    return found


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
