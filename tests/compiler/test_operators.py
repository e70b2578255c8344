"""The operators against dense attention."""

import itertools
import random
import subprocess

import pytest
import torch
import torch.nn.functional as F
import transformers
from sdks import sdk_python
from support import ROOT, relative

from rbln_quant.sdk.operators import OPERATORS, paged_name, register

ops = register()
FORMS = list(itertools.product([False, True], repeat=3))
K_SCALE, V_SCALE, SCALE = torch.tensor(0.02), torch.tensor(0.003), torch.tensor(0.3)  # values saturate at 1.34


def dense(q, k, v, window=None):
    at = torch.arange(q.shape[-2])
    allowed = (at <= at[:, None]) & (at > at[:, None] - (window or len(at)))
    flat = F.scaled_dot_product_attention(q.flatten(1, 2), k[:, :, 0], v[:, :, 0], allowed, scale=0.3, enable_gqa=True)
    return flat.view(q.shape)


def fp8(x, scale):
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn)


class Scene:
    """Sequences of different lengths that share a cache of rubbish through a shuffled block table."""

    def __init__(self, seed, flash, causal, quantized, window=None):
        chance = random.Random(seed)
        torch.manual_seed(seed)
        self.flash, self.causal, self.quantized, self.window = flash, causal, quantized, window
        batch, heads, group = (chance.randint(1, 3) for _ in range(3))
        self.chunk, self.size = chance.choice([4, 8, 12]), window or (8 if flash else 48)
        self.prompts = [chance.choice([1, 7, 8, 9, 16, 23, 30]) for _ in range(batch)]
        self.tables = torch.randperm(batch * (1 if window else 48 // self.size)).view(batch, -1).short()
        self.q, self.k, self.v = (torch.randn(batch, heads, n, 48, 8) for n in (group, 1, 1))
        dtype = torch.float8_e4m3fn if quantized else torch.float32
        self.caches = [torch.randn(self.tables.numel(), heads, 1, self.size, 8).to(dtype) for _ in "kv"]
        self.by_partition = flash and seed % 2

    def call(self, phase, slots, starts, valid):
        length, seq = self.chunk if phase == "prefill" else 1, torch.tensor(starts, dtype=torch.int32)[:, None]
        qkv = [
            torch.stack([x[b, :, :, s : s + length] for b, s in zip(slots, starts, strict=True)])
            for x in (self.q, self.k, self.v)
        ]
        for x in qkv:
            x[..., valid:, :] = 9  # padding
        table, direction = self.tables[slots[0] if phase == "prefill" else slots], [False] * (phase == "prefill")
        if self.window:
            held = seq.clamp(max=self.window)
            return f"paged_sliding_window_attn_{phase}", (
                *qkv,
                *self.caches,
                held,
                held + valid,
                SCALE,
                table,
                self.size,
                *direction,
            )
        mask = [(torch.arange(48) <= (seq + torch.arange(length))[:, None, None, :, None]).float()] * (not self.causal)
        if self.by_partition:
            seq = (seq - torch.arange(0, 48, self.size)).clamp(0, self.size)
        rest = [self.size] * self.flash + direction * self.causal + [K_SCALE, V_SCALE] * self.quantized
        name = paged_name(self.flash, self.causal, phase, self.quantized)
        return name, (*qkv, *mask, *self.caches, seq, SCALE, table, self.size, *rest)

    def run(self, *step):
        name, arguments = self.call(*step)
        return getattr(ops, name)(*arguments)

    def check(self):
        k, v = (fp8(x, s).float() * s if self.quantized else x for x, s in ((self.k, K_SCALE), (self.v, V_SCALE)))
        expected, slots = dense(self.q, k, v, self.window), list(range(len(self.prompts)))
        for slot, prompt in enumerate(self.prompts):
            for start in range(0, prompt, self.chunk):
                valid = min(self.chunk, prompt - start)
                output = self.run("prefill", [slot], [start], valid)[0, :, :, :valid]
                assert torch.allclose(output, expected[slot, :, :, start : start + valid], atol=1e-5)
        for step in range(10):
            starts = [prompt + step for prompt in self.prompts]
            assert torch.allclose(
                self.run("decode", slots, starts, 1)[:, :, :, 0], expected[slots, :, :, starts], atol=1e-5
            )


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("flash", "causal", "quantized"), FORMS)
def test_paged_attention(flash, causal, quantized, seed):
    scene = Scene(seed, flash, causal, quantized)
    scene.check()
    block, row = divmod(9, scene.size)
    key = scene.k[0, :, :, 9]
    held = scene.caches[0][scene.tables[0, block].item(), :, :, row]
    assert torch.equal(held.float(), fp8(key, K_SCALE).float() if quantized else key)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("window", [1, 5, 16])
def test_sliding_windows(window, seed):
    Scene(seed, False, True, False, window).check()


def test_bidirectional_prefill_with_a_key_mask_and_sinks():
    torch.manual_seed(0)
    q, k, v, sinks = *torch.randn(3, 1, 2, 1, 6, 8), torch.randn(2, 1)
    mask, caches = torch.tensor([[1.0, 1, 0, 1, 1, 0, 0, 0]]), torch.zeros(2, 1, 2, 1, 8, 8)
    start, table = torch.zeros(1, 1, dtype=torch.int32), torch.zeros(1, dtype=torch.int16)
    output = ops.paged_causal_attn_prefill(q, k, v, *caches, start, SCALE, table, 8, True, mask=mask, s_aux=sinks)
    shares = (q @ k.mT * SCALE).exp() * mask[0, :6]
    assert torch.allclose(output, shares / (shares.sum(-1, keepdim=True) + sinks.exp().view(2, 1, 1, 1)) @ v, atol=1e-5)


def test_a_chunk_past_the_cache_is_an_error():
    name, arguments = Scene(0, False, True, False).call("prefill", [0], [0], 1)
    with pytest.raises(ValueError, match="past the cache"):
        getattr(ops, name)(*arguments[:5], arguments[5] + 47, *arguments[6:])


def test_cache_update_and_linear():
    cache, x, weight, bias = torch.zeros(2, 5, 3), torch.randn(2, 3), torch.randn(4, 3), torch.randn(4)
    result = ops.rbln_cache_update(cache, torch.ones(2, 2, 3), torch.tensor(1), torch.tensor(1))
    assert cache[1, :, 2].tolist() == [0, 1, 1, 0, 0] and torch.equal(result, cache)
    assert torch.allclose(ops.linear(x, weight, bias), F.linear(x, weight, bias), atol=1e-6)


def examples():
    scenes = [Scene(0, *form) for form in FORMS] + [Scene(0, False, True, False, 5)]
    found = dict(scene.call(phase, [0], [3], 1) for scene in scenes for phase in ("prefill", "decode"))
    found["paged_add_softmax_attn_decode"] = found["paged_attn_decode"]
    found["rbln_cache_update"] = (torch.zeros(2, 5), torch.ones(2, 2), torch.tensor(1), torch.tensor(1))
    return found | {"linear": (torch.randn(2, 3), torch.randn(4, 3))}


@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(name, monkeypatch):
    allclose = torch.allclose  # opcheck finds mutations with it, and it has no fp8 kernel
    monkeypatch.setattr(torch, "allclose", lambda a, b, **options: allclose(a.float(), b.float(), **options))
    assert set(torch.library.opcheck(getattr(ops, name).default, examples()[name]).values()) == {"SUCCESS"}


def test_the_vendors_namespace_is_left_alone():
    assert not any(hasattr(torch.ops.rbln_custom_ops, name) for name in OPERATORS)


SCHEMAS = """
import rbln_load, torch
rbln_load.install_rebel_double()
import optimum.rbln.ops
from sdk.operators import OPERATORS
for name, ours in OPERATORS.items():
    theirs = [argument.name for argument in getattr(torch.ops.rbln_custom_ops, name).default._schema.arguments]
    assert ours.names()[: len(theirs)] == theirs, (name, theirs)
"""


def test_schemas_match_those_of_sdk_0_9():
    path = f"{ROOT / 'tools'}:{ROOT / 'src' / 'rbln_quant' / 'compiler'}"
    assert subprocess.run([sdk_python("0.9"), "-c", SCHEMAS], env={"PYTHONPATH": path}).returncode == 0


def decode_with_added_mask(q, k, v, bias):
    """[1, T, heads, D] each, one step at a time; `bias` is [heads, T, T]."""
    steps, (q, k, v) = q.shape[1], (x.transpose(1, 2)[:, :, None] for x in (q, k, v))
    caches, table = torch.zeros(2, 2, *k.shape[1:]), torch.ones(1, 1, dtype=torch.int16)
    masks = bias + torch.full((steps, steps), torch.finfo().min).triu(1)
    outputs = [
        ops.paged_add_softmax_attn_decode(
            *(x[..., [t], :] for x in (q, k, v)),
            masks[None, :, None, [t]],
            *caches,
            torch.tensor([[t]], dtype=torch.int32),
            torch.tensor(1.0),
            table,
            steps,
        )
        for t in range(steps)
    ]
    return torch.cat(outputs, -2)[:, :, 0].transpose(1, 2).flatten(2)


@pytest.mark.parametrize("name", ["google-t5/t5-small", "openai/whisper-tiny"])
@torch.no_grad()
def test_add_softmax_is_the_decoder_self_attention_of(name):
    torch.manual_seed(0)
    decoder, seen = transformers.AutoModel.from_pretrained(name, use_safetensors=True).decoder, {}
    t5 = "t5" in name
    blocks = [block.layer[0].SelfAttention for block in decoder.block] if t5 else [x.self_attn for x in decoder.layers]
    parts = ("q", "k", "v", "o") if t5 else ("q_proj", "k_proj", "v_proj", "out_proj")
    for block, part in itertools.product(blocks, parts):
        getattr(block, part).register_forward_hook(lambda module, x, y: seen.update({module: (x[0], y)}))
    decoder(input_ids=torch.randint(1000, (1, 12)), encoder_hidden_states=torch.randn(1, 5, decoder.config.d_model))
    for block in blocks:
        q, k, v = (seen[getattr(block, part)][1].unflatten(-1, (-1, 64)) for part in parts[:3])
        bias = blocks[0].compute_bias(12, 12)[0] if t5 else torch.zeros(q.shape[2], 12, 12)
        output = decode_with_added_mask(q if t5 else q * block.scaling, k, v, bias)
        assert relative(output, seen[getattr(block, parts[3])][0]) < 1e-5
