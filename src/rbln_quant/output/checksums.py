"""Checksums that tell whether a file is still as it was written."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypedDict

import xxhash

from ..formats.files import Stamp, portable_stamp, stamp

Piece = tuple[int, int, int]  # offset, size and checksum

_READ_SIZE = 1 << 23
_READERS = 4
SIGNATURE = "<!-- rbln-quant "
_LARGEST_PAGE = 1 << 27


class FileRecord(TypedDict):
    checksum: str
    stamp: list[int]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def checksum(data: bytes | memoryview) -> int:
    state = xxhash.xxh3_64()
    state.update(data)  # which lets other threads run
    return state.intdigest()


def _stored_checksum(path: Path, offset: int, size: int) -> int:
    from ..formats.disk import read_bytes

    state = xxhash.xxh3_64()
    for start in range(0, size, _READ_SIZE):
        state.update(read_bytes(path, offset + start, min(_READ_SIZE, size - start)).data)
    return state.intdigest()


def joined_checksum(pieces: Iterable[Piece]) -> str:
    """Threads write pieces in any order, so this is a digest of theirs, and then their sizes as SIZExCOUNT."""
    ordered = sorted(pieces)
    runs = [f"{size}x{len(list(run))}" for size, run in itertools.groupby(size for _, size, _ in ordered)]
    return " ".join([digest([value for _, _, value in ordered]), *runs])


def _piece_sizes(recorded: str, total: int) -> list[int]:
    """Those of a recorded checksum if they make up the file, and else one for all of it."""
    runs = [(int(size), int(count)) for size, count in re.findall(r" (\d{1,18})x(\d{1,7})", recorded)]
    if not runs or sum(size * count for size, count in runs) != total:
        return [total]
    return [size for size, count in runs for _ in range(count)]


@lru_cache(maxsize=4096)
def _read_checksum(path: Path, seen: Stamp, like: str) -> str:
    sizes = _piece_sizes(like, seen[0])
    offsets = [0, *itertools.accumulate(sizes[:-1])]
    with ThreadPoolExecutor(_READERS) as pool:
        values = pool.map(partial(_stored_checksum, path), offsets, sizes)
        return joined_checksum(zip(offsets, sizes, values, strict=True))


def file_checksum(path: Path, like: str = "") -> str:
    """In the same pieces as the checksum `like`. Empty if there is no such file."""
    seen = stamp(path)
    return _read_checksum(path, seen, like) if seen and path.is_file() else ""


def checksums_in(folder: Path, *, known: Mapping[str, str]) -> dict[str, str]:
    """Of every file. Only those that are not `known` are read."""
    files = (path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")) if path.is_file())
    return {file: known.get(file) or file_checksum(folder / file) for file in files}


def file_record_for(path: Path, pieces: list[Piece] | None = None) -> FileRecord:
    """Without the checksums of its pieces, the file is read."""
    return FileRecord(checksum=joined_checksum(pieces) if pieces else file_checksum(path), stamp=portable_stamp(path))


def is_intact(path: Path, receipt: FileRecord, *, trust_mtime: bool = False) -> bool:
    if trust_mtime and portable_stamp(path) == receipt["stamp"]:
        return True
    return file_checksum(path, receipt["checksum"]) == receipt["checksum"]


def signed(page: str) -> str:
    """Markdown or HTML that shows whether it was edited."""
    return f"{page}{SIGNATURE}{digest(page.encode(errors='replace').decode())} -->\n"


def is_signed(path: Path) -> bool:
    """Whether we wrote this page, and nobody has changed it."""
    if path.is_symlink() or not path.is_file() or path.stat().st_size > _LARGEST_PAGE:
        return False
    text = path.read_text("utf-8", errors="replace")
    return text == signed(text.rpartition(SIGNATURE)[0])


def checksummed_json(value: Any) -> str:
    """JSON that carries its own checksum."""
    return json.dumps({"digest": digest(value), "value": value})


def read_checksummed_json(path: Path) -> Any:
    """What was checksummed_json, or None if the file is missing or damaged."""
    try:
        stored = json.loads(path.read_bytes())
        return stored["value"] if stored["digest"] == digest(stored["value"]) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
