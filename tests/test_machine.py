"""Threads and memory follow what the process has, in control groups that are laid out as Linux does."""

import os
import platform
import subprocess
import sys

import pytest
import torch

from rbln_quant import machine
from rbln_quant.runtime import device
from rbln_quant.runtime.pool import thread_count

GB = 10**9
V2 = {"proc/self/cgroup": "0::/jobs/17\n", "fs/jobs/17/cpu.max": "max 100000", "fs/jobs/17/memory.max": "max"}
V2 |= {"fs/jobs/cpu.max": "1550000 100000", "fs/jobs/memory.max": f"{GB}"}
V1 = {"proc/self/cgroup": "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n1:name=systemd:/\n"}
V1 |= {"fs/memory/memory.limit_in_bytes": f"{GB}", "fs/cpu,cpuacct/cpu.cfs_quota_us": "800000"}
V1 |= {"fs/cpu,cpuacct/cpu.cfs_period_us": "50000"}


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Of 64 cores, with these files."""
    monkeypatch.setattr(machine, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path / "fs")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


@pytest.mark.parametrize("files", [V2, V1])
def test_a_containers_limits_are_shared_among_its_ranks(files, host, monkeypatch):
    assert machine.cores() == 64
    host(files)
    assert (machine.cores(), machine.default_memory()) == (16, GB // 2)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert (machine.cores(), machine.default_memory(), thread_count()) == (2, GB // 16, 5)


def test_a_pinned_rank_keeps_its_cores(host, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(64 if process else 8)))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert machine.cores() == 8


@pytest.mark.parametrize(
    ("now", "variable", "at_launch", "expected"),
    [
        (32, None, None, 4),
        (3, None, None, 3),
        (32, "32", None, 32),
        (1, "1", "A=b\0", 4),
        (1, "1", "OMP_NUM_THREADS=1\0", 1),
    ],
)
def test_torchs_threads_are_the_users_or_the_share(now, variable, at_launch, expected, host, monkeypatch):
    host(V2 | {f"proc/{os.getppid()}/environ": at_launch or ""})
    for name, value in {
        "LOCAL_WORLD_SIZE": "4",
        "OMP_NUM_THREADS": variable,
        "TORCHELASTIC_RUN_ID": at_launch and "x",
    }.items():
        if value:
            monkeypatch.setenv(name, value)
    threads = [now]
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    with device.float32_arithmetic():
        assert threads[-1] == expected
    assert threads[-1] == now


@pytest.mark.skipif(sys.platform != "linux", reason="torch has GNU's OpenMP only there")
@pytest.mark.parametrize(
    ("given", "spins"), [({}, "1000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "passive"}, "0")]
)
def test_openmp_hardly_spins_unless_the_user_says_otherwise(given, spins):
    script = "import contextlib, rbln_quant\nwith contextlib.suppress(Exception): rbln_quant.inspect('/')\nimport torch"
    env = (
        {name: value for name, value in os.environ.items() if "OMP_" not in name}
        | given
        | {"OMP_DISPLAY_ENV": "verbose"}
    )
    assert (
        f"GOMP_SPINCOUNT = '{spins}'"
        in subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True).stderr
    )


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="a setting of glibc")
@pytest.mark.parametrize(("users", "is_reused"), [({}, True), ({"MALLOC_MMAP_THRESHOLD_": "65536"}, False)])
def test_freed_memory_is_reused_unless_the_user_has_set_malloc(users, is_reused):
    program = """
import resource
from rbln_quant.machine import reuse_freed_memory
reuse_freed_memory()
for _ in range(2):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    batches = [b"x" * (1 << 20) for _ in range(64)]
    del batches
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""
    faults = int(subprocess.check_output([sys.executable, "-c", program], env=os.environ | users))
    assert (faults < 64) == is_reused
