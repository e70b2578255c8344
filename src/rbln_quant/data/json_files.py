"""The rows of a JSON file: one document or one record to a line, whatever the file's name says."""

import itertools
import json
import re
from pathlib import Path
from typing import Any, TextIO

from ..errors import RblnQuantError
from .chats import messages_of, plain
from .columns import KINDS, named_columns
from .streams import LONGEST_RECORD, SMALL, Cursor, Rows, checked, line_at, lines, opened_text, seeking, too_long

_CHUNK = 2**18  # characters
_OPENING = re.compile(r'\s*(?:\{\s*"([^"]*)"\s*:\s*)?\[\s*')  # of [...] or {"data": [...]}
_SEPARATOR = re.compile(r"\s*([,\]])\s*")


def _invalid(where: str, cause: object) -> RblnQuantError:
    return RblnQuantError(f"{where} is not valid JSON ({cause}). Fix or remove it.")


def parsed(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _invalid(where, error) from None


def json_rows(path: Path, column: str | None, cursor: Cursor) -> Rows:
    size = path.stat().st_size
    if _has_a_record_to_a_line(path):
        yield from _line_rows(path, cursor)
    elif size > SMALL:
        yield from _array_rows(path, column, cursor)
    else:
        rows = _document(path, column)
        for number, row in enumerate(rows, 1):
            if number * size >= cursor.offset * len(rows):
                yield f"{path}, record {number}", row


def _has_a_record_to_a_line(path: Path) -> bool:
    """Whether there are several lines, and the first does not leave a list or an object open."""
    with opened_text(path) as stream:
        filled = (line for line in iter(lambda: stream.readline(LONGEST_RECORD), "") if line.strip())
        first = checked(next(filled, ""), path)
        if not first:
            return True
        if not first.endswith("\n") or not next(filled, ""):
            return False
    try:
        json.loads(first)
    except json.JSONDecodeError as error:
        return error.pos < len(first.rstrip())
    except (ValueError, RecursionError):
        pass
    return True


def _line_rows(path: Path, cursor: Cursor) -> Rows:
    def rows_from(stream: TextIO, start: int) -> Rows:
        whole_lines = itertools.islice(lines(stream, path), 1 if start else 0, None)
        for number, line in enumerate(whole_lines, 1):
            if line.strip():
                where = line_at(path, start, number)
                yield where, parsed(line, where)

    return seeking(path, cursor, rows_from)


def _document(path: Path, column: str | None) -> list[Any]:
    with opened_text(path) as stream:
        rows = parsed(checked(stream.read(), path), str(path))
    if isinstance(rows, list) and all(type(item) is int for item in rows):
        return [rows]
    if isinstance(rows, dict) and len(rows) == 1:
        ((key, inner),) = rows.items()
        if isinstance(inner, list) and plain(key) not in (*KINDS, plain(column or "")) and not messages_of(inner):
            return inner  # {"data": [...]}
        if isinstance(inner, list) and all(isinstance(item, str | list) for item in inner):
            return [{key: item} for item in inner]  # a column
    return rows if isinstance(rows, list) else [rows]


def _array_rows(path: Path, column: str | None, cursor: Cursor) -> Rows:
    """Decodes one item at a time. No place inside an array can be recognized, so all are passed through."""
    decode, size = json.JSONDecoder().raw_decode, path.stat().st_size
    with opened_text(path) as stream:
        text = stream.read(_CHUNK)
        opening = _OPENING.match(text)
        if not opening or text[opening.end() :][:1].isdigit():  # one record
            if size > LONGEST_RECORD:
                raise too_long(path)
            yield from ((str(path), row) for row in _document(path, column))
            return
        key, position, number = opening[1], opening.end(), 1
        is_column = key and named_columns([key], column)
        chunk_start, chunk_end = 0, stream.buffer.tell()
        while True:
            cause = "a comma or the closing bracket is missing"
            try:
                row, end = decode(text, position)
                separator = _SEPARATOR.match(text, end)
            except (ValueError, RecursionError) as error:
                cause, separator = getattr(error, "msg", str(error)), None
            if not separator:  # the item goes on in the next chunk, or is broken
                text, position = text[position:].lstrip(), 0
                if len(text) > LONGEST_RECORD and cause.startswith("Unterminated string"):
                    raise too_long(path)
                if len(text) > LONGEST_RECORD:
                    raise _invalid(f"{path}, record {number}", f"{cause}, or it is over the limit of 16 MB")
                more = stream.read(max(_CHUNK, len(text)))
                if not more:
                    raise _invalid(f"{path}, record {number}", cause)
                text = (text + more).lstrip()
                chunk_start, chunk_end = chunk_end, stream.buffer.tell()
                continue
            if chunk_start + (chunk_end - chunk_start) * end // len(text) >= cursor.offset:
                yield f"{path}, record {number}", {key: row} if is_column and not isinstance(row, dict) else row
            if separator[1] == "]":
                break
            position, number = separator.end(), number + 1
        if (text[separator.end() :] + stream.read(_CHUNK)).strip() != ("" if key is None else "}"):
            raise RblnQuantError(f"{path} has more after its list of records. Save it as .jsonl, a record to a line.")
