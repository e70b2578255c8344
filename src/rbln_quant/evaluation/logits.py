"""Token log-probabilities, and the measures that follow from them."""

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


def token_means(streams: Streams, batches: list[Tensor]) -> dict[str, TokenMeans]:
    """For each kind of rounding, and for the reference."""
    named = dict(streams.parts)
    if streams.reference:
        named[REFERENCE] = streams.reference
    sums = {name: torch.zeros(3, dtype=torch.float64) for name in named}
    step = max(1, _LOGIT_VALUES // streams.whole.runner.source.architecture.vocabulary)
    for batch, ids in enumerate(track(batches, "Scoring", unit="step")):
        hidden = {name: stream.states[batch][:, :-1].flatten(0, 1).split(step) for name, stream in named.items()}
        for part, targets in enumerate(ids[:, 1:].flatten().split(step)):
            logs = {name: stream.runner.logits(hidden[name][part]).log_softmax(-1) for name, stream in named.items()}
            theirs = logs.get(REFERENCE, logs["weights"])
            chances, best = theirs.exp(), theirs.argmax(-1)
            for name, ours in logs.items():
                loss = -ours.gather(1, targets[:, None].to(ours.device)).sum()
                kl = (theirs - ours).mul_(chances).sum()
                sums[name] += torch.stack([loss, kl, (ours.argmax(-1) == best).sum()]).cpu()
    tokens = sum(ids[:, 1:].numel() for ids in batches)
    return {name: TokenMeans(*(total / tokens).tolist()) for name, total in sums.items()}
