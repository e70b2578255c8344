"""Accuracy on tasks of lm-evaluation-harness, with the simulated model as its language model."""

import copy
import glob
import importlib
import logging
import math
import os
import random
import statistics
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import huggingface_hub
import numpy as np
import torch
from jinja2 import StrictUndefined
from jinja2.sandbox import SandboxedEnvironment
from torch import Tensor

from ..data.prompts import thinking_settings
from ..data.tokenizer import added_tokens, generation_settings, opening
from ..declaration import as_tuple
from ..errors import RblnQuantError, some
from ..formats.files import local_path
from ..options.groups import HubOptions
from ..options.scoring import ScoringOptions
from ..progress import log, track
from ..results import Settings
from ..runtime.loading import ModelLoader
from . import task_files
from .thoughts import is_still_thinking, thought_end

SEED = 1234  # the harness's own default
_WAY_OUT = "Install the extra for it: pip install '.[tasks]' in a clone of rbln-quant."


def require_harness() -> None:
    try:
        for module in ("lm_eval.tasks", "lm_eval.models.huggingface"):
            importlib.import_module(module)
        import datasets
    except ImportError as error:
        raise RblnQuantError(f"--tasks needs lm-evaluation-harness ({error}). {_WAY_OUT}") from None
    if int(datasets.__version__.split(".")[0]) < 4:
        raise RblnQuantError(f"datasets {datasets.__version__} can run a data set's own code. {_WAY_OUT}")


@contextmanager
def _seeded() -> Iterator[None]:
    """Some tasks shuffle their choices or sample their answers, with the global generators."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(gpus):
        random.seed(0)
        np.random.seed(SEED)
        torch.manual_seed(SEED)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextmanager
def contained(hub: HubOptions) -> Iterator[None]:
    """The harness has no arguments for these settings, so its modules' own are changed for a while."""
    import datasets
    import lm_eval.utils

    # In the harness's own environment, a template can reach all of Python.
    sandbox = SandboxedEnvironment(undefined=StrictUndefined, keep_trailing_newline=True)
    sandbox.filters.update(lm_eval.utils.env.filters)
    settings = [
        (lm_eval.utils, "env", sandbox),
        (datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),  # a request, even for a local file
    ]
    if hub.cache_dir:
        settings.append((datasets.config, "HF_DATASETS_CACHE", local_path(hub.cache_dir)))
    if hub.local_files_only:
        settings += [(module, "HF_HUB_OFFLINE", True) for module in (datasets.config, huggingface_hub.constants)]

    with ExitStack() as stack:
        for setting in settings:
            stack.enter_context(mock.patch.object(*setting))
        if not (log.isEnabledFor(logging.INFO) and sys.stderr.isatty()):  # its bars cannot be switched off
            stack.enter_context(redirect_stderr(stack.enter_context(Path(os.devnull).open("w"))))
        # It warns of being given a loaded model, and of each long question, which we count instead.
        model_log = logging.getLogger("lm_eval.models.huggingface")
        stack.callback(model_log.setLevel, model_log.level)
        model_log.setLevel(logging.ERROR)
        stack.enter_context(redirect_stdout(sys.stderr))
        stack.enter_context(_seeded())
        yield


_GENERATION = "generate_until"
_GENERATION_BATCH = 8  # choices are scored one by one, since the harness keeps the logits of every position
_NO_FILTER = "none"


@dataclass(frozen=True)
class Outcome:
    metric: str  # with the filter after a comma, if the task has one
    accuracy: float
    stderr: float | None  # None for a single question
    by_question: list[float]  # in the same order for every model, for pairing
    still_thinking: float = 0  # the share of answers that were cut off in their thoughts


@dataclass(frozen=True)
class _Part:
    """One of the harness's tasks."""

    task: Any
    metric: str
    filter: str | None  # None for the task's first


@dataclass(frozen=True)
class Tasks:
    parts: dict[str, list[_Part]]  # by the name that is reported; a group has several
    options: ScoringOptions

    @property
    def generates(self) -> bool:
        return any(part.task.OUTPUT_TYPE == _GENERATION for parts in self.parts.values() for part in parts)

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
    task.build_all_requests(limit=limit)  # so that a fault in a template shows now
    return _Part(task, metric or _accuracies(task)[0], filter)


def _reported(loaded: Any, limit: int | None) -> Iterator[tuple[str, list[_Part]]]:
    """A group that averages over all of its questions is one result. Every other task is one by itself."""
    left = dict(loaded["tasks"])
    for name, group in loaded["groups"].items():  # the outermost comes first
        members = group.get_all_tasks()
        for average in group.aggregate_metric_list or ():
            fits = all(task.task_name in left and average.metric in _accuracies(task) for task in members)
            if members and fits and average.weight_by_size:
                filter = average.filter_list[0] if average.filter_list else None
                yield name, [_part(left.pop(task.task_name), limit, average.metric, filter) for task in members]
    yield from ((name, [_part(task, limit)]) for name, task in left.items())


def load_tasks(options: ScoringOptions) -> Tasks:
    """Fetch the data and write every prompt, so that whatever is wrong with a task shows before the long work."""
    require_harness()
    parts, hub = dict[str, list[_Part]](), options.part(HubOptions)
    way_out = "Check its definition, and that its data is on this machine or can be downloaded."
    for given in as_tuple(options.tasks):
        log.info("Loading the task %s.", given)
        with contained(hub), _explaining(f"The task {given} cannot be loaded", way_out):
            found = list(_reported(task_files.load(given), options.task_samples))
        if not found:
            raise RblnQuantError(f"The group {given} has no tasks. List some under its key `task`.")
        for name, its_parts in found:
            if name in parts:
                raise RblnQuantError(f"--tasks has two tasks named {name}. Drop or rename one.")
            parts[name] = its_parts
    return Tasks(parts, options)


