"""Which of two checkpoints is closer to the reference. Both met the same windows, so their difficulty cancels out."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import combinations

import torch
from torch import Tensor

from ..results import Difference, Pair
from .intervals import exact_paired_test, mean_interval
from .observed import Observed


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
