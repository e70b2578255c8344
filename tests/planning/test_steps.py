"""A job has a method, which the manifest records and which can be edited."""

from dataclasses import replace

import pytest
import torch
from support import CORPUS, SMALL, TEXT, tensors

import rbln_quant
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.formats.describe import describe
from rbln_quant.options.groups import JobOptions
from rbln_quant.pipeline.run import run_pipeline
from rbln_quant.planning import QUANTIZE, make_plan
from rbln_quant.runtime import loading


@pytest.mark.parametrize(
    ("function", "name", "options", "expected"),
    [
        ("convert", "ct-fp8-kv", {}, "carry_input_scales carry_cache_scales round"),
        ("convert", "quark-int8", {}, "carry_input_scales round fold_input_scales"),
        ("calibrate_scales", "ct-fp8-kv", SMALL, "measure_input_scales measure_cache_scales round"),
        (
            "quantize",
            "base-llama",
            {"weights": "int4", **SMALL},
            "rotate_residual rotate_values balance_columns weigh_outputs refit solve fit_head",
        ),
    ],
)
def test_the_manifest_records_the_steps(function, name, options, expected, out):
    result = getattr(rbln_quant, function)(CORPUS / name, out, **options)
    assert [step["step"] for step in result["steps"]] == expected.split()


def test_a_step_that_is_taken_out_of_the_plan_is_not_run(out):
    plan = make_plan(describe(open_checkpoint(CORPUS / "base-llama")), QUANTIZE, JobOptions(weights="int4", **SMALL))
    method = replace(plan.method, transforms=plan.method.transforms[1:])
    manifest, _ = run_pipeline(replace(plan, method=method), out, overwrite=False, device=None, memory=1 << 30)
    assert manifest["steps"][-2] == {"step": "solve", "damping": 0.03, "trials": 4, "temper": True, "sink_share": 0.125}
    assert torch.equal(*(tensors(folder)["model.embed_tokens.weight"] for folder in (out, CORPUS / "base-llama")))


def test_our_own_output_is_read_without_the_planner(out, monkeypatch):
    rbln_quant.convert(CORPUS / "ct-fp8-kv", out)
    monkeypatch.delattr(loading, "make_plan")
    assert rbln_quant.evaluate(out, reference=CORPUS / "ct-fp8-kv", data=TEXT, **SMALL)["kl"] < 0.01
