"""A folder that appears whole or not at all: built beside its target, synced, then renamed."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ..errors import RblnQuantError, ResumableError
from .manifest import local_manifest


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_output(output: Path, source: Path | None, overwrite: bool) -> None:
    """Refuse an output that would touch the source, or replace something that this tool did not write."""
    target = output.resolve()
    if source and (target.is_relative_to(source.resolve()) or source.resolve().is_relative_to(target)):
        raise RblnQuantError(f"{output} is, holds or lies inside the source {source}. Choose another output folder.")
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if local_manifest(target) is None:
        raise RblnQuantError(
            f"{output} already exists and rbln-quant did not write it, so not even --overwrite replaces it. "
            "Choose another output folder, or remove it yourself."
        )
    if not overwrite:
        raise RblnQuantError(f"{output} already exists. Pass --overwrite to replace it, or choose another folder.")


class Staging:
    """The hidden work folder of one output, `.NAME.partial`."""

    def __init__(self, output: Path) -> None:
        self.output = output.resolve()
        self.root = self.output.with_name(f".{self.output.name}.partial")
        self._previous = self.root / "previous"

    def _lock(self) -> IO:
        while True:
            self.root.mkdir(parents=True, exist_ok=True)
            try:
                lock = (self.root / "lock").open("a")
            except FileNotFoundError:
                continue
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                lock.close()
                raise RblnQuantError(
                    f"Another run is writing {self.output}. Wait for it, or choose another output folder."
                ) from None
            if os.fstat(lock.fileno()).st_nlink:  # else a run that has just finished took the file away
                return lock
            lock.close()

    @contextmanager
    def held(self, resumable: bool) -> Iterator[None]:
        """Keep other runs out. The work folder is removed afterwards, unless a later run could continue from it."""
        with self._lock():
            self._restore()
            keep = False
            try:
                yield
            except BaseException as error:
                refused = isinstance(error, RblnQuantError) and not isinstance(error, ResumableError)
                keep = resumable and not refused and any(self.root.rglob("*.safetensors"))
                raise
            finally:
                self._restore()
                if not keep:
                    shutil.rmtree(self.root, ignore_errors=True)

    def _restore(self) -> None:
        """Put back an output that was moved aside for a replacement that never arrived."""
        if self._previous.exists() and not self.output.exists():
            self._previous.rename(self.output)

    def publish(self, folder: Path, overwrite: bool) -> None:
        for path in [*folder.rglob("*"), folder]:
            sync(path)
        check_output(self.output, None, overwrite)
        if self.output.exists():
            shutil.rmtree(self._previous, ignore_errors=True)
            self.output.rename(self._previous)
        folder.rename(self.output)
        sync(self.output.parent)
