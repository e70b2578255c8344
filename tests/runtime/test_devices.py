"""Calibration, evaluation and generation away from the CPU."""

import shlex

import pytest
import torch
import warm
from support import CORPUS, ROOT, TEXT, family_model, read_json

import rbln_quant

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
]


def commands(folder):
    for index, (job, name, options) in enumerate(JOBS):
        source, out = CORPUS / name if "-" in name else family_model(name), folder / str(index)
        yield [job, source, "-o", out, *options.split(), "--samples", 8, "--seq-len", 64]
        yield ["evaluate", out, "--reference", source, "--data", TEXT, "--samples", 8, "--seq-len", 64, "--save"]
        yield ["generate", out, "Hello", "--max-new-tokens", 2]


def test_a_pretend_gpu_agrees_with_the_cpu(tmp_path, cli):
    lines = [shlex.join(map(str, words)) for words in commands(tmp_path / "pretend")]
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
