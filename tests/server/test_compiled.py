"""What `compile` writes passes the server's validation, and vllm-rbln's optimum worker answers from it."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
import vllm_server
from served_models import error_of, servable, serve_lines
from support import ATOM, REBEL, ROOT
from tiny_experts import published
from tiny_models import MODELS, tiny
from tiny_vision import VISION_MODELS, tiny_vision

import rbln_quant

FEW = {"samples": 4, "seq_len": 64}
WORKER = "vllm_rbln.v1.worker.optimum_worker.RBLNOptimumWorker"
SCHEMES = {
    "int4": {"weights": "int4", "effort": "fast"},
    "int8": {"weights": "int8"},
    "fp8": {"weights": "fp8"},
    "int4 and dynamic int8": {"weights": "int4", "effort": "fast", "activations": "int8"},
    "int8 and static int8": {"weights": "int8", "activations": "int8", "static": True, **FEW},
    "int8 and an fp8 cache": {"weights": "int8", "kv_cache": "fp8", **FEW},
    "all in fp8": {"weights": "fp8", "activations": "fp8", "kv_cache": "fp8", **FEW},
}
NATIVE_ONLY = ("exaone4", "glm4")
SOURCES = {name: lambda name=name: tiny(name)[0] for name in MODELS if " with " not in name and name not in NATIVE_ONLY}
SOURCES |= {f"{name} with images": lambda name=name: tiny_vision(name) for name in VISION_MODELS}
SOURCES |= {name: lambda name=name: published(name) for name in ("qwen3_moe", "qwen2_moe", "qwen3_vl_moe", "mixtral")}


def compiled(cli, folder, npu, *options):
    """The printed command, if there is one."""
    result = cli("compile", folder, "-o", "compiled", "--npu", npu, *options)
    assert result.exit_code == 0, result.output
    return next(iter(serve_lines(result.stdout)), None)


@pytest.mark.parametrize("name", SCHEMES)
def test_the_worker_answers_in_every_scheme(name, cli):
    npu, has_cache = REBEL if "fp8" in name else ATOM, "kv_cache" in SCHEMES[name]
    rbln_quant.quantize(servable("llama"), "out", **SCHEMES[name], npu=npu)
    line = compiled(cli, "out", npu, "--batch-size", 2)
    assert vllm_server.check(line, npu) == {"worker": WORKER, "caching": not has_cache}
    rounds_as_it_runs = has_cache or "activations" in SCHEMES[name]
    assert error_of(line, "out", npu=npu) < (0.06 if rounds_as_it_runs else 1e-4)


@pytest.mark.parametrize(("name", "options"), [("gemma2", []), ("opt", []), ("qwen3", ["--attn-impl", "flash_attn"])])
def test_the_worker_answers_with_windows_by_from_model_and_with_flash_attention(name, options, cli):
    rbln_quant.quantize(servable(name), "out", weights="int8")
    assert error_of(compiled(cli, "out", ATOM, *options), "out", length=1100, npu=ATOM) < 1e-4


@pytest.mark.parametrize("name", SOURCES)
def test_every_family_that_gets_a_command_passes_validation(name, cli):
    result = rbln_quant.quantize(SOURCES[name](), "out", weights="int8", npu=ATOM)
    assert bool(serve_lines(Path("out/README.md").read_text())) == (not result["serving_obstacle"])
    line = compiled(cli, "out", ATOM)
    if result["serving_obstacle"]:
        assert line is None and not is_listed(result["architecture"])
    else:
        assert vllm_server.check(line, ATOM)["worker"] == WORKER and is_listed(result["architecture"])


def is_listed(class_name):
    code = "from vllm_rbln.utils.optimum.registry import _RBLN_SUPPORTED_MODELS as listed; print(*listed)"
    return class_name in vllm_server.forked("-c", code).stdout.split()


def test_the_changelogs_command_mends_a_folder_that_was_compiled_before(cli):
    rbln_quant.quantize(servable("llama"), "out", weights="int8")
    line, config = compiled(cli, "out", ATOM), Path("compiled/config.json")
    config.write_text(config.read_text().replace("pack-quantized", "int-quantized"))
    with pytest.raises(vllm_server.Refused, match="Assertion failed"):
        vllm_server.check(line, ATOM)
    (command,) = re.findall(r"`(sed -i .*?)`", (ROOT / "CHANGELOG.md").read_text())
    subprocess.run(shlex.split(command), check=True)
    assert vllm_server.check(line, ATOM)["worker"] == WORKER
