"""Real vLLM and vllm-rbln, in the environment that RBLN_PYTHON_VLLM names, on the pretended NPU of npu_host."""

import json
import os
import shlex
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import warm
from safetensors.torch import load_file
from support import REBEL, ROOT

PYTHON = os.environ.get("RBLN_PYTHON_VLLM")
NPU_HOST = ROOT / "tests" / "npu_host"
_SETTINGS = {
    "PYTHONPATH": str(NPU_HOST),
    "VLLM_CACHE_ROOT": str(Path(PYTHON or ".").parent.parent / "cache"),  # what it has found out about each class
    "PYTHONDONTWRITEBYTECODE": "",  # or each fork compiles a thousand modules
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_DISABLE_COMPILE_CACHE": "1",
    "VLLM_RBLN_USE_DEVICE_TENSOR": "0",  # the plug-in's own mode for host tensors
    "VLLM_RBLN_ENABLE_WARM_UP": "0",
    "VLLM_RBLN_NUMA": "0",
    "RBLN_NUM_THREADS": "1",
    "OMP_WAIT_POLICY": "PASSIVE",  # the optimum worker takes two threads, which would spin beside other tests
    "TORCHDYNAMO_DISABLE": "1",
}
_LIBRARIES = ("rebel", "engine", "numba", "compressed_tensors", "optimum.rbln.transformers.models.llama.modeling_llama")


class Refused(Exception):
    """By vLLM or the plug-in."""


def _environment(npu):
    return os.environ | _SETTINGS | {"RBLN_FORCE_NPU_NAME": npu}


def forked(*words, npu=REBEL, env=None):
    options = {"libraries": _LIBRARIES, "python": PYTHON, "settings": tuple(_SETTINGS.items())}
    return warm.run(*words, env=_environment(npu) | (env or {}), **options)


def _arguments(line):
    program, command, *words = shlex.split(line, comments=True)
    assert (program, command) == ("vllm", "serve"), line
    return words


def _engine(*words, npu):
    result = forked("-c", "import engine; engine.main()", *words, npu=npu)
    if result.returncode:
        raise Refused(result.stderr[-6000:])
    return result.stdout


def check(line, npu=REBEL):
    """Give a printed command to the parser and the validation."""
    return json.loads(_engine("check", *_arguments(line), npu=npu).splitlines()[-1])


def logits(line, prompt, forced, npu=REBEL):
    """Start a printed command's engine. Returns the logits after the prompt, and after each forced token."""
    with tempfile.TemporaryDirectory() as folder:
        given, out = Path(folder, "ids.json"), Path(folder, "logits.safetensors")
        given.write_text(json.dumps([prompt, forced]))
        _engine("logits", given, out, *_arguments(line), npu=npu)
        return load_file(out)["logits"].clone()


def _is_up(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


@contextmanager
def serving(line, npu=REBEL, env=None):
    """The address of the real server, on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, words = f"http://127.0.0.1:{port}", [PYTHON, "-m", "engine", "serve", *_arguments(line), "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log:
        server = psutil.Popen(words, env=_environment(npu) | (env or {}), stdout=log, stderr=subprocess.STDOUT)
        try:
            deadline = time.monotonic() + 600
            while not _is_up(url):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise Refused(log.read()[-5000:])
                time.sleep(0.3)
            yield url
        finally:
            log.seek(0)
            print("".join(line for line in log if "ERROR" in line)[-9000:])  # which pytest shows if the test fails
            if server.poll() is None:
                for process in [*server.children(recursive=True), server]:
                    process.kill()
            server.wait()
