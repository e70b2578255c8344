"""Move finished files into a folder that has to stay where it is, in a way that can be undone after a kill."""

import os
from collections.abc import Iterable
from pathlib import Path

from .checkpoint import CONFIG
from .checksums import read_sealed, sealed
from .files import portable_stamp, sync, write_whole
from .manifest import MANIFEST

MOVES, REPLACED = "moves.work", "replaced.work"
_LAST = (CONFIG, MANIFEST)  # without these, nothing takes the folder for a model


def _in_arrival_order(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: (_LAST.index(path.name) if path.name in _LAST else -1, path.name))


def fill(output: Path, folder: Path, *, old: list[Path], root: Path) -> None:
    """Replace the entries `old` of `output` with those of `folder`, which lies below the work folder `root`."""
    new = _in_arrival_order(folder.iterdir())
    (root / REPLACED).mkdir()
    moves = {"folder": str(folder.relative_to(root)), "files": {path.name: portable_stamp(path) for path in new}}
    write_whole(root / MOVES, sealed(moves))
    sync(root)
    for path in reversed(_in_arrival_order(old)):
        path.rename(root / REPLACED / path.name)
    for path in new:
        if path.name in _LAST:
            sync(output)
        path.rename(output / path.name)
    sync(output)
    (root / MOVES).unlink()
    sync(root)


def undo_fill(output: Path, root: Path) -> None:
    """Take back the files of an interrupted fill, and put back what they were replacing."""
    moves = read_sealed(root / MOVES)
    folder = root / moves["folder"] if moves else None
    if folder and folder.is_dir() and any(folder.iterdir()):  # else the last file has arrived
        for name, identity in reversed(moves["files"].items()):
            if not os.path.lexists(folder / name) and portable_stamp(output / name) == identity:
                (output / name).rename(folder / name)
        for path in _in_arrival_order((root / REPLACED).glob("*")):
            output.mkdir(exist_ok=True)
            if not os.path.lexists(output / path.name):
                path.rename(output / path.name)
    (root / MOVES).unlink(missing_ok=True)
