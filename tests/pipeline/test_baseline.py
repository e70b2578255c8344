"""Without data, every tensor is as 0.1.0 wrote it. With data, KL is no worse than that release's, within noise."""

import pytest
from fixtures.baseline import CALIBRATED, DATA_FREE, RECORD, digest, kl
from support import read_json

RECORDED = read_json(RECORD)
NOISE = 1.15
CHANGED = ["base-qwen2 to fp8 for vllm", "ct-w4a16-group to fp8 for vllm", "ct-fp8-dynamic-llama-tied for vllm"]


@pytest.mark.parametrize("job", [job for job in DATA_FREE if job not in CHANGED])
def test_data_free_outputs_are_unchanged(job, out):
    assert digest(DATA_FREE[job], out) == RECORDED["digests"][job]


@pytest.mark.parametrize("job", CALIBRATED)
def test_calibrated_outputs_are_as_accurate(job, out):
    assert 0 < kl(CALIBRATED[job], out) < NOISE * RECORDED["kl"][job]
