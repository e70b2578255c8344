"""What --data names: a file, the training files of a folder, or a Hub data set. Needs no torch."""

import importlib.util
import itertools
import re
from dataclasses import dataclass
from pathlib import Path

from ..errors import RblnQuantError, some
from ..formats.files import local_path
from ..notes import Note
from ..options.groups import HubOptions
from .arrow_files import HUB_FORM, arrow_rows, missing_extra
from .columns import record_of
from .readers import Rows, csv_rows, json_rows, text_rows

_TEXT = (".txt", ".md")
SUFFIXES = (*_TEXT, ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")  # as `datasets` writes them
_TRAINING = {"train", "training"}  # the words by which `datasets` knows a split
_HELD_OUT = {"validation", "valid", "dev", "val", "test", "testing", "eval", "evaluation"}
_HUB_NAME = re.compile(r"hf:\w[\w.-]*(/\w[\w.-]*)?(:[^:]*){0,2}")


@dataclass(frozen=True)
class Located:
    """The files to read, or none for a Hub data set."""

    name: str
    files: list[Path]
    column: str | None
    hub: HubOptions
    verbatim: bool = False  # plain text keeps its blank lines
    notes: tuple[Note, ...] = ()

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


def locate(data: str, column: str | None, hub: HubOptions, *, scoring: bool = False) -> Located:
    """For `scoring`, a single file of no other known kind is plain text, and is taken exactly as it is."""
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
    return Located(name=data, files=files, column=column, hub=hub, verbatim=scoring and path.is_file(), notes=notes)


def check_data(data: str, column: str | None, hub: HubOptions, *, scoring: bool = False) -> None:
    """Refuse data that is absent, of an unknown kind, or whose first row cannot be read. Makes no request."""
    located = locate(data, column, hub, scoring=scoring)
    if located.files:
        for where, row in itertools.islice(located.rows(located.files[0], piece=1024), 1):
            record_of(row, column, where)
    elif not importlib.util.find_spec("datasets"):
        raise missing_extra(f"{data} is a Hub data set")
