"""What the NPU's attention operators compute, in plain torch.

Shapes: q is [B, H, G, T, D] for H key-value heads with G query heads each; k and v are [B, H, 1, T, D]; a cache is
[blocks, H, 1, block_size, D].
"""

import torch
from torch import Tensor

_FP8_MAX = 448


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: Tensor, bias: Tensor, sinks: Tensor | None) -> Tensor:
    """One sequence. `bias` is added to the scores [H, G, T, keys]; a sink is a logit whose share is thrown away."""
    scores = q.float() @ k.float().transpose(-1, -2) * scale + bias
    if sinks is not None:
        scores = torch.cat([scores, sinks.reshape(*q.shape[:2], 1, 1).expand(*q.shape[:3], 1)], -1)
    return (scores.softmax(-1)[..., : k.shape[-2]] @ v.float()).to(q.dtype)


def _hiding(allowed: Tensor) -> Tensor:
    """Finite, so that a padded query with nothing to see gives rubbish and not NaN."""
    return torch.where(allowed, 0.0, torch.finfo(torch.float32).min)


def _write_then_read(cache: Tensor, new: Tensor, table: Tensor, start: int, keys: int, scale: Tensor | None) -> Tensor:
    """Put `new` [H, 1, T, D] at position `start`, and return the first `keys` positions as the cache holds them."""
    size, positions = cache.shape[-2], torch.arange(keys)
    blocks, rows = table.long()[positions // size], positions % size
    written = slice(start, start + new.shape[-2])
    new = new if scale is None else (new / scale).clamp(-_FP8_MAX, _FP8_MAX)
    cache[blocks[written], :, :, rows[written]] = new.permute(2, 0, 1, 3).to(cache.dtype)
    held = cache[blocks, :, :, rows].permute(1, 2, 0, 3).float()
    return held if scale is None else held * scale


def paged(
    masking: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kcache: Tensor,
    vcache: Tensor,
    seq: Tensor,
    scale: Tensor,
    block_table: Tensor,
    block_size: int,
    mask: Tensor | None = None,
    partition: int | None = None,
    is_bidirectional: bool = False,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    s_aux: Tensor | None = None,
) -> Tensor:
    """`masking` is "causal" (any mask is over keys), "masked" (1 attends, 0 hides) or "added" (to the scores).

    Flash attention splits the same sum by partition, so it differs here only in what it accepts.
    """
    if block_size != kcache.shape[-2] or partition not in (None, block_size):
        raise ValueError(f"block_size {block_size} and partition {partition} must match the cache's {kcache.shape[-2]}")
    if (k_scale is not None) != (kcache.dtype == torch.float8_e4m3fn):
        raise ValueError(f"a {kcache.dtype} cache does not suit this operator")
    batch, length = q.shape[0], q.shape[-2]
    outputs = []
    for b, (table, cached) in enumerate(zip(block_table.reshape(batch, -1), seq.reshape(batch, -1), strict=True)):
        start = int(cached.sum())  # some releases give a count for each partition
        keys = start + length
        if keys > len(table) * block_size:
            raise ValueError(f"positions up to {keys} reach past the cache's {len(table) * block_size}")
        if masking == "causal":
            last = start + torch.arange(length)[:, None]
            allowed = torch.arange(keys) <= (keys if is_bidirectional else last)
            bias = _hiding(allowed if mask is None else allowed & (mask[b, :keys] != 0))
        elif mask is None:
            raise ValueError("this operator needs a mask")
        elif masking == "masked":
            keys = max([keys, *(mask[b].flatten(0, -2).any(0).nonzero()[-1:, 0] + 1).tolist()])
            bias = _hiding(mask[b, ..., :keys] != 0)
        else:
            keys, bias = mask.shape[-1], mask[b]
        held_k = _write_then_read(kcache, k[b], table, start, keys, k_scale)
        held_v = _write_then_read(vcache, v[b], table, start, keys, v_scale)
        outputs.append(_attend(q[b], held_k, held_v, scale, bias, s_aux))
    return torch.stack(outputs)


def sliding(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kcache: Tensor,
    vcache: Tensor,
    cache_seq_len: Tensor,
    cache_offset: Tensor,
    scale: Tensor,
    block_table: Tensor,
    block_size: int,
    is_bidirectional: bool = False,
    attn_mask: Tensor | None = None,
    s_aux: Tensor | None = None,
) -> Tensor:
    """A sequence's one block holds its last `block_size` positions, oldest first.

    The vendor derives `attn_mask` from `cache_seq_len`, so it adds nothing.
    """
    outputs = []
    for b, block in enumerate(block_table.flatten().tolist()):
        held, end = int(cache_seq_len.flatten()[b]), int(cache_offset.flatten()[b])
        keys, values = (
            torch.cat([c[block, :, :, :held], new[b].to(c.dtype)], -2) for c, new in ((kcache, k), (vcache, v))
        )
        at, own = torch.arange(keys.shape[-2]), held + torch.arange(q.shape[-2])[:, None]
        allowed = (at > own - block_size) & (at < end if is_bidirectional else at <= own)
        outputs.append(_attend(q[b], keys, values, scale, _hiding(allowed), s_aux))
        kept = min(end, block_size)
        for cache, rows in ((kcache, keys), (vcache, values)):
            cache[block, :, :, :kept] = rows[:, :, end - kept : end]
    return torch.stack(outputs)
