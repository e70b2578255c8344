"""Tuning by gradient, against transformers' KL on text that it has not seen."""

from dataclasses import replace

import pytest
import torch
import transformers
from support import ROOT, family_model, float_logits, shards, tensors

from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.formats.describe import describe
from rbln_quant.options.groups import JobOptions
from rbln_quant.pipeline.run import run_pipeline
from rbln_quant.planning import QUANTIZE, make_plan


def written(folder, tune, **options):
    """`tune` has changes to the plan's settings."""
    job = JobOptions(weights="int4", effort="best", seq_len=128, **options)
    plan = make_plan(describe(open_checkpoint(family_model("llama"))), QUANTIZE, job)
    method = replace(plan.method, tune=replace(plan.method.tune, **tune))
    run_pipeline(replace(plan, method=method), folder, overwrite=False, device=None, memory=10**10)
    return folder


def kl(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor(tokenizer((ROOT / "examples" / "scoring.txt").read_text("utf-8")).input_ids[:4096]).view(-1, 128)
    theirs, ours = (float_logits(each, ids).log_softmax(-1) for each in (family_model("llama"), folder))
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


def test_it_lowers_the_kl_of_the_fit_that_it_starts_from(tmp_path):
    tuned, fitted = (written(tmp_path / name, tune, samples=128) for name, tune in [("a", {}), ("b", {"epochs": 0})])
    assert kl(tuned) < 0.97 * kl(fitted)
    codes = [values for values in tensors(tuned).values() if values.dtype == torch.int8]
    assert min(each.min() for each in codes) >= -8 and max(each.max() for each in codes) <= 7


@pytest.mark.parametrize("harm", [{"rate": 1000, "highest_rate": 5}, {"scale_rate": 1000}])
def test_what_does_worse_on_held_out_text_is_dropped(harm, tmp_path):
    harmed, fitted = (written(tmp_path / name, tune, samples=8) for name, tune in [("a", harm), ("b", {"epochs": 0})])
    assert shards(harmed) == shards(fitted)
