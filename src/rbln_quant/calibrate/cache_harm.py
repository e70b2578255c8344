"""What an fp8 cache does to attention.

fp8 keeps three bits of each key. Where a few channels of the keys are far larger than the rest, as large key biases
make them, the rounding error in those channels outweighs all that tells one key from another.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from ..data.windows import Samples
from ..formats.describe import Source
from ..progress import track
from ..quant.formats import FP8
from ..quant.rounding import fake_quantize, scale_for
from ..results import AttentionHarm, significant
from ..runtime.reading import read_float_block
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
    for index in track(range(len(source.blocks)), "Trying an fp8 cache"):
        block = read_float_block(source, index)
        module, attention = runner.build(block), block.spec.attention
        with ExitStack() as stack:
            if attention:
                name = block.full_name(attention.module)
                stack.enter_context(watching_attention(module.get_submodule(attention.module), partial(watch, name)))
            hidden = runner.run(module, index, hidden, 0)
    return found
