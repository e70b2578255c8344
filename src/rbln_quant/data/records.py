"""The records of the data: all of them where they are few, or else runs of them from evenly spaced places."""

from collections.abc import Iterator

from ..options.groups import HubOptions
from .columns import Record, record_of, spelled
from .locating import Located, locate
from .streams import SMALL, Cursor

_MOST_HELD = 4 * SMALL  # characters: a compressed file or a Hub data set may hold far more than its size suggests


def _length(record: Record) -> int:
    """In characters, roughly."""
    if record.kind == "input_ids":
        return 4 * len(record.value)
    if record.kind == "messages":
        return sum(len(spelled(message["content"])) + 1 for message in record.value.messages)
    return len(record.value)


def _records(located: Located, part: int, cursor: Cursor) -> Iterator[Record]:
    for where, row in located.rows(part, cursor):
        if record := record_of(row, located.column, where):
            yield record


def all_records(located: Located) -> list[Record] | None:
    """None where they are too many to hold."""
    sizes = located.sizes()
    if sum(sizes) > SMALL:
        return None
    records, held = [], 0
    for part in range(len(sizes)):
        for record in _records(located, part, Cursor()):
            records.append(record)
            held += _length(record)
            if held > _MOST_HELD:
                return None
    return records


def read_records(data: str, column: str | None = None) -> list[Record] | None:
    return all_records(locate(data, column, HubOptions()))


def runs(located: Located, *, count: int, characters: int) -> Iterator[list[Record]]:
    """Up to `count` runs of neighbouring records, of at least `characters` each but for the last. None overlap."""
    sizes = located.sizes()
    total, passed, done = sum(sizes), 0, 0
    run, held = list[Record](), 0
    for part, size in enumerate(sizes):
        cursor = Cursor(offset=max(0, done * total // count - passed), piece=characters + characters // 4)
        for record in _records(located, part, cursor) if cursor.offset < size else ():
            run.append(record)
            held += _length(record)
            if held >= characters:
                yield run
                run, held, done = [], 0, done + 1
                cursor.offset = max(0, done * total // count - passed)
                if cursor.offset >= size:
                    break
        passed += size
    if run:
        yield run
