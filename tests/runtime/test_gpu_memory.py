"""The estimate for a GPU, against the real code on the meta device. The benchmark does the same at full size."""

import importlib.util

import pytest
from support import ROOT

_spec = importlib.util.spec_from_file_location("operations", ROOT / "benchmarks" / "operations.py")
operations = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(operations)

# An eighth of an 8B model's width, whose scores at this length would take several times its other tensors.
NARROW = operations.MODELS["8B"] | {"hidden_size": 512, "intermediate_size": 1792, "num_attention_heads": 4}
NARROW |= {"num_key_value_heads": 1, "vocab_size": 4000}


@pytest.mark.parametrize("window", [None, 4096])
@pytest.mark.parametrize("job", ["int4", "fp8"])
def test_long_sequences_stay_within_the_estimate(job, window):
    options = operations.JOBS[job] | ({"kv_cache": "fp16"} if window else {})
    config = NARROW | ({"model_type": "mistral", "sliding_window": window} if window else {})
    tracer, announced = operations.trace(config, options, samples=2, length=16384)
    assert 0.3 * announced < tracer.peak < 0.9 * announced
