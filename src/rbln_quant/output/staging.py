"""A folder that appears whole or not at all: built in a hidden work folder, synced, then renamed."""

import errno
import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import RblnQuantError, ResumableError, some
from ..formats.checkpoint import CONFIG, MANIFEST
from ..formats.files import portable_stamp, sync, write_whole
from ..progress import log
from .checksums import checksummed_json, digest, file_record_for, is_intact, read_checksummed_json
from .manifest import local_manifest
from .users_files import NOT_CONTENT, WORK_INSIDE, carry_over

MOVES, REPLACED = "moves.work", "replaced.work"
_LAST = (CONFIG, MANIFEST)  # without these, nothing takes the folder for a model


def _in_arrival_order(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: (_LAST.index(path.name) if path.name in _LAST else -1, path.name))


def fill(output: Path, folder: Path, *, old: list[Path], root: Path) -> None:
    """Replace the entries `old` of `output` with those of `folder`, which lies below the work folder `root`."""
    new = _in_arrival_order(folder.iterdir())
    (root / REPLACED).mkdir()
    moves = {"folder": str(folder.relative_to(root)), "files": {path.name: portable_stamp(path) for path in new}}
    write_whole(root / MOVES, checksummed_json(moves))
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
    moves = read_checksummed_json(root / MOVES)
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


_DISCARDED, _LOCK = "discarded.work", "lock.work"
_JOB_NAME = re.compile(r"[0-9a-f]{20}")
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)


def _content(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.name not in NOT_CONTENT)


def _is_writable(folder: Path) -> bool:
    return os.access(folder, os.W_OK | os.X_OK)


def _is_mount(folder: Path) -> bool:
    """`ismount` misses a bind mount within one disk, but Linux refuses a rename out of one before seeking the file."""
    absent = f".absent-{secrets.token_hex(8)}"
    try:
        (folder / absent).rename(folder.parent / absent)
    except OSError as error:
        if error.errno == errno.EXDEV:
            return True
    return os.path.ismount(folder)


def check_output(output: Path, source: Path | None, overwrite: bool) -> None:
    """Refuse an output that would touch the source, or replace something that this tool did not write."""
    with suppress(FileNotFoundError):
        output.stat()  # which reports a loop of links
    target = output.resolve()
    if source and (target.is_relative_to(source.resolve()) or source.resolve().is_relative_to(target)):
        raise RblnQuantError(f"{output} is, holds or lies inside the source {source}. Choose another output folder.")
    if target.is_dir() and not _is_writable(target):
        raise RblnQuantError(f"{output} cannot be written to. Change its permissions, or choose another output folder.")
    if not target.exists() or (target.is_dir() and not _content(target)):
        return
    if (Staging(target).root / MOVES).exists():  # an interrupted fill, which is undone and checked under the lock
        return
    if local_manifest(target) is None:
        found = f" (it holds {some(path.name for path in _content(target))})" if target.is_dir() else ""
        raise RblnQuantError(
            f"{output} already exists and rbln-quant did not write it{found}, so not even --overwrite replaces it. "
            "Choose another output folder, or remove it yourself."
        )
    if not overwrite:
        raise RblnQuantError(f"{output} already exists. Pass --overwrite to replace it, or choose another folder.")


