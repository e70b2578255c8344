"""The records of the data: all of them where they are few, or else an evenly spaced sample."""

from dataclasses import dataclass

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
    """Enough for `count` sequences of `length` tokens. Whenever too many are held, every second one is let go."""
    if not located.files:
        return _hub_records(located)
    piece = length * CHARACTERS_PER_TOKEN
    records, held, stride, budget = list[Record](), 0, 1, max(SMALL, 2 * count * piece)
    found = (
        record_of(row, located.column, where, file.parent)
        for file in located.files
        for where, row in located.rows(file, piece)
    )
    for number, record in enumerate(filter(None, found)):
        if number % stride:
            continue
        records.append(record)
        held += _length(record)
        while held > budget and len(records) >= 2 * count:
            records, stride, budget = records[::2], 2 * stride, 2 * count * piece
            held = sum(map(_length, records))
    return Held(records, complete=stride == 1)
