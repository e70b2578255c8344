"""The compiler's operators that vllm-rbln's native path calls, inferred from their call sites.

q is [batch, kv heads, group, tokens, dim], and a cache [blocks, 2, kv heads, 1, block, dim].
"""

import functools

import torch
from saved_graphs import float_operators, stand_in

_MEMORY = {}
_FP4_ARGUMENTS = (
    "".join(f"Tensor? {name}_proj_scale_2=None, " for name in ("gate", "up", "down")) + "str? weight_dtype=None"
)
_CLAMPING = ("swiglu_alpha", "swiglu_limit", "swiglu_beta")  # which the pre-release passes too
_FP4_ARGUMENTS += "".join(f", float? {name}=None" for name in _CLAMPING)


def _attend(q, k, v, scale, start, window=None, sinks=None):
    behind = start + torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])
    hidden = (behind < 0) | (behind >= window) if window else behind < 0
    scores = (q.float() @ k.float().mT * scale).masked_fill(hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(*q.shape[:2], 1, 1).expand(*q.shape[:3], 1)], -1)
    return (scores.softmax(-1)[..., : k.shape[-2]] @ v.float()).to(q.dtype)


def _paged(q, k, v, cache, scale, starts, tables, window=None, scales=None, fp8=None, sinks=None):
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
        outputs[row, :, :, :count] = _attend(q[row, :, :, :count], *both, scale, start, window, sinks)
    return outputs


def _causal(q, k, v, cache, starts, scale, tables, _, sinks):
    return _paged(q, k, v, cache, scale, starts, tables, sinks=sinks)


def _flash(q, k, v, cache, scale, starts, tables, _, sinks, k_scale, v_scale, fp8):
    return _paged(q, k, v, cache, scale, starts, tables, scales=(k_scale, v_scale), fp8=fp8, sinks=sinks)


def _appending_window(q, k, v, cache, starts, scale, tables, window, is_causal, mask, sinks):
    return _paged(q, k, v, cache, scale, starts, tables, window, sinks=sinks)


def _shifting_window(q, k, v, cache, held, ends, scale, tables, *rest):
    window, outputs = cache.shape[-2], torch.zeros_like(q)
    for row, block in enumerate(tables.flatten().tolist()):
        start, end = int(held[row, 0]), int(ends[row, 0])
        both = torch.cat([cache[block, ..., :start, :], torch.stack([k[row], v[row]])], dim=-2)
        outputs[row] = _attend(q[row], *both, scale, start, window, rest[-1])
        cache[block, ..., : min(end, window), :] = both[..., max(end - window, 0) : end, :]
    return outputs


