"""Checksums that tell a later run whether finished work is still as it was written."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypedDict

import xxhash

Piece = tuple[int, int, int]  # offset, size and checksum

_READ_SIZE = 1 << 23
_READERS = 4


class Receipt(TypedDict):
    """A file's checksums, by piece, since threads write the pieces in any order."""

    size: int
    mtime_ns: int
    pieces: list[Piece]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def checksum(data: bytes | memoryview) -> int:
    state = xxhash.xxh3_64()
    state.update(data)  # which lets other threads run
    return state.intdigest()


def _stored_checksum(path: Path, offset: int, size: int) -> int:
    from .disk import read_bytes  # which imports numpy

    state = xxhash.xxh3_64()
    for start in range(0, size, _READ_SIZE):
        state.update(read_bytes(path, offset + start, min(_READ_SIZE, size - start)).data)
    return state.intdigest()


def receipt_for(path: Path, pieces: list[Piece] | None = None) -> Receipt:
    """Without the checksums of its pieces, the file is read."""
    status = path.stat()
    if pieces is None:
        pieces = [(0, status.st_size, _stored_checksum(path, 0, status.st_size))]
    return Receipt(size=status.st_size, mtime_ns=status.st_mtime_ns, pieces=sorted(pieces))


def is_intact(path: Path, receipt: Receipt, *, trust_mtime: bool = False) -> bool:
    def matches(piece: Piece) -> bool:
        offset, size, expected = piece
        return _stored_checksum(path, offset, size) == expected

    try:
        status = path.stat()
        if status.st_size != receipt["size"]:
            return False
        if trust_mtime and status.st_mtime_ns == receipt["mtime_ns"]:
            return True
        with ThreadPoolExecutor(_READERS) as pool:
            return all(pool.map(matches, receipt["pieces"]))
    except OSError:
        return False


def sealed(value: Any) -> str:
    """JSON that carries its own checksum."""
    return json.dumps({"digest": digest(value), "value": value})


def read_sealed(path: Path) -> Any:
    """What was sealed, or None if the file is missing or damaged."""
    try:
        stored = json.loads(path.read_bytes())
        return stored["value"] if stored["digest"] == digest(stored["value"]) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
