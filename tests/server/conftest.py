"""These tests need real vLLM. `make test-server` installs it and runs them."""

import os
import subprocess

import pytest
import vllm_server
from support import ATOM

from rbln_quant.compiler import interpreter

collect_ignore_glob = [] if vllm_server.PYTHON else ["test_*.py"]


class _OnTheHost:
    """Takes the place of `subprocess` for the SDK's interpreter."""

    def __getattr__(self, name):
        return getattr(subprocess, name)

    def run(self, words, **options):
        result = vllm_server.forked(
            *words[1:], npu=os.environ.get("RBLN_FORCE_NPU_NAME", ATOM), env={"TORCHDYNAMO_DISABLE": "0"}
        )
        return subprocess.CompletedProcess(words, result.returncode, result.stderr.encode())


@pytest.fixture(autouse=True)
def warm_sdk(monkeypatch, tmp_path):
    """`compile` finds a compiler, and printed commands run in a folder of their own."""
    monkeypatch.setattr(interpreter, "subprocess", _OnTheHost())
    monkeypatch.chdir(tmp_path)
