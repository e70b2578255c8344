"""Python processes forked from a server that has already imported the libraries, which is most of a tiny job's time.

The server never imports rbln_quant, so each process starts that afresh, and ends as any Python does. A test of what
gets imported, or of a variable that a library reads on import, needs a real `subprocess` instead.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

TORCH = ("torch", "numba")
TRANSFORMERS = (*TORCH, "transformers.models.llama.modeling_llama", "transformers.models.auto.tokenization_auto")
_ENVIRONMENT = dict(os.environ)
_TIMEOUT = 600


@cache
def _server(libraries, rank, python, settings):
    words, environment = [python, __file__, *libraries], _ENVIRONMENT | dict(settings)
    return subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True)


def run(*words, env=None, cwd=None, libraries=TRANSFORMERS, rank=0, python=sys.executable, settings=()):
    """Run `python WORDS` and capture its output. Each rank has its own server, and so its own seed for hashes.

    `settings` are pairs of the variables that the libraries read as they are imported.
    """
    server = _server(libraries, rank, python, settings)
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        job = {"words": list(map(str, words)), "env": dict(env or os.environ), "cwd": str(cwd or Path.cwd())}
        print(json.dumps(job | {"stdout": stdout.name, "stderr": stderr.name}), file=server.stdin, flush=True)
        return subprocess.CompletedProcess(words, int(server.stdout.readline()), stdout.read(), stderr.read())


def output(*words, **options):
    result = run(*words, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def _serve():
    """Fork for each job, and answer with its exit status. Returns only in the child."""
    for line in sys.stdin:
        child = os.fork()
        if not child:
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


def _become(words, env, cwd, stdout, stderr):
    signal.alarm(_TIMEOUT)
    for descriptor, path in enumerate((os.devnull, stdout, stderr)):
        os.dup2(os.open(path, os.O_RDWR), descriptor)
    if env.get("HF_ENDPOINT") != os.environ.get("HF_ENDPOINT") and "huggingface_hub" in sys.modules:
        sys.exit("huggingface_hub has already read HF_ENDPOINT. Pass libraries=warm.TORCH.")
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    sys.path[:1] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    match words:
        case ["-c", code, *arguments]:
            sys.argv = ["-c", *arguments]
            exec(code, {"__name__": "__main__"})
        case ["-m", module, *arguments]:
            sys.argv = [module, *arguments]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_]:
            sys.argv = words
            runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    for library in sys.argv[1:]:
        importlib.import_module(library)
    gc.freeze()
    gc.enable()
    _become(**_serve())
