"""Whether tokens are varied enough to calibrate on."""

from collections import Counter
from collections.abc import Sequence

from ..errors import RblnQuantError
from .pictured import Pictured

_PHRASE = 8  # tokens: long enough that even single bytes seldom repeat by chance
_FEWEST_PHRASES = 48  # fewer say nothing about the text
# With fewer different phrases than the key, the average one may come no more often than the value.
# Text with more than the last key passes, as chats that share a long system prompt do.
_MOST_REPEATS = {400: 5, 2048: 20}
_FEW_TOKENS, _THEIR_SHARE = 3, 0.9


def _sameness(sequences: list[list[int]]) -> str | None:
    phrases, total = set[tuple[int, ...]](), 0
    for ids in sequences:
        for start in range(len(ids) - _PHRASE + 1):
            total += 1
            if len(phrases) < max(_MOST_REPEATS):
                phrases.add(tuple(ids[start : start + _PHRASE]))
    needed = max(min(enough, total / repeats) for enough, repeats in _MOST_REPEATS.items())
    if total >= _FEWEST_PHRASES and len(phrases) < needed:
        return f"of its {total} runs of {_PHRASE} tokens, only {len(phrases)} differ"
    counts = Counter(token for ids in sequences for token in ids[1:])  # without any BOS
    commonest = counts.most_common(_FEW_TOKENS)
    share = sum(count for _, count in commonest) / max(1, counts.total())
    if counts.total() >= _FEWEST_PHRASES // 2 and share > _THEIR_SHARE:
        return f"{share:.0%} of it is made of no more than {_FEW_TOKENS} different tokens"
    return None


def _repetition(pictured: Sequence[Pictured]) -> str | None:
    """The same question about many images is varied enough."""
    different = len({sequence.digest() for sequence in pictured})
    if len(pictured) > min(_MOST_REPEATS.values()) * different:
        return f"of its {len(pictured)} chats with images, only {different} differ"
    return None


def check_variety(sequences: list[list[int]], origin: str, pictured: Sequence[Pictured] = ()) -> None:
    """Weights fitted to repeated text reproduce that text, and so report a small error, while they ruin all else."""
    if cause := _sameness(sequences) or _repetition(pictured):
        raise RblnQuantError(
            f"The calibration data ({origin}) is too uniform: {cause}. A model calibrated on it would fail on other "
            "text. Give varied text with --data, or leave --data out to use the built-in text."
        )
