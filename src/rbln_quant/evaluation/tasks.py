"""Accuracy on tasks of lm-evaluation-harness, with the simulated model answering.

The harness writes the prompts, calls the model and marks the answers. The prompts are written once, so that every model
gets the same ones.
"""

import copy
import gc
import glob
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..data.tokenizer import added_tokens, opening
from ..errors import RblnQuantError, some
from ..options.declaration import as_tuple
from ..options.groups import HubOptions
from ..options.tasks import TaskOptions
from ..progress import log, track
from ..runtime.attention import IMPLEMENTATION
from ..runtime.loading import Runnable
from .harness import SEED, contained, require_harness
from .task_files import build

_GENERATION = "generate_until"
_GENERATION_BATCH = 8  # choices are scored one by one, since the harness keeps the logits of every position
_DEFAULT_NEW_TOKENS = 256  # the harness's
_NO_FILTER = "none"


@dataclass(frozen=True)
class Outcome:
    metric: str  # with the filter after a comma, if the task has one
    accuracy: float
    stderr: float | None  # None for a single question
    by_question: list[float]  # in the same order for every model, for pairing


@dataclass(frozen=True)
class _Part:
    """One of the harness's tasks."""

    task: Any
    metric: str
    filter: str | None  # None for the task's first
    questions: list[list[Any]]  # the requests of each


@dataclass(frozen=True)
class Tasks:
    parts: dict[str, list[_Part]]  # by the name that is reported; a group has several
    hub: HubOptions

    @property
    def files(self) -> list[Path]:
        """The local files that the questions came from."""
        patterns = [
            leaf
            for parts in self.parts.values()
            for part in parts
            for leaf in _leaves((part.task.config.dataset_kwargs or {}).get("data_files"))
        ]
        return [Path(file) for pattern in patterns for file in glob.glob(pattern, recursive=True)]  # noqa: PTH207


def _leaves(files: Any) -> list[str]:
    if isinstance(files, dict | list):
        return [leaf for each in (files.values() if isinstance(files, dict) else files) for leaf in _leaves(each)]
    return [files] if files else []


