"""Attention without a mask of length x length, against transformers' eager attention."""

import sys

import pytest
import torch
import transformers
import warm
from support import TEXT, random_model, relative, token_ids
from tiny_models import outputs

from rbln_quant import RblnQuantError
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.formats.describe import describe
from rbln_quant.runtime import attention
from rbln_quant.runtime.attention import CAPPED
from rbln_quant.runtime.block import read_float_block
from rbln_quant.runtime.runner import Runner
from rbln_quant.simulator import simulator


@pytest.mark.parametrize("window", [1, 24, 256, 300, 4000])
@pytest.mark.parametrize(("family", "settings"), [("mistral", {}), ("gemma2", {"attn_logit_softcapping": 0.5})])
@torch.no_grad()
def test_windows_and_soft_caps_across_chunks(family, settings, window, source):
    model, ids = (
        describe(open_checkpoint(random_model(source, family, sliding_window=window, **settings))),
        token_ids(600, 2),
    )
    runner = Runner(model, torch.device("cpu"), CAPPED)
    (hidden,) = runner.embed([{"input_ids": ids}])
    for index in range(2):
        hidden = runner.run(runner.build(read_float_block(model, index)), index, hidden, 0)
    assert relative(runner.logits(hidden.flatten(0, 1)), outputs(source, ids).flatten(0, 1)) < 2e-5


PEAKS = """
import sys, rbln_quant
for length in (256, 32768):
    options = {"weights": "fp8", "activations": "fp8", "samples": 1, "seq_len": length, "data": sys.argv[2]}
    rbln_quant.quantize(sys.argv[1], f"{sys.argv[1]}-{length}", **options)
    print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_under_a_window_is_linear_in_the_length(source):
    random_model(source, "mistral", max_position_embeddings=32768)
    short, long = map(int, warm.output("-c", PEAKS, source, TEXT).split())
    assert 1024 * (long - short) < 32768 * 8000  # a mask alone would take 32768 bytes for each token


@pytest.mark.parametrize("name", [attention.IMPLEMENTATION, attention.UNPADDED, simulator._IMPLEMENTATION])
def test_an_argument_that_is_not_implemented_is_refused(name):
    heads = torch.ones(1, 1, 2, 4)
    with pytest.raises(RblnQuantError, match="position_bias"):
        transformers.AttentionInterface()[name](
            torch.nn.Module(), heads, heads, heads, None, scaling=1, step=None, position_bias=heads
        )
