"""Run a recipe's steps, skipping those whose inputs and output are as they were."""

import hashlib
import json
from pathlib import Path
from typing import Any

from ..api.command import command
from ..errors import RblnQuantError
from ..formats.adapter import Finder, has_adapter
from ..formats.checkpoint import CARD, open_checkpoint
from ..formats.files import local_path
from ..formats.manifest import COMPARISON, EVALUATION, SAVED_RESULTS, write_json
from ..formats.staging import check_output
from ..options.commands import RunOptions
from ..options.declaration import as_tuple
from ..progress import log
from ..results import RunResult, StepResult
from ..version import __version__
from .recipe_file import FUNCTIONS, SCORING, Step, read_recipe


def _state(path: Path, also: tuple[str, ...] = (), *, is_output: bool = False) -> list:
    """The sizes and times of a file, or of a folder's files, less those that a later step rewrites.

    An input's inodes count too, since a replacement can keep the size and the time.
    """
    ignored = {CARD, *SAVED_RESULTS} - set(also)
    inside = (f for f in sorted(path.rglob("*")) if f.name not in ignored and f.suffix != ".html")
    files = [(file.name, file.stat()) for file in (inside if path.is_dir() else [path]) if file.is_file()]
    if is_output:
        return [[name, status.st_size, status.st_mtime_ns] for name, status in files]
    return [[name, status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns] for name, status in files]


def _model_state(name: str, revision: str | None, step: Step) -> Any:
    hub = {key: step.arguments[key] for key in ("cache_dir", "local_files_only") if key in step.arguments}
    folders = [Finder(hub.get("cache_dir"), hub.get("local_files_only", False)).folder(name, revision)]
    if has_adapter(folders[0]) and name != step.arguments.get("adapter"):  # whose base may be elsewhere
        folders.append(open_checkpoint(name, revision=revision, **hub).folder)
    also = SAVED_RESULTS if step.name == "report" else ()
    return [folder.revision or _state(folder.path, also=also) for folder in folders]


def _fingerprint(step: Step) -> str:
    arguments = step.arguments
    inputs = [__version__, arguments, _model_state(step.model, arguments.get("revision"), step)]
    if "reference" in arguments:
        inputs.append(_model_state(arguments["reference"], arguments.get("reference_revision"), step))
    inputs += [_model_state(other, None, step) for other in step.others]
    if "adapter" in arguments:
        inputs.append(_model_state(arguments["adapter"], arguments.get("adapter_revision"), step))
    inputs += [_state(Path(data), also=(CARD,)) for data in step.data_files]
    if "comparison" in arguments:
        inputs.append(_state(Path(arguments["comparison"])))
    if "output" in arguments:
        inputs.append(_state(Path(arguments["output"]), is_output=True))
    if arguments.get("save"):
        inputs.append((Path(step.model) / (COMPARISON if step.others else EVALUATION)).exists())
    inputs += [_state(Path(task)) for task in as_tuple(arguments.get("tasks"))]
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()


def _stamp(step: Step) -> Path | None:
    """A hidden file beside what the step writes. A step that writes nothing is always run."""
    if step.arguments.get("dry_run"):
        return None
    place = step.arguments.get("output") or (step.model if step.arguments.get("save") else None)
    return Path(place).resolve().parent / f".{Path(place).resolve().name}.{step.name}.json" if place else None


def _earlier(stamp: Path | None) -> dict[str, Any]:
    try:
        earlier = json.loads(stamp.read_bytes()) if stamp else {}
    except (FileNotFoundError, ValueError):
        return {}
    return earlier if isinstance(earlier, dict) and isinstance(earlier.get("result"), dict) else {}


def _write_stamp(stamp: Path, step: Step, result: object) -> None:
    """The step's work is done, so a stamp that cannot be written, as beside a mounted volume, does not fail it."""
    try:
        write_json(stamp, {"fingerprint": _fingerprint(step), "result": result})
    except OSError as error:
        log.warning("%s could not be written (%s), so a later run cannot skip this step.", stamp, error.strerror)


@command(RunOptions)
def run(options: RunOptions) -> RunResult:
    """Validate a recipe file, then run its steps. A failed evaluation gate ends the run, with `passed` false.

    An output that an earlier run of a recipe wrote is replaced when it is out of date; any other needs `overwrite`.
    """
    steps, overwrite = read_recipe(local_path(options.recipe)), options.overwrite
    done: list[StepResult] = []
    for step in steps:
        if _stamp(step) and step.name not in (*SCORING, "report"):
            check_output(Path(step.arguments["output"]), None, overwrite or bool(_earlier(_stamp(step))))
    for step in steps:
        stamp = _stamp(step)
        earlier = _earlier(stamp)
        skipped = bool(earlier) and earlier.get("fingerprint") == _fingerprint(step)
        log.info("[%s] %s", step.name, "is up to date" if skipped else "starts")
        replace = {} if step.name in SCORING else {"overwrite": overwrite or bool(earlier)}
        try:
            result = earlier["result"] if skipped else step.call(FUNCTIONS[step.name], **replace)
        except RblnQuantError as error:
            raise type(error)(f"[{step.name}] {error}") from None
        if stamp and not skipped:
            _write_stamp(stamp, step, result)
        done.append({"step": step.name, "skipped": skipped, "result": result})
        if not result.get("passed", True):
            return {"passed": False, "steps": done}
    return {"passed": True, "steps": done}
