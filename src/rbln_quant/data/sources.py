"""What --data names, and its records: all of them where they are few, or else an even sample. Needs no torch."""

import importlib.util
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from ..errors import RblnQuantError, some
from ..formats.files import local_path
from ..notes import Note
from ..options.data import SUFFIXES, InMemory
from ..options.groups import HubOptions
from .columns import Record, record_of, spelled
from .readers import (
    HUB_FORM,
    LONGEST_RECORD,
    SMALL,
    Rows,
    arrow_rows,
    csv_rows,
    hub_rows,
    json_rows,
    memory_rows,
    missing_extra,
    text_rows,
    too_long,
)

_TEXT = (".txt", ".md")
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")  # as `datasets` writes them
_TRAINING = {"train", "training"}  # the words by which `datasets` knows a split
_HELD_OUT = {"validation", "valid", "dev", "val", "test", "testing", "eval", "evaluation"}
_HUB_NAME = re.compile(r"hf:\w[\w.-]*(/\w[\w.-]*)?(:[^:]*){0,2}")


@dataclass(frozen=True)
class DataSource:
    """The files to read, or none for a Hub data set and for rows in memory."""

    name: str
    files: list[Path]
    column: str | None
    hub: HubOptions
    verbatim: bool = False  # plain text keeps its blank lines
    notes: tuple[Note, ...] = ()
    in_memory: InMemory | None = None
    folder: Path | None = None  # if the files are a folder's

    @property
    def is_on_hub(self) -> bool:
        return not self.files and not self.in_memory

    def records(self, piece: int) -> Iterator[Record | None]:
        """Of local data, with None for an empty row."""
        for where, row in memory_rows(self.in_memory) if self.in_memory else ():
            yield record_of(row, self.column, where, Path())
        for file in self.files:
            for where, row in self.rows(file, piece):
                yield record_of(row, self.column, where, file.parent)

    def rows(self, path: Path, piece: int) -> Rows:
        """`piece` is for a large plain text."""
        match path.suffix.lower():
            case ".json" | ".jsonl" | ".ndjson":
                return json_rows(path, self.column)
            case ".csv" | ".tsv":
                return csv_rows(path, self.column)
            case ".parquet" | ".arrow":
                return arrow_rows(path)
            case _:
                return text_rows(path, piece=piece, verbatim=self.verbatim)


def _split(file: Path) -> str | None:
    """By the file's name, or else by that of the nearest folder that tells."""
    if file.suffix.lower() == ".md":
        return None
    for part in reversed(file.parts):
        words = set(re.split(r"[^a-z]+", part.lower()))
        if words & _HELD_OUT:
            return "held out"
        if words & _TRAINING:
            return "training"
    return None


def _describes_data(file: Path, *, beside_records: bool) -> bool:
    if file.name in _METADATA or (beside_records and file.stem.lower() in ("readme", "license")):
        return True
    saved = (file.parent / "dataset_info.json").exists()  # by `save_to_disk`
    return saved and (file.name == "state.json" or file.match("cache-*.arrow"))


def _folder_files(folder: Path, *, scoring: bool) -> tuple[list[Path], tuple[Note, ...]]:
    """The files to read, and a note of those left out."""
    visible = (f for f in sorted(folder.rglob("*")) if not any(p.startswith(".") for p in f.relative_to(folder).parts))
    found = [file for file in visible if file.suffix.lower() in SUFFIXES and file.is_file()]
    beside_records = any(file.suffix.lower() not in _TEXT for file in found)
    files = [file for file in found if not _describes_data(file, beside_records=beside_records)]
    if not files:
        raise RblnQuantError(f"{folder} has no data files. Expected: {', '.join(SUFFIXES)}.")
    splits = {file: _split(file.relative_to(folder)) for file in files}
    training, held_out = ([file for file in files if splits[file] == split] for split in ("training", "held out"))
    what = "rows"
    if scoring and training and held_out:
        files, what = held_out, "held-out rows"
    elif training and (held_out or (folder / "README.md").exists()):
        files, what = training, "training rows"
    left_out = sorted(set(found) - set(files))
    if not left_out:
        return files, ()
    read, unread = (some(str(file.relative_to(folder)) for file in group) for group in (files, left_out))
    text = f"Only the {what} of {folder} were read ({read}), not {unread}. Give --data a file to choose."
    return files, (Note("split_chosen", text, shared=f"Only the {what} of the data were read."),)


