"""The processes that share one job: torchrun's ranks, or this process alone.

A rank may be slow for an hour, as when rank 0 writes to a slow disk, so the collectives' own timeout cannot tell. A
thread on each rank therefore meets the others every few seconds, in a group of its own that has a short timeout.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import RblnQuantError, ResumableError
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


_PATIENCE = timedelta(hours=2)  # for a slow rank; the heartbeat notices a lost one


@contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ResumableError(LOST.format(f" ({str(error).splitlines()[0][:200]})")) from error


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def _reduce(self, tensor: Tensor, operation: Any) -> Tensor:
        if self.size > 1:
            tensor = tensor.contiguous()
            with _together():
                dist.all_reduce(tensor, operation)
        return tensor

    def sum(self, tensor: Tensor) -> Tensor:
        return self._reduce(tensor, dist.ReduceOp.SUM)

    def max(self, tensor: Tensor) -> Tensor:
        return self._reduce(tensor, dist.ReduceOp.MAX)

    def wait(self) -> None:
        self.sum(torch.zeros(1))

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Rank 0's value, for what every rank computes but different processors might round differently."""
        return self.sum(tensor if self.leads else torch.zeros_like(tensor))

    def share(self, count: int) -> slice:
        """This rank's part of `count` items."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def join(self, part: Tensor, count: int) -> Tensor:
        """Every rank's `share` of the `count` rows of a batch of matrices, put together."""
        if self.size == 1:
            return part
        whole = part.new_zeros(len(part), count, part.shape[2])
        whole[:, self.share(count)] = part
        return self.sum(whole)


def local_device(device: torch.device) -> torch.device:
    """Under torchrun, plain `cuda` means the rank's own GPU."""
    if device.type != "cuda" or device.index is not None:
        return device
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= count:
        raise RblnQuantError(
            f"LOCAL_RANK is {index}, but torch sees only {count} CUDA devices, and each rank needs its own. "
            f"Lower --nproc-per-node to {count}, or check CUDA_VISIBLE_DEVICES."
        )
    return torch.device("cuda", index)


@contextmanager
def join_ranks(device: torch.device) -> Iterator[Ranks]:
    """Join the job that the environment describes, if it describes one."""
    with ExitStack() as stack:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ and not dist.is_initialized():
            if device.type == "cuda":
                torch.cuda.set_device(device)
            with _together():
                dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
                stack.callback(dist.destroy_process_group)
                stack.enter_context(heartbeat())
        yield Ranks(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else Ranks()
