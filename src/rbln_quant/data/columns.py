"""Which columns of a row are read, and the record that they make: text, a chat or token ids."""

import itertools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import RblnQuantError, some
from .chats import CHAT_COLUMNS, PAIRS, chat_of, decoded, messages_of, paired_messages, plain
from .images import column_images

_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*['"](role|content|from|value)['"]\s*:""", re.IGNORECASE)
KINDS = ("text", "messages", "input_ids")


@dataclass(frozen=True)
class Record:
    kind: str
    value: Any
    where: str
    images: tuple[Any, ...] = ()  # from the row's image column
    folder: Path | None = None  # the data file's, where the paths of images start


def spelled(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def named_columns(names: Iterable[str], column: str | None) -> list[str]:
    """Those that hold a whole record each."""
    listed = list(names)
    if column:
        return [name for name in listed if plain(name) == plain(column)]
    usual = [name for name in listed if plain(name) in KINDS]
    return usual or [name for name in listed if plain(name) in CHAT_COLUMNS]


def paired_columns(names: Iterable[str], column: str | None) -> tuple[str, str] | None:
    """The question's and the answer's, if there are both and no other column was asked for."""
    found = set(map(plain, names))
    return None if column else next((pair for pair in PAIRS if found.issuperset(pair)), None)


def no_column(where: str, names: Iterable[str], column: str | None) -> RblnQuantError:
    wanted = column or "text, messages, conversations, input_ids, instruction and output, or prompt and completion"
    return RblnQuantError(
        f"{where} has no {wanted} column, so which one to read is ambiguous. "
        f"It has: {some(names, 8)}. Name one with --data-column."
    )


def ambiguous(where: str, names: list[str]) -> RblnQuantError:
    return RblnQuantError(f"{where} is ambiguous: it has the columns {some(names)}. Keep one, or use --data-column.")


def record_of(row: Any, column: str | None, where: str, folder: Path | None = None) -> Record | None:
    """None for an empty row."""
    record = _chosen_record(row, column, where)
    if record is None:
        return None
    images = column_images(row) if isinstance(row, dict) else ()
    if record.kind != "messages":  # only a chat has a place for them, so they are counted and not held
        images = (None,) * len(images)
    return replace(record, images=images, folder=folder)


def _chosen_record(row: Any, column: str | None, where: str) -> Record | None:
    if not isinstance(row, dict) or not row:
        return _record(row, {}, name="", where=where)
    names = named_columns(row, column)
    filled = [name for name in names if row[name] is not None]
    if len(filled) > 1:
        raise ambiguous(where, filled)
    if filled:
        return _record(row[filled[0]], row, name=plain(filled[0]), where=where)
    if pair := paired_columns(row, column):
        return _record(paired_messages(row, pair, where), row, name=pair[0], where=where)
    if not names:
        raise no_column(where, row, column)
    return None


def _record(value: Any, row: dict[str, Any], *, name: str, where: str) -> Record | None:
    if (
        name != "text"
        and isinstance(value, str)
        and (name in ("messages", *CHAT_COLUMNS) or _CHAT_AS_TEXT.match(value))
    ):
        value = decoded(value)
    if value is None or value in ([], {}) or (isinstance(value, str) and not value.strip()):
        return None
    is_chat = isinstance(value, list) and not isinstance(value[0], int)  # which may take in other columns
    if re.search(r"[\ud800-\udfff]", spelled(row if row and is_chat else value)):
        raise RblnQuantError(
            f"{where} has half of a surrogate pair, as a text cut inside an emoji does. Fix or remove it."
        )
    if isinstance(value, str) and name != "text" and _CHAT_AS_TEXT.match(value):
        raise RblnQuantError(
            f"{where} holds a chat that is not valid JSON, such as Python's repr, which pandas writes. "
            "Save that column with json.dumps, or the table with to_json."
        )
    if isinstance(value, str):
        return Record("text", value.replace("\r\n", "\n"), where)
    if isinstance(value, list) and all(type(item) is int for item in value):
        mask = next((row[key] for key in row if plain(key) == "attention_mask"), None)
        if mask and (not isinstance(mask, list) or len(mask) != len(value)):
            raise RblnQuantError(f"{where}: attention_mask must be as long as input_ids. Fix or remove it.")
        return Record("input_ids", list(itertools.compress(value, mask)) if mask else value, where)
    if messages := messages_of(value):
        # A list in OpenAI's form holds its own system message; ShareGPT's has it in another column.
        with_system = name != "messages" or "from" in decoded(value[0])
        return Record("messages", chat_of(messages, row, with_system=with_system), where)
    raise RblnQuantError(
        f"{where} is neither text, a list of token ids, nor a list of messages with role and content. Fix or remove it."
    )
