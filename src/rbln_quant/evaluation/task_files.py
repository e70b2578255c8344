"""A task of lm-evaluation-harness, by its name or its YAML file, checked before the harness imports anything for it."""

import difflib
import glob
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from ..errors import RblnQuantError
from ..formats.files import local_path
from ..results import Settings

_SUFFIXES = (".yaml", ".yml")
# A Python class, a file of prompts with functions, a metric from the Hub, a decoding loop from the Hub, and the model
# whose tokenizer some of the harness's tasks load together with its code.
_NAMES_CODE = ("class", "use_prompt", "hf_evaluate", "custom_generate", "trust_remote_code", "pretrained", "tokenizer")
# These tasks are not marked as unsafe, but give the model's answer to sympy's parse_expr, which evaluates it as Python.
_EVALUATES_ANSWERS = "/tasks/score/math/"
_NO_CODE = "rbln-quant runs no code from a task file. Remove it, or give the name of one of the harness's tasks."


class _Loader(yaml.SafeLoader):
    pass


def _refuse_function(loader: yaml.SafeLoader, node: yaml.Node) -> None:
    raise RblnQuantError(f"{node.start_mark.name} names Python (!function {node.value}), and {_NO_CODE}")


_Loader.add_constructor("!function", _refuse_function)


@cache
def _manager() -> Any:
    """For the harness's own tasks, groups and tags, it reads some 14,000 files."""
    from lm_eval.tasks import TaskManager

    return TaskManager()


def _index() -> dict[str, Any]:
    return _manager().task_index


def _tables(value: Any) -> Iterator[Settings]:
    """Every table in a document, at any depth, but for worked examples, whose keys are a data set's columns."""
    if isinstance(value, dict):
        yield value
        value = [inner for key, inner in value.items() if key != "samples"]
    if isinstance(value, list):
        for inner in value:
            yield from _tables(inner)


def _refuse_code(table: Settings, path: Path) -> None:
    from lm_eval.api.registry import metric_registry

    for key in _NAMES_CODE:
        if table.get(key):
            raise RblnQuantError(f"{path} sets {key}, which can load Python, and {_NO_CODE}")
    if table.get("dataset_path") == "pandas":
        raise RblnQuantError(f"{path} reads pickles (dataset_path: pandas), which can run code. Save them as JSON.")
    for metric in table.get("metric_list") or ():
        if metric["metric"] not in metric_registry:
            raise RblnQuantError(
                f"{path}: the harness has no metric {metric['metric']}, and would download code for it. "
                "Use acc, acc_norm or exact_match."
            )


def _beside(folder: Path, files: Any) -> Any:
    """A data file is looked for beside the task file, and then in the working folder, as the harness does."""
    if isinstance(files, dict):
        return {split: _beside(folder, each) for split, each in files.items()}
    if isinstance(files, list):
        return [_beside(folder, each) for each in files]
    found = glob.glob(files, root_dir=folder, recursive=True)  # noqa: PTH207
    return str(Path(glob.escape(str(folder))) / files) if found else files


def _read(path: Path, including: tuple[Path, ...] = ()) -> Settings:
    """A task file, on top of the files that it includes."""
    if path in including:
        raise RblnQuantError(f"{path} includes itself. Remove that include.")
    if not path.is_file():
        raise RblnQuantError(f"{path} is not a file. Give the path of a task's YAML file.")
    try:
        with path.open("rb") as file:
            config = yaml.load(file, _Loader)
    except yaml.YAMLError as error:
        raise RblnQuantError(f"{path} is not valid YAML: {' '.join(str(error).split())}. Fix it.") from None
    if not isinstance(config, dict):
        raise RblnQuantError(f"{path} holds no keys and values, so it is not a task file. docs/tasks.md shows one.")
    for table in _tables(config):
        _refuse_code(table, path)
        if table.get("data_files"):
            table["data_files"] = _beside(path.parent, table["data_files"])
    includes = config.pop("include", [])
    merged: Settings = {}
    for name in includes if isinstance(includes, list) else [includes]:
        merged |= _read((path.parent / name).resolve(), (*including, path))
    return merged | config


def _entry(name: str) -> Any:
    if name not in _index():
        close = difflib.get_close_matches(name.lower(), _index(), 3)
        hint = f"Did you mean {' or '.join(close)}?" if close else "`lm-eval ls tasks` lists them."
        raise RblnQuantError(f"lm-evaluation-harness has no task {name}. {hint} A task file's name ends in .yaml.")
    return _index()[name]


def _named_configs(name: str) -> Iterator[Settings]:
    entry = _entry(name)
    if entry.cfg:
        yield from _configs(entry.cfg)
    else:  # a tag
        for member in sorted(entry.tags):
            yield from _configs(_entry(member).cfg)


def _members(config: Settings) -> list[Any]:
    return config["task"] if isinstance(config.get("task"), list) else []


def _configs(config: Settings) -> Iterator[Settings]:
    """This one, and for a group all that it draws on."""
    yield config
    for member in _members(config):
        if isinstance(member, str):
            yield from _named_configs(member)
            continue
        yield from _configs(member)
        name = member.get("group") or member["task"]
        if name in _index():
            yield from _named_configs(name)


def _stands_alone(config: Settings) -> bool:
    """Whether it defines all of its tasks itself, so that the harness's need not be read."""
    members = _members(config)
    return all(isinstance(each, dict) and "dataset_path" in config | each and not _members(each) for each in members)


def _executes_answers(config: Settings) -> bool:
    """In the index, a function is the path of its module."""
    return bool(config.get("unsafe_code")) or _EVALUATES_ANSWERS in str(config.get("process_results"))


def _check_runnable(name: str, configs: list[Settings]) -> None:
    if any(map(_executes_answers, configs)):
        raise RblnQuantError(
            f"The task {name} executes code that the model writes, which rbln-quant never does. Choose another task."
        )
    if any(config.get("doc_to_image") or config.get("doc_to_audio") for config in configs):
        raise RblnQuantError(f"The task {name} has images or sound, and only text is supported. Choose another task.")


def load(name: str) -> Any:
    """The harness's `tasks` and `groups` for it, with their data sets loaded."""
    from lm_eval.tasks import TaskManager

    if not (name.endswith(_SUFFIXES) or "/" in name):
        _check_runnable(name, list(_named_configs(name)))  # importing such a task's helpers already runs code
        return _manager().load(name)
    config = _read(local_path(name).resolve())
    if not isinstance(config.get("group") or config.get("task"), str):
        raise RblnQuantError(f"{name} names no task. Give it a line such as `task: my_task`.")
    alone = _stands_alone(config)
    _check_runnable(name, [config, *_members(config)] if alone else list(_configs(config)))
    with tempfile.TemporaryDirectory() as folder:  # given a dict, the harness mixes a group into its members
        (Path(folder) / "checked.yaml").write_text(yaml.safe_dump(config))
        return TaskManager(include_path=folder, include_defaults=not alone).load(config.get("group") or config["task"])