@contextmanager
def _explaining(problem: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except RblnQuantError:
        raise
    except Exception as error:  # the harness passes on the exceptions of datasets, jinja2 and each task's own code
        raise RblnQuantError(f"{problem} ({type(error).__name__}: {error}). {way_out}") from error


def _accuracies(task: Any) -> list[str]:
    """The task's metrics that are the share of right answers, in its own order."""
    from lm_eval.api.metrics import mean

    def is_accuracy(metric: str) -> bool:
        return metric in ("exact_match", "em") or bool({"acc", "accuracy"} & set(metric.split("_")))

    return [metric for metric, how in task.aggregation().items() if how is mean and is_accuracy(metric)]


def _part(task: Any, limit: int | None, metric: str | None = None, filter: str | None = None) -> _Part:
    if not _accuracies(task):
        raise RblnQuantError(
            f"The task {task.task_name} measures {some(task.aggregation())}, but no accuracy. Choose one with acc, "
            "acc_norm or exact_match, averaged over its questions."
        )
    task.set_fewshot_seed(SEED)
    task.build_all_requests(limit=limit)
    questions = defaultdict(list)
    for request in task.instances:
        questions[request.doc_id].append(request)
    return _Part(task, metric or _accuracies(task)[0], filter, list(questions.values()))


def _reported(built: Any, limit: int | None) -> Iterator[tuple[str, list[_Part]]]:
    """A group that averages over all of its questions is one result. Any other is as many as it has members."""
    from lm_eval.api.group import Group

    if not isinstance(built, Group | list):
        yield built.task_name, [_part(built, limit)]
        return
    if isinstance(built, Group) and (tasks := built.get_all_tasks()):
        for average in built.aggregate_metric_list or ():
            if average.weight_by_size and all(average.metric in _accuracies(task) for task in tasks):
                filter = average.filter_list[0] if average.filter_list else None
                yield built.name, [_part(task, limit, average.metric, filter) for task in tasks]
                return
    for member in built:
        yield from _reported(member, limit)


def load_tasks(options: TaskOptions, hub: HubOptions) -> Tasks:
    """Fetch the data and write every prompt, so that whatever is wrong with a task shows before the long work."""
    require_harness()
    parts: dict[str, list[_Part]] = {}
    way_out = "Check its definition, and that its data is on this machine or can be downloaded."
    for given in as_tuple(options.tasks):
        log.info("Loading the task %s.", given)
        with contained(hub), _explaining(f"The task {given} cannot be loaded", way_out):
            found = list(_reported(build(given), options.task_samples))
        if not found:
            raise RblnQuantError(f"The group {given} has no tasks. List some under its key `task`.")
        for name, its_parts in found:
            if name in parts:
                raise RblnQuantError(f"--tasks has two tasks named {name}. Drop or rename one.")
            parts[name] = its_parts
    return Tasks(parts, hub)


def _check_lengths(name: str, parts: list[_Part], tokenizer: Any, context: int) -> None:
    """The harness cuts off the start of a question that does not fit, and fails on an answer that does not."""
    from lm_eval.models.utils import normalize_gen_kwargs

    def length(text: str, special: bool) -> int:
        return len(tokenizer(text, add_special_tokens=special, verbose=False).input_ids)

    def is_cut(request: Any) -> bool:
        if request.request_type == _GENERATION:
            answer = normalize_gen_kwargs(request.args[1], _DEFAULT_NEW_TOKENS)["max_gen_toks"]
            needed = length(request.args[0], True) + answer
        else:
            answer = length(request.args[-1], False)
            needed = length("".join(request.args), True) - 1  # the last token is only predicted
        if answer >= context:
            raise RblnQuantError(
                f"An answer in the task {name} may take {answer} tokens, and the model has only {context} positions. "
                "Choose another task, or lower max_gen_toks in the task's file."
            )
        return needed > context

    by_request = [list(map(is_cut, question)) for part in parts for question in part.questions]
    cut = list(map(any, by_request))
    if any(cut):
        share = f"{sum(cut)} of the {len(cut)} questions of {name}"
        log.warning("%s do not fit the model's %d positions with their answers, and lose their start.", share, context)


def _answer(part: _Part, model: Any, label: str) -> None:
    """Leave the model's responses in the requests, where the task's filters look for them."""
    size = _GENERATION_BATCH if part.task.OUTPUT_TYPE == _GENERATION else 1
    model.batch_size_per_gpu = size
    for start in track(range(0, len(part.questions), size), label, unit="question" if size == 1 else "step"):
        by_kind: dict[str, list[Any]] = defaultdict(list)
        for question in part.questions[start : start + size]:
            for request in question:
                request.resps, request.filtered_resps = [], {}
                by_kind[request.request_type] += [request] * request.repeats
        for kind, requests in by_kind.items():
            for request, response in zip(requests, getattr(model, kind)(requests, disable_tqdm=True), strict=True):
                if kind == "loglikelihood" and math.isnan(response[0]):  # the harness would pick the first choice
                    raise RblnQuantError(f"{label}: the model's output is not a number. Check its weights and scales.")
                request.resps.append(response)


def _marks(part: _Part) -> tuple[str, list[float]]:
    """The metric's name, and its value for each question."""
    part.task.apply_filters()
    filter = part.filter or next(iter(part.questions[0][0].filtered_resps))
    marks = []
    for question in part.questions:
        responses = [request.filtered_resps[filter] for request in sorted(question, key=lambda request: request.idx)]
        marks.append(float(part.task.process_results(question[0].doc, responses)[part.metric]))
    return part.metric if filter == _NO_FILTER else f"{part.metric},{filter}", marks


def _outcome(parts: list[_Part]) -> Outcome:
    from lm_eval.api.metrics import mean_stderr, pooled_sample_stderr

    metrics, marks = zip(*map(_marks, parts), strict=True)
    by_question = [mark for of_part in marks for mark in of_part]
    stderr = None
    if all(len(of_part) > 1 for of_part in marks):
        stderr = float(pooled_sample_stderr(list(map(mean_stderr, marks)), list(map(len, marks))))
    return Outcome(metrics[0], sum(by_question) / len(by_question), stderr, by_question)


def _for_harness(runnable: Runnable, tokenizer: Any, device: torch.device) -> Any:
    from lm_eval.models.huggingface import HFLM

    architecture = runnable.source.architecture
    # Ours leaves out a soft cap, as the SDK does, and so does transformers' SDPA.
    attention = "eager" if runnable.scheme is None and architecture.caps_attention else IMPLEMENTATION
    model = runnable.load(attention=attention).to(device)
    model.tie_weights = lambda: None  # the harness calls it, which could replace the head that was loaded
    tokenizer = copy.deepcopy(tokenizer)  # it may be given a padding token
    if opening(tokenizer) != added_tokens(tokenizer)[0]:
        tokenizer.add_bos_token = True
    return HFLM(model, backend="causal", tokenizer=tokenizer, max_length=architecture.context)


def _run(tasks: Tasks, model: Any, model_name: str) -> dict[str, Outcome]:
    outcomes = {}
    for name, parts in tasks.parts.items():
        way_out = "Check the task's definition, and that the machine has memory to spare."
        with contained(tasks.hub), _explaining(f"The task {name} failed on {model_name}", way_out):
            for part in parts:
                _answer(part, model, f"{part.task.task_name} on {model_name}")
            outcomes[name] = _outcome(parts)
    return outcomes


def run_tasks(tasks: Tasks, model: Runnable, tokenizer: Any, device: torch.device) -> dict[str, Outcome]:
    """The whole model is in memory for as long as this takes."""
    architecture, name = model.source.architecture, model.source.checkpoint.folder.name
    if architecture.headless:
        raise RblnQuantError(f"{name} is a {architecture.class_name}, with no head to answer questions. Drop --tasks.")
    for task, parts in tasks.parts.items():
        _check_lengths(task, parts, tokenizer, architecture.context)
    try:
        with contained(tasks.hub):
            return _run(tasks, _for_harness(model, tokenizer, device), name)
    finally:
        gc.collect()
        if device.type == "cuda":
            torch.cuda.empty_cache()
