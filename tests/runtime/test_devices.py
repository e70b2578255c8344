"""Calibration, evaluation and generation away from the CPU."""

import json
import os
import shlex
import sys
from types import SimpleNamespace

import pytest
import torch
import warm
from support import CORPUS, MOE, ROOT, SMALL, TEXT, family_model, process, read_json, shards
from tiny_models import tiny

import rbln_quant
from rbln_quant.calibrate.calibration import Calibration
from rbln_quant.pipeline import run
from rbln_quant.pipeline.estimate import Estimate
from rbln_quant.quant import solver
from rbln_quant.runtime.device import float32_arithmetic
from rbln_quant.runtime.states import States, Store

FP8 = "--weights fp8 --activations fp8 --kv-cache fp8"
JOBS = [
    ("quantize", "qwen2", "--weights int4"),
    ("quantize", "gemma3_text", "--weights int4"),
    ("quantize", "qwen3", FP8),
    ("quantize", "qwen2", FP8 + " --effort balanced --observer mse"),
    ("quantize", "llama", FP8 + " --effort balanced --sdk 0.9 --max-memory 1MB"),
    ("quantize", "llama", "--weights int8 --activations int8 --effort balanced"),
    ("quantize", "modelopt-int8-sq", "--weights int4 --activations int8 --static"),
    ("calibrate", "ct-fp8-block", "--observer percentile"),
    ("quantize", "llama", "--weights int4 --effort best"),
    ("quantize", MOE, "--weights int4 --layout vllm"),
]


def commands(folder):
    for index, (job, name, options) in enumerate(JOBS):
        source, out = CORPUS / name if "-" in name else family_model(name), folder / str(index)
        yield [job, source, "-o", out, *options.split(), "--samples", 8, "--seq-len", 64]
        yield ["evaluate", out, "--reference", source, "--data", TEXT, "--samples", 8, "--seq-len", 64, "--save"]
        yield ["generate", out, "Hello", "--max-new-tokens", 2]


def test_a_pretend_gpu_agrees_with_the_cpu(tmp_path, cli):
    budget = {"quantize": ["--max-device-memory", "1GB"]}  # without one, hidden states leave the device
    lines = [shlex.join(map(str, words + budget.get(words[0], []))) for words in commands(tmp_path / "pretend")]
    warm.output(ROOT / "tests" / "pretend_gpu.py", *lines)
    assert not any(cli(*words).exit_code for words in commands(tmp_path / "cpu"))
    for index, job in enumerate(JOBS):
        ours, cpu = (read_json(tmp_path / x / str(index) / "rbln_quant_evaluation.json") for x in ("pretend", "cpu"))
        assert ours["kl"] == pytest.approx(cpu["kl"], rel=0.15), job


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("options", [{"weights": "int4"}, {"weights": "fp8", "activations": "fp8", "kv_cache": "fp8"}])
@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_cuda_agrees_with_the_cpu(options, effort, tmp_path):
    folder, kl = family_model("qwen2"), {}
    for device in ("cpu", "cuda"):
        rbln_quant.quantize(folder, tmp_path / device, effort=effort, device=device, **options)
        kl[device] = rbln_quant.evaluate(tmp_path / device, reference=folder, data=TEXT, device=device)["kl"]
    assert kl["cuda"] == pytest.approx(kl["cpu"], rel=0.15)


def test_states_stay_on_the_device_while_they_fit(tmp_path):
    store = Store(tmp_path, 400, torch.device("meta"), device_budget=800)
    kept = [store.keep(torch.ones(100)) for _ in range(4)]
    assert [each.device.type for each in kept[:3]] == ["meta", "meta", "cpu"] and len(list(tmp_path.iterdir())) == 1
    store.drop(kept[0])
    assert States(store, [torch.ones(100)]).shapes == [(100,)] and len(list(tmp_path.iterdir())) == 1