def locate(data: str | InMemory, column: str | None, hub: HubOptions, *, scoring: bool = False) -> DataSource:
    """For `scoring`, a single file of no other known kind is plain text, and is taken exactly as it is."""
    if isinstance(data, InMemory):
        return DataSource(name=str(data), files=[], column=column, hub=hub, in_memory=data)
    path, notes = local_path(data), tuple[Note, ...]()
    if path.is_dir():
        files, notes = _folder_files(path, scoring=scoring)
    elif path.is_file():
        if path.suffix.lower() not in SUFFIXES and not scoring:
            raise RblnQuantError(f"{path} is not a known kind of data file. Expected: {', '.join(SUFFIXES)}.")
        files = [path]
    elif path.exists():
        raise RblnQuantError(f"--data {data} is a pipe or a device. Save the data as a file, and give that.")
    elif data.startswith("hf:"):
        if not _HUB_NAME.fullmatch(data):
            raise RblnQuantError(f"--data {data} is not the name of a Hub data set. {HUB_FORM}")
        files = []
    else:
        raise RblnQuantError(
            f"--data {data} does not exist. Give a file, a folder, or hf:OWNER/NAME for a Hub data set."
        )
    verbatim, folder = scoring and path.is_file(), path if path.is_dir() else None
    return DataSource(name=data, files=files, column=column, hub=hub, verbatim=verbatim, notes=notes, folder=folder)


def check_data(data: str | InMemory, column: str | None, hub: HubOptions, *, scoring: bool = False) -> None:
    """Refuse data that is absent, of an unknown kind, or whose first row cannot be read. Makes no request."""
    located = locate(data, column, hub, scoring=scoring)
    if not located.is_on_hub:
        next(located.records(piece=1024), None)
    elif not importlib.util.find_spec("datasets"):
        raise missing_extra(f"{data} is a Hub data set")


CHARACTERS_PER_TOKEN = 64  # of a budget in tokens: more than any tokenizer needs
_HUB_ROWS = 20_000


@dataclass(frozen=True)
class LoadedRecords:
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


def _hub_records(located: DataSource) -> LoadedRecords:
    """From its start, since every row passed over would be downloaded."""
    records, held = list[Record](), 0
    for number, (where, row) in enumerate(hub_rows(located.name, located.hub)):
        if number == _HUB_ROWS or held > LONGEST_RECORD:
            return LoadedRecords(records, complete=False)
        if record := record_of(row, located.column, where):
            records.append(record)
            held += _length(record)
    return LoadedRecords(records)


def load_records(located: DataSource, *, length: int, count: int) -> LoadedRecords:
    """Enough for `count` sequences of `length` tokens. One is kept of each run of rows, and runs double as needed."""
    if located.is_on_hub:
        return _hub_records(located)
    piece, enough = length * CHARACTERS_PER_TOKEN // 4, count * length * CHARACTERS_PER_TOKEN // 2
    kept, held, stride, budget = dict[int, tuple[float, Record]](), 0, 1, max(SMALL, enough)
    lots = random.Random(0)  # every nth row would be one kind of row, in a file that alternates between kinds
    for number, record in enumerate(filter(None, located.records(piece))):
        run, lot = number // stride, lots.random()
        if run in kept and kept[run][0] < lot:
            continue
        held += _length(record) - (_length(kept[run][1]) if run in kept else 0)
        kept[run] = lot, record
        while held > budget and len(kept) >= 2 * count:
            pairs = groupby(kept.items(), key=lambda item: item[0] // 2)
            kept = {run: min((entry for _, entry in pair), key=itemgetter(0)) for run, pair in pairs}
            held, stride, budget = sum(_length(record) for _, record in kept.values()), 2 * stride, enough
    return LoadedRecords([record for _, record in kept.values()], complete=stride == 1)
