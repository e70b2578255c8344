"""Read and validate a recipe file. A step's keys are its function's arguments, so the two cannot drift apart."""

import difflib
import inspect
import tomllib
import typing
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from .. import api
from ..compiler.options import Options, resolve
from ..errors import RblnQuantError, UsageError, check_choice
from ..formats.checkpoint import open_checkpoint
from ..formats.describe import describe
from ..planning import make_plan
from ..recipe import Recipe
from ..sizes import parse_size
from ..target import SDKS

VERSION = 1
# In the order in which they run.
FUNCTIONS: dict[str, Callable[..., dict[str, Any]]] = {
    "convert": api.convert,
    "quantize": api.quantize,
    "calibrate": api.calibrate_scales,
    "evaluate": api.evaluate,
    "report": api.report,
    "compile": api.compile,
}
WRITERS = ("convert", "quantize", "calibrate")
_SHARED = {"npu": str, "sdk": str, "device": str, "cache_dir": str, "local_files_only": bool}
_TOP = {"version": int, "source": str, "revision": str} | _SHARED
_NOT_IN_RECIPES = ("source", "checkpoint", "overwrite", "revision", "push_to_hub", "public")
_PATHS = ("source", "reference", "output", "data", "cache_dir", "sdk_python")
_MAY_BE_NAMES = ("source", "reference", "sdk_python")  # of a Hub repository, or of a program on PATH


@dataclass(frozen=True)
class Step:
    name: str
    model: str  # the source, or the output of the step before
    arguments: dict[str, Any]


def _checked(table: dict[str, Any], types: dict[str, Any], where: str, base: Path) -> dict[str, Any]:
    values = {}
    for written, value in table.items():
        key = written.replace("-", "_")
        if key not in types:
            raise _unknown(where, written, types)
        kinds = typing.get_args(types[key]) or (types[key],)
        value = str(value) if key == "sdk" and isinstance(value, float) else value
        if type(value) not in kinds and not (type(value) is int and float in kinds):
            wanted = {str: "a string", int: "a whole number", float: "a number", bool: "true or false"}
            raise RblnQuantError(f"{where}: {written} must be {wanted.get(kinds[0], 'a table')}, not {value!r}.")
        if key in _PATHS and not value.startswith("hf:"):
            path = base / Path(value).expanduser()
            value = value if key in _MAY_BE_NAMES and not path.exists() and not value.startswith(".") else str(path)
        values[key] = value
    return values


def _unknown(where: str, key: str, known: Iterable[str]) -> RblnQuantError:
    close = difflib.get_close_matches(key.lower(), list(known), 1)
    hint = f"Did you mean {close[0]}?" if close else f"Known keys: {', '.join(known)}."
    return RblnQuantError(f"{where}: unknown key {key}. {hint}")


def read_recipe(path: Path) -> list[Step]:
    """Relative paths in the file start from the file's folder."""
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise RblnQuantError(f"{path} is not valid TOML in UTF-8: {error}. Fix it.") from None
    top = _checked(document, _TOP | dict.fromkeys(FUNCTIONS, dict), str(path), path.parent)
    if top.get("version", VERSION) != VERSION:
        raise RblnQuantError(
            f"{path} has version {top['version']}, but this release reads {VERSION}. Upgrade rbln-quant."
        )
    if "source" not in top or not top.keys() & FUNCTIONS.keys():
        raise RblnQuantError(f"{path} needs a source and at least one step: {', '.join(f'[{n}]' for n in FUNCTIONS)}.")
    if "convert" in top and "quantize" in top:
        raise RblnQuantError(f"{path} has both [convert] and [quantize]. Keep one.")

    steps: list[Step] = []
    model, revision = top["source"], top.get("revision")
    for name in (name for name in FUNCTIONS if name in top):
        parameters, where = inspect.signature(FUNCTIONS[name]).parameters, f"{path} [{name}]"
        types = {key: parameter.annotation for key, parameter in parameters.items() if key not in _NOT_IN_RECIPES}
        arguments = {key: top[key] for key in _SHARED if key in top and key in types}
        arguments |= {"revision": revision} if revision and "revision" in parameters else {}
        if name == "evaluate":
            arguments |= {"save": model != top["source"]}
            if "reference" not in top[name]:
                arguments |= {"reference": top["source"], "reference_revision": top.get("revision")}
        arguments |= _checked(top[name], types, where, path.parent)
        needed = [key for key in types if parameters[key].default is inspect.Parameter.empty]
        needed += ["output"] * (name == "compile" and not arguments.get("dry_run"))
        if missing := [key for key in needed if key not in arguments]:
            raise RblnQuantError(f"{where} needs {missing[0]}.")
        steps.append(Step(name, model, arguments))
        if name in WRITERS:
            model, revision = arguments["output"], None
    _validate(steps, path)
    return steps


def _fields(kind: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    return {field.name: arguments[field.name] for field in fields(kind) if field.name in arguments}


def _validate(steps: list[Step], path: Path) -> None:
    """Everything that can be known from the recipe and the source's headers."""
    outputs = [Path(step.arguments["output"]).resolve() for step in steps if "output" in step.arguments]
    if len(set(outputs)) < len(outputs):
        raise RblnQuantError(f"{path}: two steps have the same output. Give each its own.")
    plan = None
    for step in steps:
        arguments = step.arguments
        hub = (arguments.get("cache_dir"), arguments.get("local_files_only", False))
        try:
            if (data := arguments.get("data")) and not data.startswith("hf:") and not Path(data).exists():
                raise RblnQuantError(f"data {data} does not exist. Paths start from the recipe's folder.")
            parse_size("max_memory", arguments.get("max_memory", 0))
            if step.name in WRITERS:
                recipe = Recipe(step.name, **_fields(Recipe, arguments))
                plan = plan or make_plan(describe(open_checkpoint(step.model, arguments.get("revision"), *hub)), recipe)
            elif step.name == "evaluate":
                api.check_evaluation(arguments.get("samples"), arguments.get("seq_len"), arguments.get("max_kl"), True)
                open_checkpoint(arguments["reference"], arguments.get("reference_revision"), *hub)
            elif step.name == "compile":
                check_choice("sdk", arguments.get("sdk"), SDKS)
                options = Options(**_fields(Options, arguments))
                if plan and plan.recipe.layout == "vllm":
                    raise UsageError("the vllm layout cannot be compiled here: drop the layout, or this step.")
                if plan:
                    resolve(options, plan.source.architecture, plan.scheme, plan.sdk)
        except RblnQuantError as error:
            raise RblnQuantError(f"{path} [{step.name}]: {error}") from None
