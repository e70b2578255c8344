"""rbln_quant.json, the record of how an output folder was made. docs/output.md describes the fields."""

import json
from pathlib import Path
from typing import Any

from ..errors import RblnQuantError
from .repository import Folder

MANIFEST = "rbln_quant.json"
EVALUATION = "rbln_quant_evaluation.json"
FORMAT_VERSION = 1

_FIELDS = {"source": dict, "recipe": dict, "layers": dict, "notes": list, "quantization": dict | None}


def read_manifest(folder: Folder) -> dict[str, Any] | None:
    """The folder's manifest, or None if this tool did not write the folder."""
    if not folder.exists(MANIFEST):
        return None
    manifest, where = folder.json(MANIFEST), folder.where(MANIFEST)
    version = manifest.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise RblnQuantError(
            f"{where} has format_version {version}, newer than this release reads. Upgrade rbln-quant."
        )
    for key, kind in {"format_version": int, **_FIELDS}.items():
        if key not in manifest or not isinstance(manifest[key], kind):
            raise RblnQuantError(f"{where} has no valid {key}. Write the folder again with rbln-quant.")
    return manifest


def local_manifest(path: Path) -> dict[str, Any] | None:
    return read_manifest(Folder(path, str(path))) if path.is_dir() else None


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
