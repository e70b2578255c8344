"""The options of the commands that score checkpoints."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Annotated, Any

from ..declaration import Option, Options, as_tuple, flag
from ..errors import UsageError
from ..results import GATES
from ..targets.graph import NPU
from .commands import DEFAULT_LENGTH
from .data import BUILTIN, InMemory, gather_data
from .groups import DATA_COLUMN, MODEL, AdapterOptions, ChatOptions, HubOptions, MachineOptions, PathLike, WindowOption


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
    chat: Annotated[bool, Option("Ask the tasks through the chat template, and leave thoughts out of answers.")] = False
    max_task_drop: Annotated[
        float | None,
        Option("Exit with status 1 if a task is more points than this below the reference.", least=0, metavar="POINTS"),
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
        if self.max_task_drop is not None and not names:
            raise UsageError("--max-task-drop needs --tasks, the tasks to gate on.")
        object.__setattr__(self, "tasks", tuple(dict.fromkeys(names)))


ANSWER_TOKENS = 256


@dataclass(frozen=True, kw_only=True)
class AnswerOptions(ChatOptions):
    answers: Annotated[
        int | None, Option("Answer this many prompts: the chats of --data, or built-in ones.", least=1, metavar="N")
    ] = None
    max_new_tokens: Annotated[
        int | None, Option(f"The longest answer.  [default: {ANSWER_TOKENS}; for a task, its own]", least=1)
    ] = None
    max_answer_drop: Annotated[
        float | None,
        Option(
            "Exit with status 1 if the share of answers that end, do not loop, or call the right tool "
            "is more points than this below the reference's.",
            least=0,
            metavar="POINTS",
        ),
    ] = None


_REFERENCE = Option("The float model, or the checkpoint that was converted.", path="path or name")


@dataclass(frozen=True, kw_only=True)
class _Measuring(WindowOption):
    data: Annotated[
        PathLike | Sequence[Any] | InMemory | None,
        Option(
            f"Text to score; not the calibration text. Repeat it for more.  [default: {BUILTIN}]",
            path="path",
            repeatable=True,
            gather=gather_data,
        ),
    ] = None
    data_column: Annotated[str | None, DATA_COLUMN] = None
    reference: Annotated[PathLike | None, _REFERENCE] = None
    reference_revision: Annotated[str | None, Option("A Hub reference's branch, tag or commit.")] = None
    samples: Annotated[
        int,
        Option(
            "Windows to score of each --data, and a quarter as many of each built-in kind.",
            least=1,
            aliases=("--windows",),
        ),
    ] = 16
    max_kl: Annotated[float | None, Option("Exit with status 1 if KL is above this on any kind of text.", least=0)] = (
        None
    )
    min_cosine: Annotated[
        float | None, Option("For an embedding model: exit with status 1 if the cosine is below this.", least=0)
    ] = None
    save: Annotated[bool, Option("Record the result in the checkpoint, for its model card and report.")] = False
    share_text: Annotated[bool, Option("Let what is saved, and the report, quote your own --data.")] = False


@dataclass(frozen=True, kw_only=True)
class ScoringOptions(HubOptions, AdapterOptions, MachineOptions, TaskOptions, AnswerOptions, _Measuring):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data_column and not self.data:
            raise UsageError("--data-column needs --data, the file that has the column.")
        self._check_chat_options()
        if self.reference is not None:
            return
        if self.max_task_drop is not None or self.max_answer_drop is not None:
            raise UsageError("A gate on a drop needs --reference, the model to measure the drop from.")
        if self.max_kl is not None:
            raise UsageError("--max-kl needs --reference, the model to measure KL from.")
        if self.min_cosine is not None:
            raise UsageError("--min-cosine needs --reference, the model whose embeddings to compare with.")
        if self.adapter is not None:
            raise UsageError("--adapter needs --reference, the base model to merge it into.")
        if self.reference_revision is not None:
            raise UsageError("--reference-revision needs --reference, the model's Hub id.")

    def _check_chat_options(self) -> None:
        if self.chat and not (self.tasks or self.answers):
            raise UsageError("--chat is for --tasks. Chats in --data always go through the template: drop it.")
        if self.answers:
            return
        if self.max_answer_drop is not None or self.tools is not None:
            raise UsageError(f"{'--max-answer-drop' if self.tools is None else '--tools'} needs --answers N.")
        if self.chat_flags and not self.chat:
            raise UsageError(f"{self.chat_flags[0]} needs --answers N, or --tasks with --chat.")
        if self.max_new_tokens and not self.tasks:
            raise UsageError("--max-new-tokens needs --answers N or --tasks.")

    @property
    def has_limit(self) -> bool:
        return any(getattr(self, name) is not None for name in GATES)

    @property
    def has_gate(self) -> bool:
        return self.has_limit

    def judges(self, *, is_first: bool) -> bool:
        """Whether a gate applies to a checkpoint. --no-worse is one only for the first."""
        return self.has_limit or (self.has_gate and is_first)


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
    choose: Annotated[bool, Option("Name the smallest that passes every gate, and fail only if none does.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        names = self.names
        if len(names) < 2:
            raise UsageError("compare needs two or more checkpoints. For one, run `rbln-quant evaluate`.")
        if twice := [name for name in names if names.count(name) > 1]:
            raise UsageError(f"{twice[0]} is given twice. Name each checkpoint once.")
        if self.choose and self.no_worse:
            raise UsageError("--no-worse judges only the first checkpoint, and --choose all alike. Drop one.")
        if self.choose and not self.has_gate:
            raise UsageError(f"--choose needs a gate to choose by: {', '.join(map(flag, GATES))}.")
        if self.revision:
            raise UsageError(
                "--revision cannot say which checkpoint it is for. Download that one, and give its folder."
            )

    @property
    def has_gate(self) -> bool:
        return self.no_worse or self.has_limit

    @property
    def names(self) -> list[str]:
        return list(map(str, as_tuple(self.checkpoints)))
