"""The rows of a table of delimited text."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ..errors import RblnQuantError
from .chats import CHAT_COLUMNS, plain
from .columns import ambiguous, named_columns, no_column, paired_columns
from .json_files import parsed
from .streams import LONGEST_RECORD, Cursor, Rows, in_order, line_at, lines, opened_text, seeking, too_long

_JSON_COLUMNS = ("messages", "input_ids", "attention_mask", *CHAT_COLUMNS)
_TITLE_LINES = 20
_CHUNK = 2**20  # bytes


class _Table:
    """The header is the first line that names a usable column; the delimiter is the one that makes it do so."""

    def __init__(self, path: Path, column: str | None) -> None:
        with opened_text(path) as stream:
            top = [line[:_CHUNK].rstrip("\n") for line in itertools.islice(lines(stream, path), _TITLE_LINES)]
        headers = []
        for number, line in enumerate(top, 1):
            for mark in ",;\t|":
                cells = next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])
                if named_columns(cells, column) or paired_columns(cells, column):
                    headers.append((number, mark, cells))
        if not headers:
            first = next((line for line in top if line.strip()), "")
            raise no_column(str(path), re.split(r"[,;\t]", first[:200]), column)
        self.header_line, self.mark, self.names = min(headers, key=lambda header: (header[0], -len(header[2])))
        usable = named_columns(self.names, column)
        if len(usable) > 1:
            raise ambiguous(str(path), usable)
        self.json_names = [name for name in self.names if plain(name) in _JSON_COLUMNS]
        if not set(usable) & set(self.json_names):
            self.json_names = []
        self.path, self.counted, self.quotes = path, 0, 0

    def _quotes_before(self, start: int) -> int:
        with self.path.open("rb") as file:
            file.seek(self.counted)
            while self.counted < start and (chunk := file.read(min(_CHUNK, start - self.counted))):
                self.quotes += chunk.count(b'"')
                self.counted += len(chunk)
        return self.quotes

    def _skip_to_a_row(self, remaining: Iterator[str], start: int) -> None:
        """A line break ends a row, and is not inside a cell, where an even number of quotes is before it."""
        quotes, skipped = self._quotes_before(start), 0
        for line in remaining:
            quotes, skipped = quotes + line.count('"'), skipped + len(line)
            if quotes % 2 == 0:
                return
            if skipped > _CHUNK:
                break
        raise RblnQuantError(f"{self.path} has no row that clearly starts near byte {start}.")

    def rows_from(self, stream: TextIO, start: int) -> Rows:
        remaining, before = lines(stream, self.path), 0
        if start:
            self._skip_to_a_row(remaining, start)
        else:
            remaining, before = itertools.islice(remaining, self.header_line, None), self.header_line
        reader = csv.reader(remaining, delimiter=self.mark, strict=True, skipinitialspace=True)
        try:
            for cells in reader:
                where = line_at(self.path, start, before + reader.line_num)
                if start and cells and len(cells) != len(self.names):
                    raise RblnQuantError(f"{where} may not be the start of a row.")
                yield where, self._row(cells, where)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(self.path) from None
            where = line_at(self.path, start, before + reader.line_num)
            raise RblnQuantError(f"{where} is not valid CSV ({error}). Fix it.") from None

    def _row(self, cells: list[str], where: str) -> dict[str, Any]:
        if any(cell.strip() for cell in cells[len(self.names) :]):
            raise RblnQuantError(f"{where} has more cells than the header. Quote text that holds {self.mark!r}.")
        row: dict[str, Any] = dict(itertools.zip_longest(self.names, cells[: len(self.names)], fillvalue=""))
        for name in self.json_names:
            if row[name].strip():
                row[name] = parsed(row[name], where)
        return row


def csv_rows(path: Path, column: str | None, cursor: Cursor) -> Rows:
    csv.field_size_limit(LONGEST_RECORD)
    table = _Table(path, column)
    try:
        yield from seeking(path, cursor, table.rows_from)
    except RblnQuantError:
        if not table.counted:
            raise
        # A quote in an unquoted cell upsets the count. Parsing from the top is slower, and finds any real fault.
        yield from in_order(path, cursor, table.rows_from)