def test_a_gpu_that_is_too_small_is_refused_before_the_work(refused, monkeypatch):
    monkeypatch.setattr(run, "usable_memory", lambda _: 100_000)
    refused(["quantize", CORPUS / "base-llama", "--weights", "int4"], "of GPU memory", "100.0 kB may be used")


def test_a_budget_for_a_gpu_is_not_ignored_on_a_cpu(out):
    with pytest.raises(rbln_quant.UsageError, match="--device cuda"):
        rbln_quant.quantize(CORPUS / "base-llama", out, weights="int4", max_device_memory="1GB")


@pytest.mark.parametrize("spelling", ["legacy", "fp32_precision"])
def test_the_callers_precision_is_set_aside_and_put_back(spelling):
    matmul = torch.backends.cuda.matmul
    with float32_arithmetic():  # which also undoes this test's own changes
        if spelling == "legacy":
            torch.set_float32_matmul_precision("medium")
        else:
            matmul.fp32_precision = "tf32"
        with float32_arithmetic():
            assert matmul.fp32_precision == torch.backends.mkldnn.matmul.fp32_precision == "ieee"
            assert not matmul.allow_tf32
        assert matmul.fp32_precision == "tf32"
        assert spelling != "legacy" or torch.get_float32_matmul_precision() == "medium"


def test_autocast_and_inference_mode_change_nothing(out):
    rbln_quant.quantize(CORPUS / "base-llama", out, weights="int4", **SMALL)
    with torch.inference_mode(), torch.autocast("cpu"):
        rbln_quant.quantize(CORPUS / "base-llama", out.with_name("cast"), weights="int4", **SMALL)
    assert shards(out) == shards(out.with_name("cast"))


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory."), MemoryError()])
def test_running_out_of_memory_keeps_the_finished_layers(error, out, cli, monkeypatch):
    words, original = (
        ["quantize", CORPUS / "base-llama", "-o", out, "--weights", "int4", "--samples", 4],
        Calibration.process,
    )

    def failing(self, block):
        if block.index:
            raise error
        original(self, block)

    with monkeypatch.context() as patch:
        patch.setattr(Calibration, "process", failing)
        stopped = cli(*words)
    assert stopped.exit_code == 1 and "ran out of memory" in stopped.stderr
    assert "Resuming: 1 of" in cli(*words, "--max-memory", "1MB").stderr


def test_a_gpu_that_ran_out_is_given_a_budget_that_spills():
    needs = Estimate(working=10**9, output=0, device_working=20 * 10**9, device_states=40 * 10**9)
    with pytest.raises(rbln_quant.RblnQuantError, match="--max-device-memory 30000MB"), run._out_of_memory(needs):
        raise torch.OutOfMemoryError("CUDA out of memory.")


def test_triton_without_a_c_compiler_gives_way_to_the_plain_sweep(monkeypatch, caplog):
    def sweep(*_):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(solver, "find_spec", lambda _: True)
    monkeypatch.setattr("rbln_quant.quant.triton_sweep", SimpleNamespace(sweep=sweep), raising=False)
    assert not solver._triton_works.__wrapped__(torch.device("cpu")) and "Failed to find C compiler" in caplog.text


def test_installed_gpu_kernels_are_not_used_on_a_cpu(tmp_path):
    folder = tmp_path / "fla" / "ops"
    folder.mkdir(parents=True)
    (tmp_path / "fla" / "__init__.py").write_text("from .ops import gated_delta_rule")
    kernel = "def chunk_gated_delta_rule(*args, **kwargs):\n    raise RuntimeError('0 active drivers')\n"
    (folder / "gated_delta_rule.py").write_text(kernel + "recurrent_gated_delta_rule = chunk_gated_delta_rule\n")
    model, env = tiny("qwen3_5")[0], os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    result = process("generate", model, "Hello", "--max-new-tokens", 3, "--json", env=env)
    assert json.loads(result.stdout)["tokens"] == rbln_quant.generate(model, "Hello", max_new_tokens=3)["tokens"]
