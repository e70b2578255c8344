"""A recipe's run, for a terminal."""

from collections.abc import Callable, Iterator
from typing import Any

from ..results import RunResult
from .comparing import compared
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
    last = result["steps"][-1]
    yield ""
    yield from _SUMMARIES.get(last["step"], written)(last["result"])
