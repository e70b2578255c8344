"""The options that name tasks of lm-evaluation-harness."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from ..errors import UsageError
from .declaration import Option, Options, as_tuple
from .groups import PathLike


def _check_task(task: object) -> None:
    if not isinstance(task, str | os.PathLike):
        raise UsageError(f"--tasks takes names of tasks and paths of their YAML files, not {task!r}.")


_TASKS = Option(
    "Tasks of lm-evaluation-harness to measure accuracy on: names, or YAML files.",
    check=_check_task,
    path="path or name",
    metavar="A,B",
    repeatable=True,
    commas=True,
)


@dataclass(frozen=True, kw_only=True)
class TaskOptions(Options):
    tasks: Annotated[PathLike | Sequence[PathLike], _TASKS] = ()
    task_samples: Annotated[
        int | None, Option("At most this many questions of each task, from the first.  [default: all]", least=1)
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        names: list[str] = []
        for given in map(os.fspath, as_tuple(self.tasks)):
            is_file = os.path.isfile(os.path.expanduser(given))  # noqa: PTH111, PTH113
            names += [given] if is_file else [name.strip() for name in given.split(",")]
        if "" in names:
            raise UsageError("--tasks has an empty name. Write it as in --tasks arc_easy,piqa, or drop the option.")
        if self.task_samples is not None and not names:
            raise UsageError("--task-samples needs --tasks, the tasks to take questions from.")
        object.__setattr__(self, "tasks", tuple(dict.fromkeys(names)))