def _written(cache, new, starts, tables):
    """For each sequence: where its new tokens start, and all that a cache [blocks, block, dim] then holds of it."""
    size = cache.shape[1]
    for row, table in enumerate(torch.atleast_2d(tables).long()):
        start = int(starts[row].sum())
        places = torch.arange(min(start + new.shape[1], len(table) * size))
        blocks, slots = table[places // size], places % size
        cache[blocks[start:], slots[start:]] = new[row, : len(places) - start].to(cache.dtype)
        yield start, cache[blocks, slots].float()


def _latent(q, latent, rotary, cache, starts, tables, scale, picked=None):
    """q is [batch, heads, tokens, 576]. Every head reads the same cache, whose first channels are the values."""
    outputs = []
    for row, (start, held) in enumerate(_written(cache, torch.cat([latent, rotary], -1), starts, tables)):
        allowed = torch.arange(len(held)) <= start + torch.arange(q.shape[2])[:, None]
        if picked is not None:
            allowed &= (picked[row, :, :, None] == torch.arange(len(held))).any(1)
        scores = (q[row].float() @ held.T * scale).masked_fill(~allowed, -torch.inf)
        outputs.append(scores.softmax(-1) @ held[:, : latent.shape[-1]])
    return torch.stack(outputs).to(q.dtype)


def _sparse_latent(q, latent, rotary, cache, scale, starts, tables, picked):
    return _latent(q, latent, rotary, cache, starts, tables, scale, picked)


def _indexer(q, k, cache, scale, weights, starts, tables, count, scale_cache):
    """[batch, tokens, count]: the positions of the keys that each query attends to."""
    assert scale_cache is None, "the stand-in has no fp8 cache for an indexer"
    if cache.data_ptr() not in _MEMORY:  # in float32, since bfloat16 would flip near ties and hide any other difference
        _MEMORY[cache.data_ptr()] = stand_in.lazy_zeros(cache.shape, torch.float32).view(len(cache), -1, k.shape[-1])
    picked = []
    for row, (start, held) in enumerate(_written(_MEMORY[cache.data_ptr()], k, starts, tables)):
        scores = ((q[row].float() @ held.T * scale).relu() * weights[row].float().T[..., None]).sum(0)
        scores = scores.masked_fill(torch.arange(len(held)) > start + torch.arange(len(scores))[:, None], -torch.inf)
        picked.append(torch.nn.functional.pad(scores, (0, count), value=-torch.inf).topk(count).indices)
    return torch.stack(picked).int()


def _mxfp4_experts(*arguments):
    *tensors, routing, alpha, limit, expert_map = arguments
    routing = routing if expert_map is None else routing[expert_map >= 0]
    return float_operators.mxfp4_experts(*tensors, routing, alpha, limit)


def _experts(x, gate, up, down, routing, activation, expert_map, *biases):
    assert activation == "silu" and not any(bias is not None for bias in biases)
    if expert_map is not None:
        routing = routing[expert_map >= 0]
    inner = torch.nn.functional.silu(x.float() @ gate.float().mT) * (x.float() @ up.float().mT)
    return (inner @ down.float().mT * routing[..., None]).sum(0).to(x.dtype)


def _group_experts(x, gate, gate_scale, up, up_scale, down, down_scale, routing, size, activation, *rest, **fp4):
    # It imports torchvision, which needs rebel.py to have been imported.
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    def widen(codes, scale, name):
        if fp4.get("weight_dtype"):
            levels = unpack_fp4_from_uint8(
                codes.flatten(0, 1), codes[..., 0].numel(), 2 * codes.shape[2], torch.float32
            )
            scales = scale.float().repeat_interleave(int(size), 2) * fp4[f"{name}_proj_scale_2"].view(-1, 1, 1)
            return levels.view_as(scales) * scales
        blocks = scale.repeat_interleave(int(size), 1).repeat_interleave(int(size), 2)
        return codes.float() * blocks[:, : codes.shape[1], : codes.shape[2]]

    assert all(fp4.get(name) is None for name in _CLAMPING)
    *biases, expert_map = rest
    weights = widen(gate, gate_scale, "gate"), widen(up, up_scale, "up"), widen(down, down_scale, "down")
    return _experts(x, *weights, routing, activation, expert_map, *biases)


def _resident(cache):
    """The plug-in's caches are on the meta device, since their memory is the runtime's."""
    storage = cache.untyped_storage()
    if storage not in _MEMORY:
        _MEMORY[storage] = stand_in.lazy_zeros((storage.nbytes(),), torch.uint8)
    return _MEMORY[storage].view(cache.dtype).as_strided(cache.shape, cache.stride(), cache.storage_offset())


def _with_caches(function, x, *rest, is_prompt_sorted=False, **named):
    """torch takes its "fake" kernel while it traces, but also whenever one argument is on the meta device."""
    if type(x) is not torch.Tensor:
        if function is _indexer:
            return x.new_empty(len(x), x.shape[2], rest[-2], dtype=torch.int32)
        return x.new_empty(*x.shape[:-1], rest[0].shape[-1] if function in (_latent, _sparse_latent) else x.shape[-1])
    return function(x, *(_resident(y) if getattr(y, "is_meta", False) else y for y in rest), **named)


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
        "custom_moe_glu_group_dequantize": (_group_experts, "TTTTTTTTTs????"),
        "custom_moe_glu_mxfp4": (_mxfp4_experts, "TTTTTTTTTTTTT?"),
        "paged_flash_causal_mla_naive_prefill": (_latent, "TTTMTTT"),
        "paged_flash_causal_mla_naive_decode": (_latent, "TTTMTTT"),
        "sparse_attn_deepseek_mla": (_sparse_latent, "TTTMTTTT"),
        "sparse_attn_deepseek_indexer": (_indexer, "TTMTTTTi?"),
    }
    for name, (function, signature) in operators.items():
        name, arguments = f"rbln_custom_ops::{name}", (f"{kinds[kind]} x{i}" for i, kind in enumerate(signature))
        kernel = functools.partial(_with_caches, function)
        named = _FP4_ARGUMENTS if function is _group_experts else "bool is_prompt_sorted=False"
        torch.library.define(name, f"({', '.join(arguments)}, *, {named}) -> Tensor")
        torch.library.impl(name, "cpu", kernel)
        torch.library.register_fake(name, kernel)
