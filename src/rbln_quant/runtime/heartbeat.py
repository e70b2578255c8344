"""Notice a rank that is gone without closing its sockets, or while the others wait for it inside NCCL.

A rank may be slow for an hour, as when rank 0 writes to a slow disk, so the collectives' own timeout cannot tell. A
thread on each rank therefore meets the others every few seconds, in a group of its own that has a short timeout.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from ..errors import ResumableError
from ..progress import log

LOST = "Another rank was lost or failed{}. Finished layers are kept: run the same command again to continue."
BEAT, SILENCE, GRACE = 2.0, 120.0, 30.0  # seconds
_WORKING, _FINISHED, _FAILED = range(3)


class _Heart(threading.Thread):
    def __init__(self) -> None:
        super().__init__(daemon=True)
        self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=SILENCE))
        self.state = _WORKING
        self.left = threading.Event()  # the main thread is out of the job

    def _worst_state(self) -> int:
        state = torch.tensor([self.state])
        try:
            dist.all_reduce(state, dist.ReduceOp.MAX, self._group)
        except RuntimeError:
            return _FAILED
        return int(state)

    def run(self) -> None:
        while (worst := self._worst_state()) == _WORKING:
            self.left.wait(BEAT)
        # A thread that waits in a collective cannot be interrupted. NCCL's own watchdog ends the process too.
        if worst == _FAILED and not self.left.wait(GRACE):
            log.error(LOST.format(""))
            os._exit(ResumableError.exit_status)


@contextmanager
def heartbeat() -> Iterator[None]:
    heart = _Heart()
    heart.start()
    try:
        yield
        heart.state = _FINISHED
    finally:
        heart.state = heart.state or _FAILED
        heart.left.set()
        heart.join()
