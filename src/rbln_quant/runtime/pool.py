"""Threads for work that comes in independent tiles of weights."""

from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager

import torch

from ..machine import cores, users_threads

_MOST_THREADS = 12  # beyond this the disk is the limit, and each thread holds a tile


def thread_count() -> int:
    """More than the cores, so that those stay busy while some threads wait for the disk."""
    return min(users_threads() or cores() + 3, _MOST_THREADS)


@contextmanager
def tile_pool() -> Iterator[Executor]:
    """Threads that each run torch single-threaded, as the tiles are the parallelism."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    pool = ThreadPoolExecutor(thread_count())
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(before)
