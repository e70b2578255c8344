"""Check JSON that we wrote earlier, and that anyone may have edited since, against its type in results.py."""

import math
import types
from functools import cache
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

_NAMES = {str: "text", int: "a whole number", float: "a number", bool: "true or false", type(None): "null"}
_hints = cache(get_type_hints)


def misfit(value: Any, kind: Any, place: str = "") -> str | None:
    """The first thing about a value that does not fit a type, in words. Unknown keys are allowed."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return None
    if origin in (Union, types.UnionType):
        faults = [misfit(value, each, place) for each in arguments]
        return faults[0] if all(faults) else None
    if origin is Literal:
        return None if value in arguments else f"{place} is not one of {', '.join(arguments)}"
    if origin is list:
        if not isinstance(value, list):
            return f"{place} is not a list"
        parts = [(each, arguments[0], f"{place}[{index}]") for index, each in enumerate(value)]
    elif origin is dict or is_typeddict(kind):
        if not isinstance(value, dict):
            return f"{place} is not an object"
        prefix = f"{place}." if place else ""
        kinds = dict.fromkeys(value, arguments[1]) if origin else _hints(kind)
        if not origin and (missing := [key for key in kinds if key in kind.__required_keys__ and key not in value]):
            return f"{prefix}{missing[0]} is missing"
        parts = [(value[key], each, prefix + key) for key, each in kinds.items() if key in value]
    else:
        fits = type(value) is kind or (kind is float and type(value) is int)
        is_nan = isinstance(value, float) and math.isnan(value)
        return None if fits and not is_nan else f"{place} is not {_NAMES[kind]}"
    return next(filter(None, (misfit(*part) for part in parts)), None)