def _chat_settings(tokenizer: Any, options: ScoringOptions) -> Settings:
    """For the harness's model. A special token is gone from the decoded text, so it is given by its id."""
    end = thought_end(tokenizer)
    return {
        "think_end_token": tokenizer.get_added_vocab().get(end, end),
        "chat_template_args": thinking_settings(options),
    }


def _blank_unfinished_thoughts(model: Any, tokenizer: Any) -> list[bool]:
    """The harness would take a thought that never closes for the answer. The list gets a mark for each answer."""
    generate, marks = model.generate, []

    def answering(*, input_ids: Tensor, **settings: Any) -> Tensor:
        rows, width = generate(input_ids=input_ids, **settings).clone(), input_ids.shape[1]
        for row in rows:
            marks.append(is_still_thinking(tokenizer.decode(row[:width]), tokenizer.decode(row[width:]), tokenizer))
            if marks[-1]:
                row[width:] = tokenizer.eos_token_id
        return rows

    model.generate = answering
    return marks


def _answers(part: _Part, model: Any, tokenizer: Any, *, context: int, options: ScoringOptions) -> list[Settings]:
    """The harness's record of each question, in order."""
    import lm_eval
    from lm_eval.models.huggingface import HFLM

    task, size = part.task, _GENERATION_BATCH if part.task.OUTPUT_TYPE == _GENERATION else 1
    task.set_fewshot_seed(SEED)  # so that every model gets the same worked examples
    if options.max_new_tokens and task.OUTPUT_TYPE == _GENERATION:
        task.set_config("generation_kwargs", {"max_gen_toks": options.max_new_tokens}, update=True)
    settings = _chat_settings(tokenizer, options) if options.chat else {}
    answering = HFLM(model, backend="causal", tokenizer=tokenizer, max_length=context, batch_size=size, **settings)
    loaded = {"tasks": {task.task_name: task}, "groups": {}, "group_map": {}}
    samples = lm_eval.evaluate(
        answering,
        loaded,
        limit=options.task_samples,
        bootstrap_iters=0,
        apply_chat_template=options.chat,
        fewshot_as_multiturn=options.chat,
        system_instruction=options.system if options.chat else None,
    )["samples"][task.task_name]
    kept = [sample for sample in samples if sample["filter"] == (part.filter or samples[0]["filter"])]
    responses = (response for sample in kept for each in sample["resps"] for response in each)
    if any(isinstance(each, tuple) and math.isnan(each[0]) for each in responses):  # the first choice would win
        raise RblnQuantError(f"{task.task_name}: the model's output is not a number. Check its weights and scales.")
    return sorted(kept, key=lambda sample: sample["doc_id"])


def _outcome(parts: list[_Part], answers: list[list[Settings]]) -> Outcome:
    marks = [[float(each[part.metric]) for each in found] for part, found in zip(parts, answers, strict=True)]
    by_question, stderr = [mark for of_part in marks for mark in of_part], None
    if all(len(of_part) > 1 for of_part in marks):  # pooled, as the harness does for a group
        squares = sum((len(of_part) - 1) * statistics.variance(of_part) for of_part in marks)
        stderr = math.sqrt(squares / (len(by_question) - len(marks)) / len(by_question))
    filter = answers[0][0]["filter"]
    metric = parts[0].metric if filter == _NO_FILTER else f"{parts[0].metric},{filter}"
    return Outcome(metric, statistics.fmean(by_question), stderr, by_question)


def _warn_of_long_questions(name: str, answers: list[Settings], tokenizer: Any, context: int) -> None:
    def is_cut(request: Any) -> bool:
        text = "".join(part for part in request if isinstance(part, str))
        return len(tokenizer(text, verbose=False).input_ids) - 1 > context  # the last token is only predicted

    if cut := sum(any(map(is_cut, each["arguments"])) for each in answers):
        share = f"{cut} of the {len(answers)} questions of {name}"
        log.warning("%s do not fit the model's %d positions with their answers, and lose their start.", share, context)


def _end_only_at_turns(model: Any, ends: list[int]) -> None:
    """The harness stops at a task's strings even inside a thought. It cuts the answer at them afterwards anyway."""
    generate, model.generation_config.eos_token_id = model.generate, ends
    model.generate = lambda stopping_criteria, **settings: generate(**settings)


def run_tasks(tasks: Tasks, loader: ModelLoader, tokenizer: Any, device: torch.device) -> dict[str, Outcome]:
    """The whole model is in memory for as long as this takes."""
    context, model_name = loader.source.architecture.context, loader.source.checkpoint.folder.name
    options, outcomes = tasks.options, {}
    tokenizer = copy.deepcopy(tokenizer)  # it may be given a padding token
    if opening(tokenizer) != added_tokens(tokenizer)[0]:
        tokenizer.add_bos_token = True
    with loader.whole(device) as model:
        model.tie_weights = lambda: None  # the harness calls it, which could replace the head that was loaded
        if options.chat:
            _end_only_at_turns(model, generation_settings(loader.source, tokenizer)["eos_token_id"])
        unfinished = _blank_unfinished_thoughts(model, tokenizer) if options.chat else []
        for name, parts in tasks.parts.items():
            way_out, answers = "Check the task's definition, and that the machine has memory to spare.", []
            for part in track(parts, f"{name} on {model_name}", unit="part"):
                with contained(options), _explaining(f"The task {name} failed on {model_name}", way_out):
                    answers.append(_answers(part, model, tokenizer, context=context, options=options))
            _warn_of_long_questions(name, [each for found in answers for each in found], tokenizer, context)
            outcomes[name] = replace(_outcome(parts, answers), still_thinking=fmean(unfinished or [0]))
            unfinished.clear()
    return outcomes
