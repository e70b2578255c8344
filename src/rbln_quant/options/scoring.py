"""The options of the commands that score checkpoints."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Annotated

from ..declaration import Option, Options, as_tuple
from ..errors import UsageError
from ..targets.graph import NPU
from .commands import DEFAULT_LENGTH
from .groups import BUILTIN, DATA_COLUMN, MODEL, AdapterOptions, HubOptions, MachineOptions, PathLike, WindowOption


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


_REFERENCE = Option("The float model, or the checkpoint that was converted.", path="path or name")


@dataclass(frozen=True, kw_only=True)
class _Measuring(WindowOption):
    data: Annotated[
        PathLike | Sequence[PathLike] | None,
        Option(
            f"Text to score; not the calibration text. Repeat it for more.  [default: {BUILTIN}]",
            path="path",
            repeatable=True,
        ),
    ] = None
    data_column: Annotated[str | None, DATA_COLUMN] = None
    reference: Annotated[PathLike | None, _REFERENCE] = None
    reference_revision: Annotated[str | None, Option("A Hub reference's branch, tag or commit.")] = None
    samples: Annotated[
        int, Option("Evenly spaced windows to score, of each --data.", least=1, aliases=("--windows",))
    ] = 16
    max_kl: Annotated[float | None, Option("Exit with status 1 if KL is above this.", least=0)] = None
    min_cosine: Annotated[
        float | None, Option("For an embedding model: exit with status 1 if the cosine is below this.", least=0)
    ] = None
    save: Annotated[bool, Option("Record the result in the checkpoint, for its model card and report.")] = False


@dataclass(frozen=True, kw_only=True)
class ScoringOptions(HubOptions, AdapterOptions, MachineOptions, TaskOptions, _Measuring):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data_column and not self.data:
            raise UsageError("--data-column needs --data, the file that has the column.")
        if self.reference is not None:
            return
        if self.max_kl is not None:
            raise UsageError("--max-kl needs --reference, the model to measure KL from.")
        if self.min_cosine is not None:
            raise UsageError("--min-cosine needs --reference, the model whose embeddings to compare with.")
        if self.adapter is not None:
            raise UsageError("--adapter needs --reference, the base model to merge it into.")
        if self.reference_revision is not None:
            raise UsageError("--reference-revision needs --reference, the model's Hub id.")

    @property
    def has_gate(self) -> bool:
        return self.max_kl is not None or self.min_cosine is not None


@dataclass(frozen=True)
class EvaluateOptions(ScoringOptions):
    checkpoint: Annotated[PathLike, MODEL]


@dataclass(frozen=True)
class CompareOptions(ScoringOptions):
    checkpoints: Annotated[
        PathLike | Sequence[PathLike], replace(MODEL, repeatable=True, in_recipes=True, help="Two or more checkpoints.")
    ]
    _: KW_ONLY
    reference: Annotated[PathLike, _REFERENCE] = field()  # an empty field, or the default would be inherited
    npu: Annotated[
        str | None, replace(NPU, help="Count the devices of this NPU.  [default: one that takes them all]")
    ] = None
    max_seq_len: Annotated[int | None, Option(f"For counting devices.  [default: up to {DEFAULT_LENGTH}]", least=1)] = (
        None
    )
    batch_size: Annotated[int, Option("For counting devices.", least=1)] = 1
    no_worse: Annotated[bool, Option("Exit with status 1 unless the first is within a tenth of each other's KL.")] = (
        False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        names = self.names
        if len(names) < 2:
            raise UsageError("compare needs two or more checkpoints. For one, run `rbln-quant evaluate`.")
        if twice := [name for name in names if names.count(name) > 1]:
            raise UsageError(f"{twice[0]} is given twice. Name each checkpoint once.")
        if self.revision:
            raise UsageError(
                "--revision cannot say which checkpoint it is for. Download that one, and give its folder."
            )

    @property
    def has_gate(self) -> bool:
        return self.no_worse or super().has_gate

    @property
    def names(self) -> list[str]:
        return list(map(str, as_tuple(self.checkpoints)))
