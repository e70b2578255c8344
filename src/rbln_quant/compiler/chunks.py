"""How a prompt is cut for prefill. A span whose tokens all see each other, as an image's may, is one chunk."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import RblnQuantError


@dataclass(frozen=True)
class Chunk:
    start: int
    valid: int  # tokens that are not padding
    width: int  # with the padding
    bidirectional: bool = False

    def cut(self, value: Any) -> Any:
        """This chunk of a block's argument, padded with its last token: features [..., T, D], or positions [..., T]."""
        if isinstance(value, tuple):
            return tuple(self.cut(part) for part in value)
        if not isinstance(value, Tensor):
            return value
        tokens = self.start + torch.arange(self.width, device=value.device).clamp(max=self.valid - 1)
        return value.index_select(-2 if value.is_floating_point() else -1, tokens)


def bidirectional_spans(mask: Tensor, window: int | None) -> list[range]:
    """From transformers' mask [queries, keys], which must be one that the operators can apply."""
    at = torch.arange(len(mask), device=mask.device)
    last_seen = len(mask) - 1 - mask.flip(1).byte().argmax(1)
    spans: list[range] = []
    reach = at.clone()
    for token, last in enumerate(last_seen.tolist()):
        if last > token and not (spans and token in spans[-1]):
            spans.append(range(token, last + 1))
            reach[token : last + 1] = last
    applied = at <= reach[:, None]
    if window:
        applied &= at > at[:, None] - window
    if not torch.equal(applied, mask):
        raise RblnQuantError(
            "The NPU's attention cannot mask this prompt as transformers does, as when a prefix that sees itself "
            "whole is longer than the sliding window. Use a shorter prompt, or fewer images."
        )
    return spans


def plan_chunks(tokens: int, spans: list[range], *, size: int, room: int) -> list[Chunk]:
    """Chunks are padded to a multiple of `size`, as far as the cache's `room` allows."""
    parts, done = [], 0
    for span in [*spans, range(tokens, tokens)]:
        parts += [(start, min(size, span.start - start), False) for start in range(done, span.start, size)]
        if span:
            parts.append((span.start, len(span), True))
        done = span.stop
    return [
        Chunk(start, valid, width=min(math.ceil(valid / size) * size, room - start), bidirectional=bidirectional)
        for start, valid, bidirectional in parts
    ]
