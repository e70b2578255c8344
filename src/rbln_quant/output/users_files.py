"""We replace or delete only files that we wrote, and that are unchanged since."""

import filecmp
import itertools
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from ..formats.checkpoint import CARD, MANIFEST
from ..formats.companions import is_licence
from ..formats.repository import Folder
from ..progress import log
from ..results import Manifest
from ..targets import COMPILED_MARKER
from .checksums import file_checksum, is_signed
from .evidence import settings_files
from .manifest import EVALUATION, SAVED_RESULTS, local_manifest

WORK_INSIDE = ".rbln-quant.partial"
NOT_CONTENT = (WORK_INSIDE, "lost+found")  # a freshly formatted volume holds the second
_KEPT = ".kept"
_SAME_RUN = 5  # seconds between files that were written together


def _is_model_file(file: str, folder: Folder) -> bool:
    """Whether a loader would take it for a part of the model."""
    is_weights = file.endswith(".rbln") or (file.endswith(".safetensors") and "/" not in file)
    return is_weights or Path(file).name == COMPILED_MARKER or file in settings_files(folder)


def is_ours(file: str, folder: Folder, manifest: Manifest) -> bool:
    """In a folder without checksums, a file's name and time have to tell."""
    path = folder.path / file
    if file in (MANIFEST, *SAVED_RESULTS) or (file.endswith((".md", ".html")) and is_signed(path)):
        return True
    if recorded := manifest["checksums"]:
        return file in recorded and file_checksum(path, recorded[file]) == recorded[file]
    if re.fullmatch(r"model-\d{5}-of-\d{5}\.safetensors", file):
        return True
    if not path.is_file() or not (file == CARD or is_licence(file) or _is_model_file(file, folder)):
        return False
    written_with = filter(folder.exists, (MANIFEST, EVALUATION) if file == CARD else (MANIFEST,))
    return path.stat().st_mtime < max((folder.path / each).stat().st_mtime for each in written_with) + _SAME_RUN


def _entries(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.is_symlink() or not path.is_dir():
            yield path
        elif path.name not in NOT_CONTENT:
            yield from _entries(path)


def carry_over(output: Path, replacement: Path) -> None:
    """Link the user's files into the folder that is to replace `output`. Any that would change its model is renamed."""
    manifest = local_manifest(output)
    if manifest is None:
        return
    folder = Folder(output, str(output))
    for path in _entries(output):
        file = path.relative_to(output).as_posix()
        if is_ours(file, folder, manifest):
            continue
        place = replacement / file
        if place.is_file() and path.is_file() and filecmp.cmp(path, place, shallow=False):
            continue
        if os.path.lexists(place) or _is_model_file(file, folder):
            names = (f"{file}{_KEPT}{number or ''}" for number in itertools.count())
            place = replacement / next(
                n for n in names if not (os.path.lexists(output / n) or (replacement / n).exists())
            )
            log.warning("%s is not as rbln-quant wrote it, so it is kept as %s.", path, place.name)
        place.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(path, place, follow_symlinks=False)
        except OSError:  # not every file system has hard links
            shutil.copy2(path, place, follow_symlinks=False)
