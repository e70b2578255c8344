"""Calibration, evaluation and generation away from the CPU."""

import shlex

import pytest
import torch
import warm
from support import CORPUS, MOE, ROOT, SMALL, TEXT, family_model, read_json, shards

import rbln_quant
from rbln_quant.pipeline import run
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
