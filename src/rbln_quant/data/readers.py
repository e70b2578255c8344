"""The rows of a text, JSON, CSV, Parquet or Arrow file or of a Hub data set, in one pass."""

import csv
import importlib
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from ..errors import RblnQuantError
from ..formats.files import local_path
from ..options.data import InMemory
from ..options.groups import HubOptions
from .chats import CHAT_COLUMNS, messages_of, plain
from .columns import KINDS, ambiguous, named_columns, no_column, paired_columns

SMALL = 6 * 2**20  # bytes of a file, or characters of its records, that are held whole
LONGEST_RECORD = 16 * 2**20  # characters
_JSON_COLUMNS = ("messages", "input_ids", "attention_mask", *CHAT_COLUMNS)
_TITLE_LINES = 20
_ARRAY = re.compile(r'\s*(?:\{\s*"([^".]*)"\s*:\s*)?\[\s*[^\d\s]')  # [...] or {"data": [...]}, but not token ids

Rows = Iterator[tuple[str, Any]]  # each with the words for where it is


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    with path.open("rb") as file:
        try:
            yield io.TextIOWrapper(file, json.detect_encoding(file.peek(4)))
        except UnicodeError as error:
            raise RblnQuantError(f"{path} has bytes that cannot be decoded ({error}). Save it as UTF-8.") from None


def _checked(text: str, path: Path) -> str:
    if "\0" in text:
        raise RblnQuantError(f"{path} has NUL bytes: it is binary, or UTF-16 without a BOM. Save it as UTF-8.")
    if len(text) > LONGEST_RECORD:
        raise too_long(path)
    return text


def too_long(where: object) -> RblnQuantError:
    return RblnQuantError(
        f"{where} has a record of more than {LONGEST_RECORD // 2**20} million characters, which is the limit. "
        "Split it into records, one to a line of a .jsonl file, or save its text as a .txt file."
    )


def _lines(stream: TextIO, path: Path) -> Iterator[str]:
    while line := stream.readline(LONGEST_RECORD + 1):
        yield _checked(line, path)


def text_rows(path: Path, *, piece: int, verbatim: bool) -> Rows:
    """A large file comes in pieces of so many characters. Blank lines are left out, unless `verbatim`."""
    size = SMALL if path.stat().st_size <= SMALL else min(piece, SMALL)
    with _opened(path) as stream:
        while text := _checked(stream.read(size), path):
            yield str(path), text if verbatim else "\n".join(line for line in text.split("\n") if line.strip())


