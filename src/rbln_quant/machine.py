"""The cores and the memory that this process really has: its affinity, its container's limits, and its rank's share."""

import ctypes
import math
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
_THREAD_VARIABLES = ("MKL_NUM_THREADS", "OMP_NUM_THREADS")  # torch prefers the first
_SPINS = 1000  # as OpenMP itself takes once it knows of more threads than cores
_MALLOC_SETTINGS = {  # by the variable with which a user sets it: its number in malloc.h, and our value
    "MALLOC_TRIM_THRESHOLD_": (-1, 256 << 20),
    "MALLOC_MMAP_THRESHOLD_": (-3, 32 << 20),
}


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for the process's control group and each one above it that sets a limit."""
    with suppress(FileNotFoundError):  # which is not Linux
        for line in (_PROC / "self" / "cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controller not in controllers.split(","):
                continue
            for folder in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):  # there is no such group in the container, or its limit is "max"
                    place = _CGROUPS / controllers / folder.relative_to("/")
                    numbers = [int(word) for file in files for word in (place / file).read_text().split()]
                    if numbers[0] > 0:
                        yield numbers


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def process_memory() -> int:
    limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([total, *(limit for (limit,) in limits)]) // _local_ranks()


def default_memory() -> int:
    return process_memory() // 2


def cores() -> int:
    """Ranks that are pinned to cores of their own have their share already."""
    quotas = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    own = for_all = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        own = len(os.sched_getaffinity(0))
        for_all = len(os.sched_getaffinity(os.getppid()) | os.sched_getaffinity(0)) if os.getppid() else own
    for_all = min([for_all, *(math.ceil(quota / period) for quota, period in quotas)])
    return max(1, min(own, for_all // _local_ranks()))


def has_launchers_threads() -> bool:
    """torchrun gives each rank one thread unless the user has set a number, and then it was started with that."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("OMP_NUM_THREADS") != "1":
        return False
    with suppress(OSError):
        return b"\0OMP_NUM_THREADS=" not in b"\0" + (_PROC / str(os.getppid()) / "environ").read_bytes()
    return False


def users_threads() -> int | None:
    names = _THREAD_VARIABLES[:1] if has_launchers_threads() else _THREAD_VARIABLES
    values = (os.environ.get(name, "").partition(",")[0] for name in names)
    return next((int(value) for value in values if value.isdigit() and int(value)), None)


def prepare_for_torch() -> None:
    """Settings that are read once, as torch is imported.

    OpenMP's idle threads would spin for milliseconds, and so keep a core from the very thread that they wait for.
    Each large tensor would be faulted in a small page at a time.
    """
    if "torch" in sys.modules:
        return
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(_SPINS))
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def reuse_freed_memory() -> None:
    """glibc would return each batch's tensors to the kernel, which would have to clear them for the next batch."""
    if platform.libc_ver()[0] == "glibc" and not os.environ.keys() & {"GLIBC_TUNABLES", *_MALLOC_SETTINGS}:
        for number, value in _MALLOC_SETTINGS.values():
            ctypes.CDLL(None).mallopt(number, value)
