"""The records of the data: all of them where they are few, or else runs of them from evenly spaced places."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..options.groups import HubOptions
from .arrow_files import hub_rows
from .columns import Record, record_of, spelled
from .locating import Located, locate
from .streams import SMALL, Cursor

_MOST_HELD = 16 * 2**20  # characters: a compressed file may hold far more than its size suggests
_HUB_ROWS = 20_000
_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Held:
    records: list[Record]
    complete: bool = True  # false for the start of a longer Hub data set


def text_length(record: Record) -> int:
    """In characters, roughly."""
    if record.kind == "input_ids":
        return 4 * len(record.value)
    if record.kind == "messages":
        return sum(len(spelled(message["content"])) + 1 for message in record.value.messages)
    return len(record.value)


def _length(record: Record) -> int:
    """With the images that a chat's row embeds, which are held too."""
    return text_length(record) + sum(len(image) for image in record.images if isinstance(image, str | bytes))


def _records(located: Located, file: Path, cursor: Cursor) -> Iterator[Record]:
    for where, row in located.rows(file, cursor):
        if record := record_of(row, located.column, where, file.parent):
            yield record


def _hub_records(located: Located) -> Held:
    """From its start, since every row passed over would be downloaded."""
    records, held = list[Record](), 0
    for number, (where, row) in enumerate(hub_rows(located.name, located.hub)):
        if number == _HUB_ROWS or held > _MOST_HELD:
            return Held(records, complete=False)
        if record := record_of(row, located.column, where):
            records.append(record)
            held += _length(record)
    return Held(records)


def held_records(located: Located) -> Held | None:
    """None where files have too many to hold, and are to be read in `runs`."""
    if not located.files:
        return _hub_records(located)
    if sum(file.stat().st_size for file in located.files) > SMALL:
        return None
    records, held = [], 0
    for file in located.files:
        for record in _records(located, file, Cursor()):
            records.append(record)
            held += _length(record)
            if held > _MOST_HELD:
                return None
    return Held(records)


def read_records(data: str, column: str | None = None) -> list[Record] | None:
    held = held_records(locate(data, column, HubOptions()))
    return held.records if held else None


def _place(index: int, count: int, total: int) -> int:
    """A byte in the first half of its share. Exactly even steps would all meet the same text in repeated data."""
    return int((index + index * _GOLDEN % 1 / 2) * total / count)


def runs(located: Located, *, count: int, characters: int) -> Iterator[list[Record]]:
    """Up to `count` runs of neighbouring records, of at least `characters` each but for the last. None overlap."""
    sizes = [file.stat().st_size for file in located.files]
    total, passed, done = sum(sizes), 0, 0
    run, held = list[Record](), 0
    for file, size in zip(located.files, sizes, strict=True):
        cursor = Cursor(offset=max(0, _place(done, count, total) - passed), piece=characters + characters // 4)
        for record in _records(located, file, cursor) if cursor.offset < size else ():
            run.append(record)
            held += _length(record)
            if held >= characters:
                yield run
                run, held, done = [], 0, done + 1
                cursor.offset = max(0, _place(done, count, total) - passed)
                if cursor.offset >= size:
                    break
        passed += size
    if run:
        yield run
