"""What an fp8 cache does to attention, and the turn and scale of each pair of key channels that disturb it least.

fp8 keeps three bits of each key. Where a few channels of the keys are far larger than the rest, as large key biases
make them, the rounding error in those channels outweighs all that tells one key from another.

RoPE turns a pair's two channels together, so it commutes with any further turn and gain of that pair, which the
queries can undo. fp8's error in a channel follows that channel's size, and it reaches a score through the same channel
of the query. So it matters how the keys and the queries lie to the axes.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from ..data.windows import Samples
from ..families import Role
from ..formats.describe import Source
from ..progress import track
from ..quant.formats import FP8
from ..quant.rounding import fake_quantize, scale_for
from ..results import AttentionHarm, significant
from ..runtime.block import Block, read_float_block
from ..runtime.ranks import Ranks
from ..runtime.runner import Runner

_QUERIES = 32  # from the end of each sequence
_PROBE_TOKENS = 512


def attention_harm(query: Tensor, key: Tensor, scaling: float) -> Tensor:
    """The KL of the attention weights and the noise in the keys, each averaged over the heads."""
    query = query[:, :, -_QUERIES:].unflatten(1, (key.shape[1], -1)) * scaling  # [B, kv heads, group, queries, D]
    positions = torch.arange(key.shape[2], device=key.device)
    future = positions[-_QUERIES:, None] < positions
    rounded = fake_quantize(key, scale_for(key.abs().max(), FP8), FP8)
    exact, ours = ((query @ k[:, :, None].mT).masked_fill(future, -1e30).log_softmax(-1) for k in (key, rounded))
    kl = (exact.exp() * (exact - ours)).sum(-1).mean().clamp(min=0)
    spread = (key - key.mean(2, keepdim=True)).norm(dim=(2, 3))
    noise = ((rounded - key).norm(dim=(2, 3)) / spread).nan_to_num(0, 0).mean()
    return torch.stack([kl, noise])


def mean_harm(batches: list[Tensor]) -> AttentionHarm:
    kl, noise = torch.stack(batches).mean(0).tolist()
    return AttentionHarm(kl=significant(kl), key_noise=significant(noise))


@contextmanager
def watching_attention(attention: nn.Module, watch: Callable[[Tensor, Tensor, Tensor, float], None]) -> Iterator[None]:
    """`watch` gets the queries, keys and values, and the factor on their products."""
    vars(attention)["watch_attention"] = watch
    try:
        yield
    finally:
        del vars(attention)["watch_attention"]


def _probe_batch(samples: Samples) -> dict[str, Tensor]:
    if not samples.sequences:
        return samples.batches()[0]
    sequences = [ids[:_PROBE_TOKENS] for ids in samples.sequences]
    longest = max(map(len, sequences))
    chosen = [ids for ids in sequences if len(ids) == longest][: _PROBE_TOKENS // longest]
    return {"input_ids": torch.tensor(chosen)}


@torch.no_grad()
def probe_cache(source: Source, samples: Samples, device: torch.device) -> dict[str, AttentionHarm]:
    """The harm to every attention module, from a short pass through the float model."""
    runner, found = Runner(source, device), dict[str, AttentionHarm]()

    def watch(name: str, query: Tensor, key: Tensor, value: Tensor, scaling: float) -> None:
        found[name] = mean_harm([attention_harm(query, key, scaling)])

    (hidden,) = runner.embed([_probe_batch(samples)])
    for index in track(range(source.architecture.layers), "Trying an fp8 cache"):
        block = read_float_block(source, index)
        module, attention = runner.build(block), block.spec.attention
        with ExitStack() as stack:
            if attention:
                name = block.full_name(attention.module)
                stack.enter_context(watching_attention(module.get_submodule(attention.module), partial(watch, name)))
            hidden = runner.run(module, index, hidden, 0)
    return found


_ANGLES = [step / 8 * math.pi / 2 for step in range(8)]  # a quarter turn only swaps the channels
_GAINS = [2 ** (-step / 8) for step in range(8)]  # and an octave leaves the error as it is
_STRIDE = 4  # of the tokens that are tried


def _turned(heads: Tensor, cos: Tensor | float, sin: Tensor | float) -> Tensor:
    """A head's channels are the last dimension, and a pair is one from each half."""
    first, second = heads.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


def _score_noise(queries: Tensor, keys: Tensor) -> Tensor:
    """[angles * gains, key heads, pairs], from two of [B, heads, T, D]. The first token is unlike the others."""
    scale = scale_for(2 * keys.abs().max(), FP8).log2().ceil().exp2()  # with room for a pair in one channel
    queries, keys = queries[:, :, 1::_STRIDE].unflatten(1, (keys.shape[1], -1)), keys[:, :, 1::_STRIDE]
    noises = []
    for angle in _ANGLES:
        energies = _turned(queries, math.cos(angle), math.sin(angle)).square_().sum((0, 2, 3))
        turned = _turned(keys, math.cos(angle), math.sin(angle))
        for gain in _GAINS:
            errors = fake_quantize(turned, scale / gain, FP8).sub_(turned).square_().sum((0, 2))
            noises.append((errors * energies).unflatten(1, (2, -1)).sum(1))
    return torch.stack(noises) / max(1, keys.shape[0] * keys.shape[2])


def align_keys(block: Block, batches: Iterable[tuple[Tensor, Tensor]], ranks: Ranks) -> None:
    """`batches` are the float block's queries and keys after RoPE. The K scale must then be a power of two."""
    best = ranks.sum(torch.stack([_score_noise(queries, keys) for queries, keys in batches]).sum(0)).argmin(0).cpu()
    angles, gains = torch.tensor(_ANGLES)[best // len(_GAINS)], torch.tensor(_GAINS)[best % len(_GAINS)]
    factors = {Role.QUERY: 1 / gains, Role.KEY: gains}
    for name, linear in block.spec.linears.items():
        if linear.role not in factors:
            continue
        cos, sin = factors[linear.role] * angles.cos(), factors[linear.role] * angles.sin()
        block.projections[name].weight = _with_turned_rows(block.floats(name), cos, sin)
        if (bias := f"{name}.bias") in block.vectors:
            block.vectors[bias] = _with_turned_rows(block.vectors[bias][:, None], cos, sin)[:, 0]


def _with_turned_rows(weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`cos` and `sin` are [key heads, pairs], and the query heads that share a key head turn with it."""
    heads = weight.T.unflatten(1, (len(cos), -1, 2 * cos.shape[1]))
    return _turned(heads, cos[:, None].to(weight.device), sin[:, None].to(weight.device)).flatten(1).T.contiguous()
