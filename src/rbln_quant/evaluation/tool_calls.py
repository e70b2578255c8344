"""The calls in an answer, in the spellings that chat templates teach: JSON, a name and then JSON, or tags."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ..data.chats import decoded

Call = tuple[str, dict[str, Any]]  # a tool's name, and its arguments

_TAGGED = re.compile(r'<(function|invoke)(?:=| name=")([^">]+)"?>(.*?)</\1>', re.DOTALL)
_PARAMETER = re.compile(r'<parameter(?:=| name=")([^">]+)"?>(.*?)</parameter>', re.DOTALL)
_MARKUP = 80  # characters, at most, between a name and its arguments


def _objects(text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each outermost JSON object, with the text since the brace before it."""
    done = 0
    while (start := text.find("{", done)) >= 0:
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            end = start + 1
        else:
            yield text[done:start], value
        done = end


def _json_calls(text: str, names: Sequence[str]) -> Iterator[Call]:
    unquoted = re.compile(rf"""(?<![\w"'])({"|".join(map(re.escape, names))})(?![\w"'])""")
    for before, value in _objects(text):
        arguments = decoded(value.get("arguments", value.get("parameters")))
        if value.get("name") in names and isinstance(arguments, dict):
            yield value["name"], arguments
        elif named := unquoted.findall(before[-_MARKUP:]):
            yield named[-1], value


def _tagged_calls(text: str, names: Sequence[str]) -> Iterator[Call]:
    for _, name, body in _TAGGED.findall(text):
        if name in names and not _PARAMETER.sub("", body).strip():
            yield name, {key: value.strip() for key, value in _PARAMETER.findall(body)}


def tool_calls(text: str, names: Sequence[str]) -> list[Call]:
    """Those that parse, and name one of the tools."""
    if not names:
        return []
    return list(_tagged_calls(text, names)) or list(_json_calls(text, names))
