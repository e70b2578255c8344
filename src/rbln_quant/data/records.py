"""The records of the data: all of them where they are few, or else an evenly spaced sample."""

import random
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

from .arrow_files import hub_rows
from .columns import Record, record_of, spelled
from .locating import Located
from .readers import LONGEST_RECORD, SMALL, too_long

CHARACTERS_PER_TOKEN = 64  # of a budget in tokens: more than any tokenizer needs
_HUB_ROWS = 20_000


@dataclass(frozen=True)
class Held:
    records: list[Record]
    complete: bool = True  # false for a sample, or for the start of a longer Hub data set


def text_length(record: Record) -> int:
    """In characters, roughly."""
    if record.kind == "input_ids":
        return 4 * len(record.value)
    if record.kind == "messages":
        return sum(len(spelled(message["content"])) + 1 for message in record.value.messages)
    return len(record.value)


def _length(record: Record) -> int:
    """With the images that a chat's row embeds, which are held too."""
    if text_length(record) > LONGEST_RECORD:
        raise too_long(record.where)
    return text_length(record) + sum(len(image) for image in record.images if isinstance(image, str | bytes))


def _hub_records(located: Located) -> Held:
    """From its start, since every row passed over would be downloaded."""
    records, held = list[Record](), 0
    for number, (where, row) in enumerate(hub_rows(located.name, located.hub)):
        if number == _HUB_ROWS or held > LONGEST_RECORD:
            return Held(records, complete=False)
        if record := record_of(row, located.column, where):
            records.append(record)
            held += _length(record)
    return Held(records)


def held_records(located: Located, *, length: int, count: int) -> Held:
    """Enough for `count` sequences of `length` tokens. One is kept of each run of rows, and runs double as needed."""
    if not located.files:
        return _hub_records(located)
    piece, enough = length * CHARACTERS_PER_TOKEN // 4, count * length * CHARACTERS_PER_TOKEN // 2
    kept, held, stride, budget = dict[int, tuple[float, Record]](), 0, 1, max(SMALL, enough)
    lots = random.Random(0)  # every nth row would be one kind of row, in a file that alternates between kinds
    found = (
        record_of(row, located.column, where, file.parent)
        for file in located.files
        for where, row in located.rows(file, piece)
    )
    for number, record in enumerate(filter(None, found)):
        run, lot = number // stride, lots.random()
        if run in kept and kept[run][0] < lot:
            continue
        held += _length(record) - (_length(kept[run][1]) if run in kept else 0)
        kept[run] = lot, record
        while held > budget and len(kept) >= 2 * count:
            pairs = groupby(kept.items(), key=lambda item: item[0] // 2)
            kept = {run: min((entry for _, entry in pair), key=itemgetter(0)) for run, pair in pairs}
            held, stride, budget = sum(_length(record) for _, record in kept.values()), 2 * stride, enough
    return Held([record for _, record in kept.values()], complete=stride == 1)
