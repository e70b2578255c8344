"""Windows of any length that state some facts at their start, and ask for them at their end."""

import itertools
import random

from ..notes import Note
from ..results import BUILT_IN, RECALL
from .builtin import scoring_records
from .chats import shared_length
from .columns import Record
from .tokenizer import opening
from .windows import UNCOUNTED, Encoder, Samples

_NAMES = ("amber", "birch", "coral", "delta", "ember", "fjord", "garnet", "harbour", "indigo", "jasper", "kestrel")
_FILLERS = ("english", "code", "maths", "korean")  # in this order, so that a short window is all prose


def _fact(encoder: Encoder, name: str, code: int) -> tuple[list[int], list[int]]:
    """Its tokens, and the same with only the code counted."""
    question, answered, whole = (
        encoder.ids(Record("text", f"The {name} code is{rest}", BUILT_IN)) for rest in ("", f" {code}", f" {code}.\n")
    )
    answer = range(shared_length(question, whole), shared_length(answered, whole))
    return whole, [token if place in answer else UNCOUNTED for place, token in enumerate(whole)]


def _window(encoder: Encoder, filler: list[int], length: int, number: int) -> tuple[list[int], list[int]] | None:
    """Facts and questions each take at most a quarter of it. None if it has no room even for one."""
    chance, start = random.Random(number), opening(encoder.tokenizer)
    gap = encoder.ids(Record("text", "\n\n", BUILT_IN))
    facts = [_fact(encoder, name, chance.randrange(1000, 10000)) for name in chance.sample(_NAMES, len(_NAMES))]
    while len(facts) > 1 and sum(len(ids) for ids, _ in facts) > length // 4:
        facts.pop()
    stated = [token for ids, _ in facts for token in ids]
    room = length - len(start) - 2 * len(stated) - len(gap)
    if room < 0:
        return None
    between = itertools.islice(itertools.cycle(filler), number * room, (number + 1) * room)
    ids = [*start, *stated, *between, *gap]
    targets = [UNCOUNTED] * len(ids)
    for fact, counted in chance.sample(facts, len(facts)):
        ids += fact
        targets += counted
    return ids, targets


def recall_windows(encoder: Encoder, *, length: int, count: int) -> Samples:
    filler = [token for kind in _FILLERS for record in scoring_records(kind, None) for token in encoder.ids(record)]
    windows = [window for number in range(count) if (window := _window(encoder, filler, length, number))]
    if not windows:
        note = Note("no_recall", f"Recall was not tested, since {length} tokens have no room for a fact.")
        return Samples(BUILT_IN, [], notes=(note,), kind=RECALL)
    return Samples(BUILT_IN, [ids for ids, _ in windows], targets=[targets for _, targets in windows], kind=RECALL)
