"""One embedding for each window, pooled as sentence-transformers does, and its cosine to the reference's."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .streams import Stream


def _pool(hidden: Tensor, mode: str) -> Tensor:
    """[batch, tokens, channels] without padding, to [batch, channels]."""
    length = hidden.shape[1]
    match mode:
        case "lasttoken":
            return hidden[:, -1]
        case "cls":
            return hidden[:, 0]
        case "max":
            return hidden.amax(1)
        case "mean_sqrt_len_tokens":
            return hidden.sum(1) / length**0.5
        case "weightedmean":
            weights = torch.arange(1, length + 1, device=hidden.device)
            return (hidden * weights[:, None]).sum(1) / weights.sum()
    return hidden.mean(1)


def _embeddings(stream: Stream, modes: Sequence[str]) -> Tensor:
    batches = []
    for hidden in map(stream.runner.last_hidden_state, stream.states):
        batches.append(torch.cat([_pool(hidden, mode) for mode in modes], dim=1))
    return torch.cat(batches)


def cosines(stream: Stream, reference: Stream, modes: Sequence[str]) -> Tensor:
    return F.cosine_similarity(_embeddings(stream, modes), _embeddings(reference, modes)).cpu()
