"""The built-in texts, which are model-written. Their pieces are separated by a line of five equals signs."""

import json
from dataclasses import replace
from importlib import resources
from typing import Any

from .chats import Chat, UnusableChat, rendered
from .columns import Record, record_of

_WHERE = "the built-in text"


def _record(piece: str, tokenizer: Any) -> Record:
    """A piece is a chat if its turns open with `User:` and `Assistant:`, or if it is JSON with messages."""
    has_template = tokenizer is not None and tokenizer.chat_template
    if has_template and piece.startswith("User: "):
        turns = (turn.split("\nAssistant: ") for turn in f"\n{piece}".split("\nUser: ")[1:])
        pairs = (zip(("user", "assistant"), turn, strict=True) for turn in turns)
        return Record("messages", Chat([{"role": r, "content": text} for pair in pairs for r, text in pair]), _WHERE)
    if has_template and piece.startswith('{"messages":'):
        record = record_of(json.loads(piece), None, _WHERE)
        if record and takes_tools(record.value, tokenizer):
            return record
    return Record("text", piece, _WHERE)


def takes_tools(chat: Chat, tokenizer: Any) -> bool:
    """Many templates reject tools, or leave them out without a word."""
    try:
        text = rendered(chat, tokenizer)
    except UnusableChat:
        return False
    return all(tool["function"]["name"] in text for tool in chat.tools or ())


def _records(file: str, tokenizer: Any) -> list[Record]:
    text = (resources.files(__package__) / file).read_text("utf-8")
    return [_record(piece, tokenizer) for piece in text.strip().split("\n=====\n")]


def calibration_records(tokenizer: Any) -> list[Record]:
    return _records("builtin.txt", tokenizer)


def scoring_records(kind: str, tokenizer: Any) -> list[Record]:
    """Scoring adds nothing between records, so a text ends with its own blank line."""
    records = _records(f"scoring/{kind}.txt", tokenizer)
    return [replace(each, value=f"{each.value}\n\n") if each.kind == "text" else each for each in records]


def prompt_records() -> list[Record]:
    """In English and Korean, and with tools and without, in turn."""
    lines = (resources.files(__package__) / "prompts.jsonl").read_text("utf-8").splitlines()
    return [record for line in lines if (record := record_of(json.loads(line), None, _WHERE))]


def picture_chats() -> list[Chat]:
    """Drawn by tools/draw_pictures.py, with every kind in turn, so that even a few differ widely."""
    folder, chats = resources.files(__package__) / "pictures", []
    for row in map(json.loads, (folder / "chats.jsonl").read_text("utf-8").splitlines()):
        question = [{"type": "image", "image": (folder / row["image"]).read_bytes()}, row["question"]]
        chats.append(Chat([{"role": "user", "content": question}, {"role": "assistant", "content": row["answer"]}]))
    return chats
