"""The compiler's operators that vllm-rbln's native path calls, as their call sites imply them.

q is [batch, kv heads, group, tokens, dim], and a cache [blocks, 2, kv heads, 1, block, dim].
"""

import functools

import torch
from saved_graphs import stand_in

_MEMORY = {}


def _attend(q, k, v, scale, start, window=None):
    behind = start + torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])
    hidden = (behind < 0) | (behind >= window) if window else behind < 0
    scores = (q.float() @ k.float().mT * scale).masked_fill(hidden, -torch.inf)
    return (scores.softmax(-1) @ v.float()).to(q.dtype)


def _paged(q, k, v, cache, scale, starts, tables, window=None, scales=None, fp8=None):
    size, outputs = cache.shape[-2], torch.zeros_like(q)
    for row, table in enumerate(torch.atleast_2d(tables).long()):
        start = int(starts[row, 0])
        places = torch.arange(min(start + q.shape[-2], len(table) * size))  # a prefill is padded to a whole chunk
        blocks, slots, count, both = table[places // size], places % size, len(places) - start, []
        for side, new in enumerate((k, v)):
            new = new[row, :, 0, :count].transpose(0, 1)
            if fp8:
                limit = torch.finfo(fp8).max
                new = (new.float() / scales[side]).clamp(-limit, limit).to(fp8).view(cache.dtype)
            cache[blocks[start:], side, :, 0, slots[start:]] = new
            held = cache[blocks, side, :, 0, slots].transpose(0, 1)[:, None]
            both.append(held.view(fp8).float() * scales[side] if fp8 else held)
        outputs[row, :, :, :count] = _attend(q[row, :, :, :count], *both, scale, start, window)
    return outputs


def _causal(q, k, v, cache, starts, scale, tables, _, sinks):
    assert sinks is None, "the stand-in has no attention sinks"
    return _paged(q, k, v, cache, scale, starts, tables)


def _flash(q, k, v, cache, scale, starts, tables, _, sinks, k_scale, v_scale, fp8):
    assert sinks is None, "the stand-in has no attention sinks"
    return _paged(q, k, v, cache, scale, starts, tables, scales=(k_scale, v_scale), fp8=fp8)


def _appending_window(q, k, v, cache, starts, scale, tables, window, is_causal, mask, sinks):
    assert sinks is None, "the stand-in has no attention sinks"
    return _paged(q, k, v, cache, scale, starts, tables, window)


def _shifting_window(q, k, v, cache, held, ends, scale, tables, *rest):
    assert rest[-1] is None, "the stand-in has no attention sinks"
    window, outputs = cache.shape[-2], torch.zeros_like(q)
    for row, block in enumerate(tables.flatten().tolist()):
        start, end = int(held[row, 0]), int(ends[row, 0])
        both = torch.cat([cache[block, ..., :start, :], torch.stack([k[row], v[row]])], dim=-2)
        outputs[row] = _attend(q[row], *both, scale, start, window)
        cache[block, ..., : min(end, window), :] = both[..., max(end - window, 0) : end, :]
    return outputs


def _experts(x, gate, up, down, routing, activation, expert_map, *biases):
    assert activation == "silu" and not any(bias is not None for bias in biases)
    if expert_map is not None:
        routing = routing[expert_map >= 0]
    inner = torch.nn.functional.silu(x.float() @ gate.float().mT) * (x.float() @ up.float().mT)
    return (inner @ down.float().mT * routing[..., None]).sum(0).to(x.dtype)


def _fp8_experts(x, gate, gate_scale, up, up_scale, down, down_scale, routing, size, activation, *rest):
    def widen(codes, scale):
        blocks = scale.repeat_interleave(int(size), 1).repeat_interleave(int(size), 2)
        return codes.float() * blocks[:, : codes.shape[1], : codes.shape[2]]

    *biases, expert_map = rest
    weights = widen(gate, gate_scale), widen(up, up_scale), widen(down, down_scale)
    return _experts(x, *weights, routing, activation, expert_map, *biases)


def _resident(cache):
    """The plug-in's caches are on the meta device, since their memory is the runtime's."""
    storage = cache.untyped_storage()
    if storage not in _MEMORY:
        _MEMORY[storage] = stand_in.lazy_zeros((storage.nbytes(),), torch.uint8)
    return _MEMORY[storage].view(cache.dtype).as_strided(cache.shape, cache.stride(), cache.storage_offset())


def _with_caches(function, x, *rest, is_prompt_sorted=False):
    """torch takes its "fake" kernel while it traces, but also whenever one argument is on the meta device."""
    if type(x) is not torch.Tensor:
        return torch.empty_like(x)
    return function(x, *(_resident(y) if getattr(y, "is_meta", False) else y for y in rest))


def define():
    kinds = {"T": "Tensor", "M": "Tensor(a!)", "?": "Tensor?", "i": "int", "b": "bool", "s": "str", "d": "ScalarType?"}
    operators = {
        "causal_attention_naive_prefill": (_causal, "TTTMTTTT?"),
        "causal_attention_naive_decode": (_causal, "TTTMTTTT?"),
        "flash_causal_attention_naive_prefill": (_flash, "TTTMTTTT???d"),
        "flash_causal_attention_naive_decode": (_flash, "TTTMTTTT???d"),
        "sliding_window_attention_naive_prefill": (_shifting_window, "TTTMTTTTT?"),
        "sliding_window_attention_naive_decode": (_shifting_window, "TTTMTTTTT??"),
        "sliding_window_attention_v1": (_appending_window, "TTTMTTTib??"),
        "custom_moe_glu": (_experts, "TTTTTs????"),
        "custom_moe_glu_group_dequantize": (_fp8_experts, "TTTTTTTTTs????"),
    }
    for name, (function, signature) in operators.items():
        name, arguments = f"rbln_custom_ops::{name}", (f"{kinds[kind]} x{i}" for i, kind in enumerate(signature))
        kernel = functools.partial(_with_caches, function)
        torch.library.define(name, f"({', '.join(arguments)}, *, bool is_prompt_sorted=False) -> Tensor")
        torch.library.impl(name, "cpu", kernel)
        torch.library.register_fake(name, kernel)