def _parsed(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RblnQuantError(f"{where} is not valid JSON ({error}). Fix or remove it.") from None


def _has_a_record_to_a_line(stream: TextIO) -> bool:
    """Whether there are several lines, and the first does not leave a list or an object open."""
    filled = (line for line in iter(lambda: stream.readline(LONGEST_RECORD), "") if line.strip())
    first = next(filled, "")
    if not first.endswith("\n") or not next(filled, ""):
        return not first
    try:
        json.loads(first)
    except (ValueError, RecursionError) as error:
        return getattr(error, "pos", 0) < len(first.rstrip())
    return True


def _document_rows(document: Any, column: str | None) -> list[Any]:
    if isinstance(document, list) and all(type(item) is int for item in document):
        return [document]
    if isinstance(document, dict) and len(document) == 1:
        ((key, inner),) = document.items()
        if isinstance(inner, list) and plain(key) not in (*KINDS, plain(column or "")) and not messages_of(inner):
            return inner  # {"data": [...]}
        if isinstance(inner, list) and all(isinstance(item, str | list) for item in inner):
            return [{key: item} for item in inner]  # a column
    return document if isinstance(document, list) else [document]


def _with_one_key(events: Iterable[tuple[str, str, Any]], path: Path, key: str) -> Iterator[tuple[str, str, Any]]:
    for event in events:
        prefix, kind, value = event
        if not prefix and kind == "map_key" and value != key:
            raise RblnQuantError(
                f"{path} is one object with several keys, among them {key} and {value}, so its records cannot be told. "
                "Save them as a list, or one to a line of a .jsonl file."
            )
        yield event


def _array_rows(stream: TextIO, path: Path, key: str | None) -> Iterator[Any]:
    import ijson

    file = ijson.from_iter(text.encode() for text in iter(lambda: stream.read(2**16), ""))
    try:
        if key is None:
            yield from ijson.items(file, "item", use_float=True)
        else:
            yield from ijson.items(_with_one_key(ijson.parse(file, use_float=True), path, key), f"{key}.item")
    except ijson.JSONError as error:
        raise RblnQuantError(f"{path} is not valid JSON ({str(error).splitlines()[0]}). Fix or remove it.") from None


def json_rows(path: Path, column: str | None) -> Rows:
    """One document, or a record to a line, whatever the file's name says."""
    with _opened(path) as stream:
        by_line = _has_a_record_to_a_line(stream)
        stream.seek(0)
        if by_line:
            for number, line in enumerate(_lines(stream, path), 1):
                if line.strip():
                    yield f"{path}, line {number}", _parsed(line, f"{path}, line {number}")
            return
        array = _ARRAY.match(stream.read(2**12)) if path.stat().st_size > SMALL else None
        stream.seek(0)
        rows: Iterable[Any]
        if array:
            rows = _array_rows(stream, path, array[1])
        else:
            rows = _document_rows(_parsed(_checked(stream.read(LONGEST_RECORD + 1), path), str(path)), column)
        yield from ((f"{path}, record {number}", row) for number, row in enumerate(rows, 1))


def _header(top: list[str], path: Path, column: str | None) -> tuple[int, str, list[str]]:
    """Its line, the delimiter and the names. It is the first line that names a usable column, below any titles."""
    headers = []
    for mark in ",;\t|":
        widest = 0
        for number, line in enumerate(top, 1):
            cells = next(csv.reader([line.rstrip("\n")], delimiter=mark, skipinitialspace=True), [])
            is_below_a_table = widest >= max(2, len(cells))
            if not is_below_a_table and (named_columns(cells, column) or paired_columns(cells, column)):
                headers.append((number, mark, cells))
            widest = max(widest, sum(bool(cell.strip()) for cell in cells))
    if not headers:
        first = next((line for line in top if line.strip()), "")
        raise no_column(str(path), re.split(r"[,;\t]", first[:200].strip()), column)
    return min(headers, key=lambda header: (header[0], -len(header[2])))


def csv_rows(path: Path, column: str | None) -> Rows:
    csv.field_size_limit(LONGEST_RECORD)
    with _opened(path) as stream:
        lines = _lines(stream, path)
        top = list(itertools.islice(lines, _TITLE_LINES))
        above, mark, names = _header(top, path, column)
        if len(usable := named_columns(names, column)) > 1:
            raise ambiguous(str(path), usable)
        holds_json = any(plain(name) in _JSON_COLUMNS for name in usable)
        reader = csv.reader(itertools.chain(top[above:], lines), delimiter=mark, strict=True, skipinitialspace=True)
        try:
            for cells in reader:
                where = f"{path}, line {above + reader.line_num}"
                if any(cell.strip() for cell in cells[len(names) :]):
                    raise RblnQuantError(f"{where} has more cells than the header. Quote text that holds {mark!r}.")
                row: dict[str, Any] = dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))
                for name in names if holds_json else ():
                    if plain(name) in _JSON_COLUMNS and row[name].strip():
                        row[name] = _parsed(row[name], where)
                yield where, row
        except csv.Error as error:
            raise RblnQuantError(
                f"{path}, line {above + reader.line_num} is not valid CSV ({error}). Fix it."
            ) from None


