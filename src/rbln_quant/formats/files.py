"""Paths as users type them, and small files that are whole or absent."""

import errno
import json
import os
import secrets
import stat
from pathlib import Path

from ..errors import RblnQuantError

Stamp = tuple[int, int, int, int]  # size, mtime, inode and ctime: a copy can keep the first two, but not the others


def stamp(path: Path) -> Stamp | None:
    """None for a file that is not there."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns


def portable_stamp(path: Path) -> list[int]:
    """The part of a stamp that survives a rename, and is the same on each machine's copy."""
    return list((stamp(path) or ())[:2])


def local_path(name: str | os.PathLike[str]) -> Path:
    """Expand `~` as a shell does: `./~x` and `~nosuchuser` are plain names."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def check_result_file(path: Path, first_key: str) -> None:
    """Refuse, before the work, a place for a JSON result that is missing, or that holds something else."""
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK) or path.is_dir():
        raise RblnQuantError(f"{path} cannot be written. Name a file in a folder that you can write to.")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if f'"{first_key}"'.encode() not in file.read(64):
                raise RblnQuantError(f"{path} exists, and this command did not write it. Choose another name.")


def write_whole(path: Path, text: str) -> None:
    """Replace a file in one step. A new file follows the umask; an existing one keeps its mode, and links to it."""
    data = text.encode("utf-8", errors="replace")
    if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
        path.write_bytes(data)
        return
    target = path.resolve()
    draft = target.with_name(f".rbln-quant-{secrets.token_hex(6)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                os.fchmod(file.fileno(), stat.S_IMODE(target.stat().st_mode))
            file.write(data)
        sync(draft)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        if draft.exists():
            draft.unlink()


def write_json(path: Path, value: object) -> None:
    write_whole(path, json.dumps(value, indent=2) + "\n")
