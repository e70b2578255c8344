"""Which of two checkpoints is closer to the reference. Both met the same windows, so their difficulty cancels out."""

from collections.abc import Iterator, Mapping
from itertools import combinations

import torch
from torch import Tensor

from ..results import Difference, Pair
from .intervals import kl_difference_interval, mean_interval
from .scores import Observed


def _difference(
    measure: str, mean: Tensor, interval: list[float] | None, *, if_lower: str, if_higher: str
) -> Difference:
    better = None
    if interval and interval[1] < 0:
        better = if_lower
    elif interval and interval[0] > 0:
        better = if_higher
    return Difference(measure=measure, difference=float(mean), interval=interval, better=better)


def _differences(first: str, second: str, observed: Mapping[str, Observed]) -> Iterator[Difference]:
    """The main measure comes first."""
    ours, theirs = observed[first], observed[second]

    def of_scores(measure: str, values: Tensor) -> Difference:
        interval = mean_interval(values, torch.ones_like(values))
        return _difference(measure, values.mean(), interval, if_lower=second, if_higher=first)

    if ours.cosines and theirs.cosines:
        yield of_scores("cosine", torch.cat(ours.cosines) - torch.cat(theirs.cosines))
    for measure, a, b in (("kl", ours.text, theirs.text), ("image_kl", ours.images, theirs.images)):
        if a.tokens:
            mean, interval = (a.kls - b.kls).sum() / a.counts.sum(), kl_difference_interval(a.kls, b.kls, a.counts)
            yield _difference(measure, mean, interval, if_lower=first, if_higher=second)
    for task, outcome in ours.tasks.items():
        yield of_scores(task, torch.tensor(outcome.by_question) - torch.tensor(theirs.tasks[task].by_question))


def pairs(observed: Mapping[str, Observed]) -> list[Pair]:
    found = []
    for first, second in combinations(observed, 2):
        differences = list(_differences(first, second, observed))
        distinguishable = differences[0]["better"] is not None
        found.append(Pair(first=first, second=second, distinguishable=distinguishable, differences=differences))
    return found
