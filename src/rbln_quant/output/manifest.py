"""rbln_quant.json, the record of how an output folder was made."""

from pathlib import Path
from typing import Any, cast

import msgspec

from ..errors import RblnQuantError
from ..formats.checkpoint import MANIFEST
from ..formats.repository import Folder
from ..quant.formats import FORMATS, Grid
from ..results import GridRecord, Manifest
from ..targets import DEFAULT_LAYOUT, DEFAULT_SDK, LAYOUTS, SDKS, Target, target_for
from .upgrading import upgraded, upgraded_manifest

EVALUATION = "rbln_quant_evaluation.json"
COMPARISON = "rbln_quant_comparison.json"
VERIFICATION = "rbln_quant_verification.json"
SAVED_RESULTS = (EVALUATION, COMPARISON, VERIFICATION)
FORMAT_VERSION = 1

_FIELDS = {
    "source": dict,
    "recipe": dict,
    "layers": dict,
    "notes": list,
    "checksums": dict,
    "quantization": dict | None,
}


def read_manifest(folder: Folder) -> Manifest | None:
    """The folder's manifest, or None if this tool did not write the folder."""
    if not folder.exists(MANIFEST):
        return None
    manifest, where = upgraded(folder.json(MANIFEST), upgraded_manifest), folder.where(MANIFEST)
    version = manifest.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise RblnQuantError(
            f"{where} has format_version {version}, newer than this release reads. Upgrade rbln-quant."
        )
    for key, kind in {"format_version": int, **_FIELDS}.items():
        if key not in manifest or not isinstance(manifest[key], kind):
            raise RblnQuantError(f"{where} has no valid {key}. Write the folder again with rbln-quant.")
    recipe = manifest["recipe"]
    if str(recipe.get("sdk", DEFAULT_SDK)) not in SDKS or (recipe.get("layout") or DEFAULT_LAYOUT) not in LAYOUTS:
        raise RblnQuantError(f"{where} names an SDK or a layout that this release does not know. Upgrade rbln-quant.")
    grid: Any = manifest.get("grid")
    if manifest["quantization"] and (validation_error(grid, GridRecord) or grid["format"] not in FORMATS):
        raise RblnQuantError(f"{where} has no valid grid. Write the folder again with rbln-quant.")
    return cast(Manifest, manifest)


def read_full_manifest(folder: Folder) -> Manifest | None:
    """With every key checked, for what repeats its contents. A compiled float model has no such manifest."""
    manifest = read_manifest(folder)
    if manifest is None or manifest["quantization"] is None:
        return None
    if fault := validation_error(manifest, Manifest) or (None if manifest["layers"] else "layers is empty"):
        raise RblnQuantError(f"{folder.where(MANIFEST)} is damaged: {fault}. Write the folder again with rbln-quant.")
    return manifest


def local_manifest(path: Path) -> Manifest | None:
    return read_manifest(Folder(path, str(path))) if path.is_dir() else None


def target_of(manifest: Manifest) -> Target:
    recipe = manifest["recipe"]
    return target_for(str(recipe.get("sdk", DEFAULT_SDK)), recipe.get("layout") or DEFAULT_LAYOUT)


def grid_of(manifest: Manifest) -> Grid:
    return Grid.of(manifest["grid"])


def validation_error(value: object, kind: type) -> str | None:
    """Of JSON that we wrote earlier, and that anyone may have edited since, against its type in results.py."""
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        return str(error)
    return None
