"""What `data` may be: the names of sources or, from Python, the rows themselves."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..declaration import as_tuple
from ..errors import UsageError

BUILTIN = "builtin"  # as --data names the built-in text
SUFFIXES = (".txt", ".md", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")


@dataclass(frozen=True, eq=False, repr=False)
class InMemory:
    rows: Any  # a list, or a datasets.Dataset
    number: int  # its place among the sources

    def __str__(self) -> str:
        return "data in memory" if self.number == 1 else f"data in memory ({self.number})"


def _is_dataset(value: object) -> bool:
    return any(kind.__module__.startswith("datasets.") for kind in type(value).__mro__)


def _is_a_name(text: str) -> bool:
    is_one_word = re.fullmatch(r"[!-~]*", text)
    is_a_file = "\n" not in text and text.lower().endswith(SUFFIXES)
    return bool(is_one_word or is_a_file or os.path.exists(os.path.expanduser(text)))  # noqa: PTH110, PTH111


def _is_a_row(item: object) -> bool:
    """A text, a chat, token ids, or a table's row."""
    if isinstance(item, str):
        return not _is_a_name(item)
    if isinstance(item, list | tuple):
        return bool(item) and all(type(part) is int or (isinstance(part, dict) and "role" in part) for part in item)
    return isinstance(item, Mapping) and not _is_dataset(item)


def _holds_rows(items: list[Any] | tuple[Any, ...]) -> bool:
    """Some texts are a single word, so most of the items decide."""
    if 2 * sum(map(_is_a_row, items)) <= len(items):
        return False
    for item in items:
        is_a_file = isinstance(item, str) and item.lower().endswith(SUFFIXES) and os.path.isfile(item)  # noqa: PTH113
        if is_a_file or isinstance(item, os.PathLike) or _is_dataset(item) or item == BUILTIN:
            raise UsageError(
                f"data mixes rows with the source {item}. Give the rows a list of their own: [rows, source]."
            )
    return True


def _source(item: Any, number: int) -> Any:
    if _is_dataset(item) and isinstance(item, Mapping):
        raise UsageError(f"data has the splits {', '.join(item)}. Give one, as in data[{next(iter(item), '')!r}].")
    if _is_dataset(item) and not hasattr(item, "__len__"):
        raise UsageError("data is a stream, which may have no end. Give some of its rows: list(data.take(1000)).")
    if isinstance(item, Mapping):
        raise UsageError("data is a dict. Give a list of rows, such as texts or chats.")
    return InMemory(item, number) if _is_dataset(item) or isinstance(item, list | tuple) else item


def gather_data(data: object) -> tuple[Any, ...]:
    """A list is of rows, or else of sources, each of which may be a list of rows."""
    items = as_tuple(data)
    if (isinstance(data, list) and not data) or any(isinstance(item, str) and not item for item in items):
        raise UsageError("The data is empty. Give some, or leave the option out for the built-in text.")
    if isinstance(data, list | tuple) and _holds_rows(items):
        return (InMemory(items, 1),)
    return tuple(_source(item, number) for number, item in enumerate(items, 1))


def data_sources(data: object) -> list[str | InMemory | None]:
    """Each one once, with None for the built-in text. A file of that name is ./builtin, or a Path."""
    given = as_tuple(data) or (BUILTIN,)
    named = (None if each == BUILTIN else each if isinstance(each, InMemory) else os.fspath(each) for each in given)
    return list(dict.fromkeys(named))
