"""Calibration files as a stream of records: text, chat messages or token ids."""

import codecs
import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import RblnQuantError, some

KINDS = ("text", "messages", "input_ids")
SUFFIXES = (".txt", ".md", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_HUB_RECORDS = 20_000  # read from the start of a Hub data set
_EXTRA = "Install the extra for it: pip install '.[data]' in a clone of rbln-quant, or pip install pyarrow datasets."


@dataclass(frozen=True)
class Record:
    kind: str
    value: Any
    where: str


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with its BOM, with every line ending made a newline."""
    data = path.read_bytes()
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except UnicodeDecodeError as error:
        raise RblnQuantError(f"{path} has bytes that cannot be decoded ({error}). Save it as UTF-8.") from None
    if "\0" in text:
        raise RblnQuantError(f"{path} has NUL bytes: it is binary, or UTF-16 without a BOM. Save it as UTF-8.")
    return text


def read_records(data: str, column: str | None = None) -> list[Record]:
    path = Path(data).expanduser()
    if path.is_dir():
        visible = (f for f in sorted(path.rglob("*")) if not any(p.startswith(".") for p in f.relative_to(path).parts))
        files = [file for file in visible if file.suffix.lower() in SUFFIXES and file.is_file()]
        if not files:
            raise RblnQuantError(f"{path} has no data files. Expected: {', '.join(SUFFIXES)}.")
        rows: Iterable[tuple[str, Any]] = (row for file in files for row in _file_rows(file, column))
    elif path.exists():
        rows = _file_rows(path, column)
    elif data.startswith("hf:"):
        rows = _hub_rows(data)
    else:
        raise RblnQuantError(
            f"--data {data} does not exist. Give a file, a folder, or hf:OWNER/NAME for a Hub data set."
        )
    return [record for where, row in rows if (record := _record(row, column, where))]


def _file_rows(path: Path, column: str | None) -> Iterator[tuple[str, Any]]:
    match path.suffix.lower():
        case ".txt" | ".md":
            yield str(path), "\n".join(line for line in read_text(path).split("\n") if line.strip())
        case ".json" | ".jsonl" | ".ndjson":
            yield from _json_rows(read_text(path), path, column)
        case ".csv" | ".tsv":
            yield from _table_rows(read_text(path), path, column)
        case ".parquet":
            yield from _parquet_rows(path)
        case _:
            raise RblnQuantError(f"{path} is not a known kind of data file. Expected: {', '.join(SUFFIXES)}.")


def _json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RblnQuantError(f"{where} is not valid JSON ({error}). Fix or remove it.") from None


def _json_lines(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield (where := f"{path}, line {number}"), _json(line, where)


def _json_rows(text: str, path: Path, column: str | None) -> Iterator[tuple[str, Any]]:
    """One document or one record to a line, whatever the file's name says."""
    try:
        rows = json.loads(text)
    except (ValueError, RecursionError):
        first = text.strip().partition("\n")[0].strip()
        if first in ("[", "{"):  # an indented document, which is better described by its own error
            _json(text, str(path))
        yield from _json_lines(text, path)
        return
    if isinstance(rows, list) and all(type(item) is int for item in rows):
        rows = [rows]
    if isinstance(rows, dict) and len(rows) == 1:
        ((key, inner),) = rows.items()
        if isinstance(inner, list) and _plain(key) not in (*KINDS, _plain(column or "")):
            rows = inner  # {"data": [...]}
        elif isinstance(inner, list) and all(isinstance(item, str | list) for item in inner):
            rows = [{key: item} for item in inner]  # a column
    for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
        yield f"{path}, record {number}", row


def _table_rows(text: str, path: Path, column: str | None) -> Iterator[tuple[str, Any]]:
    """The header is the first line that names a usable column; the delimiter is the one that makes it do so."""
    wanted, lines = {_plain(column)} if column else set(KINDS), text.split("\n")
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    headers = [
        (start, -len(cells), mark)
        for start, line in enumerate(lines[:20])
        for mark in ",;\t|"
        if wanted & set(map(_plain, cells := next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])))
    ]
    if not headers:
        first = next((line for line in lines if line.strip()), "")
        raise _no_column(f"{path}", re.split(r"[,;\t]", first[:200]), column)
    start, _, mark = min(headers, key=lambda header: header[:2])
    reader = csv.reader(io.StringIO("\n".join(lines[start:])), delimiter=mark, strict=True, skipinitialspace=True)
    try:
        names = next(reader)
        if len(usable := [name for name in names if _plain(name) in wanted]) > 1:
            raise _ambiguous(str(path), usable)
        for cells in reader:
            where = f"{path}, line {start + reader.line_num}"
            if any(cell.strip() for cell in cells[len(names) :]):
                raise RblnQuantError(f"{where} has more cells than the header. Quote text that holds {mark!r}.")
            row: dict[str, Any] = dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))
            for name in names:
                if _plain(name) in (*KINDS[1:], "attention_mask") and row[name].strip():
                    row[name] = _json(row[name], where)
            yield where, row
    except csv.Error as error:
        raise RblnQuantError(f"{path}, line {start + reader.line_num} is not valid CSV ({error}). Fix it.") from None


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise RblnQuantError(f"{path} is Parquet. {_EXTRA}") from None
    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except pyarrow.ArrowException as error:
        raise RblnQuantError(f"{path} is not valid Parquet ({error}). Export it again.") from None
    for number, row in enumerate(rows, 1):
        yield f"{path}, row {number}", row