class Staging:
    """The hidden work folder of one output: `.NAME.partial` beside it, or one inside it if it cannot be renamed.

    Each job works in a subfolder named by its digest. Nothing else that is found in the work folder is deleted.
    """

    def __init__(self, output: Path) -> None:
        self.output = output.resolve()
        self.root = self.output.parent / f".{self.output.name}.partial"
        if self.output.is_dir():
            inside = self.output / WORK_INSIDE
            if inside.exists() or _is_mount(self.output) or not _is_writable(self.output.parent):
                self.root = inside
        self._previous = self.root / "previous"

    def jobs(self) -> list[Path]:
        named = (path for path in self.root.iterdir() if _JOB_NAME.fullmatch(path.name))
        return [path for path in named if path.is_dir() and not path.is_symlink()]

    @contextmanager
    def _lock(self) -> Iterator[None]:
        if self.root.is_symlink() or self.root.is_file():
            raise RblnQuantError(
                f"{self.root} is a link or a file, where rbln-quant keeps its work on {self.output}. "
                "Move it away, or choose another output folder."
            )
        # The work on a private folder is private too.
        mode = stat.S_IMODE(self.output.stat().st_mode) | stat.S_IRWXU if self.output.is_dir() else 0o777
        self.root.mkdir(mode, parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(self.root / _LOCK, timeout=0))
            except Timeout:
                raise RblnQuantError(
                    f"Another run is writing {self.output}. Wait for it, or choose another output folder."
                ) from None
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                log.warning("The file system of %s has no locks: do not aim a second run at it.", self.output)
            yield

    @contextmanager
    def held(self, *, overwrite: bool) -> Iterator[None]:
        """Keep other runs out. The work is removed afterwards, unless a later run could continue from it."""
        try:
            with self._lock():
                keep = True
                try:
                    self._recover()
                    check_output(self.output, None, overwrite)
                    yield
                    keep = False
                finally:
                    self._recover()
                    self._clear(keep)
        finally:
            with suppress(OSError):  # it is not empty
                self.root.rmdir()

    def _clear(self, keep: bool) -> None:
        for job in self.jobs():
            if not (keep and any(job.glob("records/*"))):
                shutil.rmtree(job, ignore_errors=True)
        if not self.jobs():
            (self.root / _LOCK).unlink(missing_ok=True)

    def _recover(self) -> None:
        """Put back an output whose replacement never arrived, and remove one whose replacement did."""
        undo_fill(self.output, self.root)
        for name in (REPLACED, _DISCARDED):
            shutil.rmtree(self.root / name, ignore_errors=True)
        if not (self._previous / MANIFEST).exists():
            return
        if not self.output.exists() or (self.output.is_dir() and not any(self.output.iterdir())):
            self._previous.rename(self.output)
        elif (self.output / MANIFEST).exists():
            # Renamed first, so that what a kill leaves of it is never taken for an output.
            (self.root / _DISCARDED).mkdir(exist_ok=True)
            self._previous.rename(self.root / _DISCARDED / secrets.token_hex(8))
            sync(self.root)
            shutil.rmtree(self.root / _DISCARDED, ignore_errors=True)

    def publish(self, folder: Path, overwrite: bool) -> None:
        """Make `folder`, which lies in a job's subfolder, the output. If that fails, the job's work is kept."""
        kept = f"The finished work is kept in {self.root}: clear the way, and the same command publishes it."
        try:
            self._recover()
            check_output(self.output, None, overwrite)
            for path in folder.rglob("*"):
                if not path.is_symlink():
                    sync(path)
            carry_over(self.output, folder)
            sync(folder)
            self._move(folder)
        except RblnQuantError as error:
            raise ResumableError(f"{error} {kept}") from None
        except OSError as error:
            raise ResumableError(f"{self.output} could not be published ({error}). {kept}") from error

    def _must_stay(self) -> bool:
        """Renaming would fail, change the folder's owner, or leave the user's shell in a deleted folder."""
        if self.root.parent == self.output or self.output.stat().st_uid != os.geteuid():
            return True
        try:
            return Path.cwd() == self.output
        except FileNotFoundError:
            return False

    def _move(self, folder: Path) -> None:
        if self.output.exists():
            old = _content(self.output)
            if not old or self._must_stay():
                fill(self.output, folder, old=old, root=self.root)
                return
            shutil.copymode(self.output, folder)
            self.output.rename(self._previous)
        folder.rename(self.output)
        sync(self.output.parent)


class KeptFolder:
    """`job` is everything that the folder's content depends on."""

    def __init__(self, staging: Staging, job: object) -> None:
        self._staging = staging
        self.root = staging.root / digest(job)
        self.path = self.root / "output"
        self._record = self.root / "records" / "output.json"

    def _files(self) -> dict[str, Path]:
        return {str(path.relative_to(self.path)): path for path in self.path.rglob("*") if path.is_file()}

    def resume(self) -> bool:
        """Whether an earlier run left the folder finished and intact. If not, all earlier work is cleared away."""
        receipts, files = read_checksummed_json(self._record), self._files()
        if receipts and all(is_intact(self.path / name, receipt) for name, receipt in receipts.items()):
            for name in files.keys() - receipts.keys():  # links to the user's files, from a publishing that failed
                files[name].unlink()
            log.warning("Resuming: the work was already finished.")
            return True
        if self._record.exists():
            log.warning("Redoing damaged work: %s.", self.path)
        for job in self._staging.jobs():
            shutil.rmtree(job)
        self._record.parent.mkdir(parents=True)
        return False

    def seal(self) -> None:
        write_whole(
            self._record, checksummed_json({name: file_record_for(path) for name, path in self._files().items()})
        )
