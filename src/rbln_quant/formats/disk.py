"""Bytes to and from a place in a file.

Large pieces go past the page cache where the file system allows it. A checkpoint is read and written once, so caching
it only costs a copy and the memory of everything else. What is in the cache already is read from there. Direct
transfers must be whole blocks, aligned in memory too.
"""

import errno
import mmap
import os
from pathlib import Path

import numpy as np

BLOCK = max(4096, mmap.PAGESIZE)  # the cache writes whole pages back, over any direct write that shares one
LARGE_PIECE = 1 << 19
LARGE_FILE = 1 << 27  # a smaller file is probably in the cache already
_DIRECT = getattr(os, "O_DIRECT", 0) if hasattr(os, "RWF_NOWAIT") else 0


def _aligned(size: int) -> np.ndarray:
    buffer = np.empty(size + BLOCK, np.uint8)
    return buffer[-buffer.ctypes.data % BLOCK :][:size]


def _read(path: Path, flags: int, buffer: np.ndarray, offset: int, needed: int) -> int:
    descriptor, done = os.open(path, os.O_RDONLY | flags), 0
    try:
        while done < needed and (count := os.preadv(descriptor, [buffer[done:].data], offset + done)):
            done += count
    finally:
        os.close(descriptor)
    return done


def _cached(path: Path, offset: int) -> bool:
    """Whether this byte can be read without waiting for the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # or a miss would start reading ahead
        return os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT) == 1
    except OSError:  # it would wait, or this file system cannot tell
        return False
    finally:
        os.close(descriptor)


def read_bytes(path: Path, offset: int, size: int) -> np.ndarray:
    """Fewer than `size` only if the file ends first. The result's address is a multiple of 8."""
    if _DIRECT and size >= LARGE_PIECE and path.stat().st_size >= LARGE_FILE and not _cached(path, offset + size // 2):
        lead = offset % BLOCK
        buffer = _aligned(lead + size + -(lead + size) % BLOCK)
        try:
            data = buffer[lead : min(lead + size, _read(path, _DIRECT, buffer, offset - lead, lead + size))]
            return data.copy() if lead % 8 else data
        except OSError as error:
            if error.errno != errno.EINVAL:  # which says that this file system has no direct transfers
                raise
    buffer = np.empty(size, np.uint8)
    return buffer[: _read(path, 0, buffer, offset, size)]


def _write(path: Path, flags: int, data: np.ndarray, offset: int) -> None:
    descriptor = os.open(path, os.O_WRONLY | flags)
    try:
        while len(data):
            count = os.pwrite(descriptor, data.data, offset)
            data, offset = data[count:], offset + count
    finally:
        os.close(descriptor)


def write_bytes(path: Path, offset: int, data: np.ndarray, *, direct: bool = True) -> None:
    """Into an existing file. A block that pieces share always goes through the cache, so threads never clash."""
    first, last = -offset % BLOCK, len(data) - (offset + len(data)) % BLOCK
    if direct and _DIRECT and len(data) >= LARGE_PIECE and first < last:
        blocks = _aligned(last - first)
        blocks[:] = data[first:last]
        try:
            _write(path, _DIRECT, blocks, offset + first)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        else:
            _write(path, 0, data[last:], offset + last)
            data = data[:first]
    _write(path, 0, data, offset)
