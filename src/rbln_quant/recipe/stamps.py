"""Whether a step's earlier result still holds."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..declaration import as_tuple
from ..formats.adapter import Finder, has_adapter
from ..formats.checkpoint import CARD, MANIFEST, open_model
from ..formats.files import stamp, write_json
from ..formats.repository import Folder
from ..options.groups import HubOptions
from ..output.checksums import digest, is_signed
from ..output.evidence import change_since, damaged_weights, identity_of, settings_files
from ..output.manifest import SAVED_RESULTS, local_manifest
from ..output.saved import Saved, read_saved
from ..progress import log
from ..results import Settings
from ..version import __version__
from .file import SCORING, RecipeStep


def _file_stamps(path: Path) -> list[Any]:
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [[file.name, stamp(file)] for file in files if file.is_file()]


def _model_state(name: str, revision: str | None, step: RecipeStep) -> Any:
    """Our own folders are known by their bytes, since they move. Others can be too large to read on every run."""
    hub = step.options().part(HubOptions)
    folder = Finder(hub.cache_dir, hub.local_files_only).folder(name, revision)
    if not folder.revision and folder.exists(MANIFEST):
        return identity_of(folder)
    folders = [folder]
    if has_adapter(folder) and name != step.arguments.get("adapter"):  # whose base may be elsewhere
        folders.append(open_model(name, replace(hub, revision=revision)).folder)
    return [each.revision or [[file, each.stamp(file)] for file in _model_files(each)] for each in folders]


def _model_files(folder: Folder) -> list[str]:
    return [*settings_files(folder), CARD, *(file for file in folder.files if file.endswith(".safetensors"))]


def fingerprint(step: RecipeStep, places: Mapping[str, str]) -> str:
    """Of a step's inputs, with its models at `places` if they are not yet at their own."""
    arguments, place = step.arguments, step.at(places).model
    models = {
        place: "revision",
        arguments.get("reference"): "reference_revision",
        arguments.get("adapter"): "adapter_revision",
    }
    inputs = [_model_state(name, arguments.get(key), step) for name, key in models.items() if name]
    inputs += [_model_state(other, None, step) for other in step.at(places).others]
    files = [
        *step.data_files,
        *(file for key in ("comparison", "tasks", "tools") for file in as_tuple(arguments.get(key))),
    ]
    if step.name in ("report", "compile"):
        files += [Path(place, file) for file in SAVED_RESULTS]
    return digest([__version__, arguments, inputs, [_file_stamps(Path(file)) for file in files]])


def _path(step: RecipeStep) -> Path | None:
    """A hidden file beside what the step writes. A step that writes nothing is always run."""
    place = step.arguments.get("output") or (step.model if step.arguments.get("save") else None)
    if step.arguments.get("dry_run") or not place:
        return None
    return Path(place).resolve().with_name(f".{Path(place).resolve().name}.{step.name}.json")


def read_stamp(step: RecipeStep) -> Settings:
    """Empty unless a recipe has run this step."""
    path = _path(step)
    try:
        earlier = json.loads(path.read_bytes()) if path else {}
    except (FileNotFoundError, ValueError):
        return {}
    return earlier if isinstance(earlier, dict) and isinstance(earlier.get("result"), dict) else {}


def write_stamp(step: RecipeStep, stamped: Settings) -> None:
    """The step's work is done, so a stamp that cannot be written, as beside a mounted volume, does not fail it."""
    if path := _path(step):
        try:
            write_json(path, stamped)
        except OSError as error:
            log.warning("%s could not be written (%s), so a later run cannot skip this step.", path, error.strerror)


def _has_weights(path: Path, checksums: dict[str, str] | None) -> bool:
    manifest = local_manifest(path)
    if manifest is None or checksums not in (None, manifest["checksums"]):
        return False
    folder = Folder(path, str(path))
    return all(map(folder.exists, manifest["checksums"])) and not damaged_weights(folder, manifest)


def holds(step: RecipeStep, result: Settings, place: str) -> bool:
    """Whether what a step left is still there. An edit to an output's config or template is the user's to keep."""
    if step.name == "report":
        return is_signed(Path(step.arguments["output"]))
    if step.name not in SCORING:
        return _has_weights(Path(place), result.get("checksums"))
    manifest = local_manifest(Path(place))
    saved = read_saved(Folder(Path(place), place), manifest) if manifest else Saved()
    own = result["candidates"][0] if step.name == "compare" else result
    if step.chooses:
        own = next((each for each in result["candidates"] if each["checkpoint"] == place), own)
    if step.name == "compare":
        is_saved = saved.comparison == result
    else:  # the recipe's own comparison may have taken its place
        compared = read_stamp(replace(step, name="compare")).get("result")
        is_saved = saved.evaluation == result or (compared is not None and saved.comparison == compared)
    return is_saved and not change_since(own["evidence"], identity_of(Folder(Path(place), place)))
