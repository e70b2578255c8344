"""A recipe's run, for a terminal."""

from collections.abc import Callable, Iterator
from typing import Any

from ..results import RunResult
from .comparing import choice, compared
from .summaries import compiled, evaluated, reported, row, written

_SUMMARIES: dict[str, Callable[[Any], Iterator[str]]] = {
    "evaluate": evaluated,
    "compare": compared,
    "compile": compiled,
    "report": reported,
}


def ran(result: RunResult) -> Iterator[str]:
    for step in result["steps"]:
        yield row(step["step"], "up to date" if step["skipped"] else "done")
    for step in result["steps"][:-1]:
        if step["step"] == "compare" and (lines := choice(step["result"])):
            yield from ["", *lines]
    last = result["steps"][-1]
    yield ""
    yield from _SUMMARIES.get(last["step"], written)(last["result"])
