"""Whether tokens are varied enough to calibrate on."""

from collections import Counter

from ..errors import RblnQuantError

_PHRASE = 8  # tokens: long enough that even single bytes seldom repeat by chance
_FEWEST_PHRASES = 48  # fewer say nothing about the text
_ENOUGH_PHRASES = 400  # different ones; so chats that share a long system prompt pass
_MOST_REPEATS = 5  # of the average phrase, where there are not that many
_FEW_TOKENS, _THEIR_SHARE = 3, 0.9


def _sameness(sequences: list[list[int]]) -> str | None:
    phrases, total = set[tuple[int, ...]](), 0
    for ids in sequences:
        for start in range(len(ids) - _PHRASE + 1):
            total += 1
            if len(phrases) < _ENOUGH_PHRASES:
                phrases.add(tuple(ids[start : start + _PHRASE]))
    if total >= _FEWEST_PHRASES and len(phrases) < min(_ENOUGH_PHRASES, total / _MOST_REPEATS):
        return f"of its {total} runs of {_PHRASE} tokens, only {len(phrases)} differ"
    counts = Counter(token for ids in sequences for token in ids[1:])  # without any BOS
    commonest = counts.most_common(_FEW_TOKENS)
    share = sum(count for _, count in commonest) / max(1, counts.total())
    if counts.total() >= _FEWEST_PHRASES // 2 and share > _THEIR_SHARE:
        return f"{share:.0%} of it is made of no more than {_FEW_TOKENS} different tokens"
    return None


def check_variety(sequences: list[list[int]], origin: str) -> None:
    """Weights fitted to repeated text reproduce that text, and so report a small error, while they ruin all else."""
    if cause := _sameness(sequences):
        raise RblnQuantError(
            f"The calibration data ({origin}) is too uniform: {cause}. A model calibrated on it would fail on other "
            "text. Give varied text with --data, or leave --data out to use the built-in text."
        )
