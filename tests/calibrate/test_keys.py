"""Turning the keys for an fp8 cache, held against transformers' own models."""

import math

import pytest
import torch
from support import CORPUS, SMALL, relative, tensors, token_ids
from tiny_experts import MIXTURES, published
from tiny_models import MODELS, tiny
from tiny_vision import VISION_MODELS, tiny_vision

import rbln_quant
from rbln_quant.calibrate.kv_cache import align_keys, watching_attention
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.formats.describe import describe
from rbln_quant.runtime.block import read_float_block
from rbln_quant.runtime.ranks import Ranks
from rbln_quant.runtime.runner import Runner


@torch.no_grad()
def before_and_after(folder):
    """The first block's output, queries and keys; none if its family does not allow the turn."""
    source, results = describe(open_checkpoint(folder)), []
    runner, block = Runner(source, torch.device("cpu")), read_float_block(source, 0)
    if not (block.spec.attention and block.spec.attention.paired_halves):
        return []
    (hidden,) = runner.embed([{"input_ids": token_ids(16, 64)}])
    for _ in range(2):
        module, seen = runner.build(block), []
        with watching_attention(module.self_attn, lambda q, k, *_, seen=seen: seen.append((q, k))):
            results.append((runner.run(module, 0, hidden, 0) - hidden, *seen[0]))
        align_keys(block, seen, Ranks())
    return results


def test_every_family_that_allows_the_turn_keeps_its_function():
    folders = {name: tiny(name)[0] for name in MODELS} | {name: tiny_vision(name) for name in VISION_MODELS}
    folders |= {name: published(name) for name in MIXTURES}
    turned = {name: results for name, folder in folders.items() if (results := before_and_after(folder))}
    assert {"llama", "qwen2", "gemma2", "qwen2_vl"} <= turned.keys()
    for name, ((output, _, keys), (same_output, _, other_keys)) in turned.items():
        assert relative(other_keys, keys) > 0.1, name
        assert relative(same_output, output) < 1e-4, name


def test_the_turn_lowers_the_noise_in_the_scores():
    noises = []
    for _, queries, keys in before_and_after(CORPUS / "base-llama"):
        keys = keys.repeat_interleave(queries.shape[1] // keys.shape[1], 1)
        errors = keys.to(torch.float8_e4m3fn).float() - keys
        noises.append(float((queries @ errors.mT).square().mean()))
    assert noises[1] < 0.95 * noises[0]


@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_only_turned_keys_need_a_power_of_two_for_a_scale(effort, out):
    rbln_quant.quantize(CORPUS / "base-llama", out, weights="fp8", kv_cache="fp8", effort=effort, **SMALL)
    scales = [float(value) for name, value in tensors(out).items() if name.endswith("k_scale")]
    assert {math.log2(scale).is_integer() for scale in scales} == {effort == "balanced"}