HUB_FORM = "The form is hf:OWNER/NAME[:SUBSET[:SPLIT]]."
_BATCH_ROWS = 32
_EXTRA = "Install the extra for it: pip install '.[data]' in a clone of rbln-quant, or pip install pyarrow datasets."


def missing_extra(subject: str) -> RblnQuantError:
    return RblnQuantError(f"{subject}. {_EXTRA}")


def _imported(name: str, subject: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise missing_extra(subject) from None


def _without_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None or key == "content"}
    return value


def _as_written(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each nested object the fields of all the others, as nulls."""
    return {name: _without_nulls(value) for name, value in row.items()}


def arrow_rows(path: Path) -> Rows:
    """Of a Parquet file, or of the Arrow stream that `save_to_disk` writes."""
    kind = "Parquet" if path.suffix.lower() == ".parquet" else "an Arrow stream"
    pyarrow, parquet = (_imported(name, f"{path} is {kind}") for name in ("pyarrow", "pyarrow.parquet"))
    try:
        with pyarrow.OSFile(str(path)) as file:
            if kind == "Parquet":
                batches = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(_BATCH_ROWS)
            else:
                batches = pyarrow.ipc.open_stream(file)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield f"{path}, row {number}", _as_written(row)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise RblnQuantError(f"{path} is not valid as {kind} ({error}). Export it again.") from None


def memory_rows(data: InMemory) -> Rows:
    """A data set is read as Arrow, whatever its format, so that no image is decoded or fetched."""
    rows = data.rows
    if hasattr(rows, "with_format"):  # which a list or a column has not
        rows = (_as_written(row) for batch in rows.with_format("arrow").iter(_BATCH_ROWS) for row in batch.to_pylist())
    for number, row in enumerate(rows, 1):
        yield f"{data}, row {number}", list(row) if isinstance(row, tuple) else row


@contextmanager
def _offline(*settings: Any) -> Iterator[None]:
    """`load_dataset` has no argument that stops every request. These modules' switches do."""
    before = [module.HF_HUB_OFFLINE for module in settings]
    for module in settings:
        module.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        for module, value in zip(settings, before, strict=True):
            module.HF_HUB_OFFLINE = value


def _hub_stream(data: str, hub: HubOptions) -> Iterator[dict[str, Any]]:
    import huggingface_hub

    datasets = _imported("datasets", f"{data} is a Hub data set")
    name, subset, split = [*data.split(":")[1:], "", ""][:3]
    cache = str(local_path(hub.cache_dir)) if hub.cache_dir else None

    def load(place: str) -> Any:
        stream = datasets.load_dataset(place, subset or None, split=split or "train", streaming=True, cache_dir=cache)
        return stream.decode(False) if stream.features else stream  # decoding an image may fetch its URL

    if not (hub.local_files_only or huggingface_hub.constants.HF_HUB_OFFLINE):
        yield from load(name)
        return
    with _offline(datasets.config, huggingface_hub.constants):
        stream = None
        with suppress(FileNotFoundError):  # the files are not in the Hub's cache, but `datasets` has its own
            stream = load(
                huggingface_hub.snapshot_download(name, repo_type="dataset", cache_dir=cache, local_files_only=True)
            )
        try:
            stream = load(name) if stream is None else stream
        except ConnectionError:
            option = f" --cache-dir {cache}" if cache else ""
            raise RblnQuantError(
                f"{data} is not in the cache, and --local-files-only or HF_HUB_OFFLINE rules out the network. "
                f"Fetch it first (hf download {name} --repo-type dataset{option}), or give --data a file."
            ) from None
    yield from stream


def hub_rows(data: str, hub: HubOptions) -> Rows:
    try:
        for number, row in enumerate(_hub_stream(data, hub), 1):
            yield f"{data}, row {number}", _as_written(row)
    except RblnQuantError:
        raise
    except Exception as error:  # the library passes on its file systems' and parsers' own exceptions
        raise RblnQuantError(f"{data} cannot be read ({error}). {HUB_FORM}") from None
