"""The calls in an answer, in the spellings that chat templates teach: JSON, a name and then JSON, or tags."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ..data.chats import decoded

Call = tuple[str, dict[str, Any]]  # a tool's name, and its arguments

_TAGGED = re.compile(r'<(function|invoke)(?:=| name=")([^">]+)"?>(.*?)</\1>', re.DOTALL)
_PARAMETER = re.compile(r'<parameter(?:=| name=")([^">]+)"?>(.*?)</parameter>', re.DOTALL)
_OPENING = re.compile(r"\[\s*\{|\{")
_NEXT_CALL = re.compile(r"<|\[TOOL_CALLS\]")
_AFTER = re.compile(
    r" *\n\s*[^\s\]}]|\s*($|<|\[TOOL_CALLS\]|```|[;,]?\s*\{)"
)  # a call: more lines, the end, markup or a call
_BETWEEN = (
    r"(?:\s|<[^<>]*>|\[ARGS\]|\[CALL_ID\]\w+|```|json|code|commentary|analysis|[:>])*$"  # a name and its arguments
)
_MARKUP = 160  # characters before the arguments, in which their name is sought


def _values(text: str) -> Iterator[tuple[str, Any]]:
    """Each whole JSON object or list of them, with the text before it. Nothing inside a malformed one counts."""
    done = 0
    while opening := _OPENING.search(text, done):
        try:
            value, end = json.JSONDecoder().raw_decode(text, opening.start())
        except (ValueError, RecursionError):
            value, end = None, opening.end()
        if value is not None and _AFTER.match(text, end):
            yield text[done : opening.start()], value
            done = end
        elif following := _NEXT_CALL.search(text, end):
            done = following.start()
        else:
            return


def _json_calls(text: str, names: Sequence[str]) -> Iterator[Call]:
    name_before = re.compile(rf"""(?<![\w"'])({"|".join(map(re.escape, names))}){_BETWEEN}""")
    for before, value in _values(text):
        for each in value if isinstance(value, list) else [value]:
            if not isinstance(each, dict):
                continue
            arguments = decoded(each.get("arguments", each.get("parameters")))
            if each.get("name") in names and isinstance(arguments, dict):
                yield each["name"], arguments
            elif each is value and (named := name_before.search(before[-_MARKUP:])):
                yield named[1], each


def _tagged_calls(text: str, names: Sequence[str]) -> Iterator[Call]:
    for _, name, body in _TAGGED.findall(text):
        if name in names and not _PARAMETER.sub("", body).strip():
            yield name, {key: value.strip() for key, value in _PARAMETER.findall(body)}


def tool_calls(text: str, names: Sequence[str]) -> list[Call]:
    """Those that parse, and name one of the tools."""
    if not names:
        return []
    return list(_tagged_calls(text, names)) or list(_json_calls(text, names))
