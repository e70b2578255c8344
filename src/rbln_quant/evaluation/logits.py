"""Token log-probabilities, and the measures that follow from them."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..progress import track
from .streams import Streams

REFERENCE = "reference"
_LOGIT_VALUES = 1 << 24  # scored at a time


@dataclass(frozen=True)
class TokenMeans:
    loss: float  # the negative log-likelihood
    kl: float  # from the reference
    top1: float  # agreement with it


def token_means(streams: Streams, targets: Mapping[int, Tensor]) -> dict[str, TokenMeans]:
    """For each kind of rounding, and for the reference. `targets` has some batches' ids, with -1 where none counts."""
    named = dict(streams.parts)
    if streams.reference:
        named[REFERENCE] = streams.reference
    sums, tokens = {name: torch.zeros(3, dtype=torch.float64) for name in named}, 0
    step = max(1, _LOGIT_VALUES // streams.whole.runner.source.architecture.vocabulary)
    for batch, ids in track(targets.items(), "Scoring", unit="step"):
        counted = ids[:, 1:] >= 0
        tokens += int(counted.sum())
        hidden = {name: stream.states[batch][:, :-1][counted].split(step) for name, stream in named.items()}
        for part, wanted in enumerate(ids[:, 1:][counted].split(step)):
            logs = {name: stream.runner.logits(hidden[name][part]).log_softmax(-1) for name, stream in named.items()}
            theirs = logs.get(REFERENCE, logs["weights"])
            chances, best = theirs.exp(), theirs.argmax(-1)
            for name, ours in logs.items():
                loss = -ours.gather(1, wanted[:, None].to(ours.device)).sum()
                kl = (theirs - ours).mul_(chances).sum()
                sums[name] += torch.stack([loss, kl, (ours.argmax(-1) == best).sum()]).cpu()
    return {name: TokenMeans(*(total / tokens).tolist()) for name, total in sums.items()}