def _hub_rows(data: str) -> Iterator[tuple[str, Any]]:
    name, subset, split = [*data.split(":")[1:], "", ""][:3]
    try:
        import datasets
    except ImportError:
        raise RblnQuantError(f"{data} is a Hub data set. {_EXTRA}") from None
    try:
        stream = datasets.load_dataset(name, subset or None, split=split or "train", streaming=True)
        rows = list(itertools.islice(stream, _HUB_RECORDS))
    except Exception as error:  # the library passes on its file systems' and parsers' own exceptions
        raise RblnQuantError(f"{data} cannot be read ({error}). The form is hf:OWNER/NAME[:SUBSET[:SPLIT]].") from None
    for number, row in enumerate(rows, 1):
        yield f"{data}, row {number}", row


def _plain(key: str) -> str:
    return key.strip().lower()


def _no_column(where: str, names: Iterable[str], column: str | None) -> RblnQuantError:
    return RblnQuantError(
        f"{where} has no {column or 'text, messages or input_ids'} column, so which one to read is ambiguous. "
        f"It has: {some(names, 8)}. Name one with --data-column."
    )


def _ambiguous(where: str, names: list[str]) -> RblnQuantError:
    return RblnQuantError(f"{where} is ambiguous: it has the columns {some(names)}. Keep one, or use --data-column.")


def _record(row: Any, column: str | None, where: str) -> Record | None:
    """None for an empty row."""
    value, mask = row, None
    if isinstance(row, dict) and row:
        names = [key for key in row if _plain(key) in ([_plain(column)] if column else KINDS)]
        if not names:
            raise _no_column(where, row, column)
        if len(filled := [name for name in names if row[name] is not None]) > 1:
            raise _ambiguous(where, filled)
        value = row[filled[0]] if filled else None
        mask = next((row[key] for key in row if _plain(key) == "attention_mask"), None)

    if value is None or value in ([], {}) or (isinstance(value, str) and not value.strip()):
        return None
    if re.search(
        r"[\ud800-\udfff]", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    ):
        raise RblnQuantError(
            f"{where} has half of a surrogate pair, as a text cut inside an emoji does. Fix or remove it."
        )
    if isinstance(value, str):
        return Record("text", value.replace("\r\n", "\n"), where)
    if isinstance(value, list) and all(type(item) is int for item in value):
        if mask and (not isinstance(mask, list) or len(mask) != len(value)):
            raise RblnQuantError(f"{where}: attention_mask must be as long as input_ids. Fix or remove it.")
        return Record("input_ids", list(itertools.compress(value, mask)) if mask else value, where)
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        messages = [{_plain(key): part for key, part in item.items()} for item in value]
        if all(isinstance(message.get("role"), str) and "content" in message for message in messages):
            return Record("messages", [message | {"role": _plain(message["role"])} for message in messages], where)
    raise RblnQuantError(
        f"{where} is neither text, a list of token ids, nor a list of messages with role and content. Fix or remove it."
    )
