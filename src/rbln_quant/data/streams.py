"""Reading a text file from any place in it, in bounded memory."""

import codecs
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from ..errors import RblnQuantError

SMALL = 6 * 2**20  # bytes: up to here, data is read whole
LONGEST_RECORD = 16 * 2**20  # characters

Rows = Iterator[tuple[str, Any]]  # each with the words for where it is


@dataclass
class Cursor:
    """A reader passes over the rows before `offset`, which its caller moves forward between rows."""

    offset: int = 0  # bytes into the file
    piece: int | None = None  # plain text comes in pieces of this many characters, or else whole


def _is_utf16(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


@contextmanager
def opened_text(path: Path, start: int = 0) -> Iterator[TextIO]:
    """UTF-8, or UTF-16 with its BOM, with every line ending made a newline. Only UTF-8 can start past byte 0."""
    with path.open("rb") as file:
        file.seek(start)
        if start:
            ahead = file.read(3)
            inside_character = len(ahead) - len(ahead.lstrip(bytes(range(0x80, 0xC0))))
            file.seek(start + inside_character)
        try:
            yield io.TextIOWrapper(file, "utf-16" if _is_utf16(path) else "utf-8-sig")
        except UnicodeDecodeError as error:
            raise RblnQuantError(f"{path} has bytes that cannot be decoded ({error}). Save it as UTF-8.") from None


def checked(text: str, path: Path) -> str:
    if "\0" in text:
        raise RblnQuantError(f"{path} has NUL bytes: it is binary, or UTF-16 without a BOM. Save it as UTF-8.")
    return text


def too_long(path: Path) -> RblnQuantError:
    return RblnQuantError(
        f"{path} has a record of more than {LONGEST_RECORD // 2**20} million characters, which is the limit. "
        "Split it into records, one to a line of a .jsonl file, or save its text as a .txt file."
    )


def lines(stream: TextIO, path: Path) -> Iterator[str]:
    while line := stream.readline(LONGEST_RECORD + 1):
        if len(line) > LONGEST_RECORD:
            raise too_long(path)
        yield checked(line, path)


def line_at(path: Path, start: int, number: int) -> str:
    return f"{path}, line {number} after byte {start}" if start else f"{path}, line {number}"


def in_order(path: Path, cursor: Cursor, rows_from: Callable[[TextIO, int], Rows]) -> Rows:
    """Parses every row, and yields those that the cursor wants."""
    with opened_text(path) as stream:
        for row in rows_from(stream, 0):
            if stream.buffer.tell() >= cursor.offset:
                yield row


def seeking(path: Path, cursor: Cursor, rows_from: Callable[[TextIO, int], Rows]) -> Rows:
    """Jumps to the cursor. `rows_from` is given the stream and the byte it starts at, which may be inside a row."""
    if _is_utf16(path):
        yield from in_order(path, cursor, rows_from)
        return
    while True:
        start = cursor.offset
        with opened_text(path, start) as stream:
            for row in rows_from(stream, start):
                yield row
                if cursor.offset > stream.buffer.tell():
                    break
            else:
                return


def text_rows(path: Path, cursor: Cursor, *, verbatim: bool) -> Rows:
    """Without blank lines, unless `verbatim`."""

    def pieces(stream: TextIO, start: int) -> Rows:
        while text := checked(stream.read(cursor.piece or -1), path):
            yield str(path), text if verbatim else "\n".join(line for line in text.split("\n") if line.strip())

    return seeking(path, cursor, pieces)
