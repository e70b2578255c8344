"""The Python of each optimum-rbln release. 0.12 is in the test environment; `make test-sdks` provides the others."""

import json
import multiprocessing
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest


def sdk_python(sdk):
    variable = f"RBLN_PYTHON_{sdk.replace('.', '_')}"
    python = os.environ.get(variable) or (sdk == "0.12" and sys.executable)
    return python or pytest.skip(f"{variable} is not set")


def _run_script(words):
    sys.argv = words
    runpy.run_path(words[0], run_name="__main__")


class WarmSubprocess:
    """Takes the place of `subprocess` for the SDK's interpreter, and forks dry runs from a process that has already
    imported the libraries, which is most of a tiny model's time."""

    def __getattr__(self, name):
        return getattr(subprocess, name)

    def run(self, words, **options):
        python, *script = words
        if python != sys.executable or json.loads(Path(script[1]).read_text())["task"] != "dry_run":
            return subprocess.run(words, **options)
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["transformers.models.llama.modeling_llama", "diffusers", "peft", "pytest"])
        process = context.Process(target=_run_script, args=(script,))
        process.start()
        process.join()
        return subprocess.CompletedProcess(words, process.exitcode, b"")
