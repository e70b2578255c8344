"""Attention for transformers' models that rounds keys and values as an fp8 cache would.

As in the SDK, a soft cap on the attention logits is left out, unless the implementation is `CAPPED`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from ..errors import RblnQuantError
from ..quant.formats import FP8
from ..quant.rounding import fake_quantize

IMPLEMENTATION = "rbln_quant"  # for any input
# For whole sequences without padding or a cache. For text, these never build a mask of length x length.
UNPADDED, CAPPED = "rbln_quant_unpadded", "rbln_quant_unpadded_capped"

# Those that are implemented or that the mask repeats, and those that a model passes on to every module.
_KNOWN_ARGUMENTS = {"scaling", "dropout", "softcap", "sliding_window", "is_causal", "position_ids", "cache_position"}
_KNOWN_ARGUMENTS |= {"use_cache", "return_dict", "labels", "logits_to_keep", "token_type_ids", "mm_token_type_ids"}
_KNOWN_ARGUMENTS |= {"s_aux", "indices"}  # sinks, and the keys that an indexer has picked

_QUERY_CHUNK = 256
# Up to so many keys, torch's CPU kernel also computes the scores that are masked. Small chunks leave most of them out.
_KEY_BLOCK, _SHORT_QUERY_CHUNK = 512, 64


@dataclass(frozen=True)
class _Window:
    """Takes a mask's place."""

    size: int


_Mask = _Window | Tensor | None


def check_arguments(module: nn.Module, arguments: Mapping[str, Any]) -> None:
    """An argument that our attention left out would change the model, and its reference with it, without a sign."""
    for name, value in arguments.items():
        if name not in _KNOWN_ARGUMENTS and value is not None and value is not False:
            raise RblnQuantError(
                f"transformers gives the attention of {type(module).__name__} the argument {name}, which is not "
                "implemented here. Use the release of transformers in requirements.txt, or upgrade rbln-quant."
            )


def _cached(module: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    k_scale, v_scale = getattr(module, "k_scale", None), getattr(module, "v_scale", None)
    if k_scale is None or v_scale is None:
        return key, value
    return fake_quantize(key, k_scale, FP8).to(key.dtype), fake_quantize(value, v_scale, FP8).to(value.dtype)


def allowed_keys(indices: Tensor, keys: int) -> Tensor:
    """[B, 1, queries, keys], from the keys that an indexer has picked for each query."""
    return indices.new_zeros(*indices.shape[:2], keys, dtype=torch.bool).scatter_(2, indices.long(), True)[:, None]


def _for_every_head(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """A GPU has one float32 kernel whose memory is linear in the length, and it does not take grouped heads."""
    if key.shape[1] == query.shape[1]:
        return key, value
    group = query.shape[1] // key.shape[1]
    return key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)


def _attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any) -> Any:
    check_arguments(module, kwargs)
    key, value = _cached(module, key, value)
    sinks, indices = kwargs.pop("s_aux", None), kwargs.pop("indices", None)
    if sinks is None and indices is None:
        if mask is None and not query.is_cpu and query.shape[2] == key.shape[2]:
            key, value = _for_every_head(query, key, value)
            output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=kwargs.get("scaling"))
            return output.transpose(1, 2).contiguous(), None
        kwargs.pop("softcap", None)
        kwargs["is_causal"] = True  # where there is no mask: a prefix that sees itself whole comes with one
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    if mask is None:
        positions = torch.arange(key.shape[2], device=key.device)
        allowed = positions <= (positions[-1:] if query.shape[2] == 1 else positions[: query.shape[2]])[:, None]
    else:
        allowed = mask if mask.dtype == torch.bool else mask == 0
    if indices is not None:
        allowed = allowed & allowed_keys(indices, key.shape[2])
    output = _attend(query, key, value, allowed, scaling=kwargs["scaling"], cap=None, sinks=sinks)
    return output.transpose(1, 2).contiguous(), None


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    allowed: Tensor,
    *,
    scaling: float,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """A head's sink is one more logit, whose share of the attention is thrown away."""
    is_plain = not cap and sinks is None
    if query.is_cpu and is_plain:
        return F.scaled_dot_product_attention(query, key, value, allowed, scale=scaling, enable_gqa=True)
    key, value = _for_every_head(query, key, value)
    if is_plain:
        return F.scaled_dot_product_attention(query, key, value, allowed, scale=scaling)
    scores = query @ key.mT * scaling
    scores = (torch.tanh(scores / cap) * cap if cap else scores).masked_fill(~allowed, -torch.inf)
    if sinks is None:
        return scores.softmax(-1) @ value
    return torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1] @ value


def _is_short_on_cpu(query: Tensor) -> bool:
    return query.is_cpu and query.shape[2] <= _KEY_BLOCK


def _in_chunks(
    query: Tensor, key: Tensor, value: Tensor, *, window: int, indices: Tensor | None, **settings: Any
) -> Tensor:
    """[B, heads, T, D] to [B, T, heads, D], a chunk of queries at a time against the keys that they can see."""
    outputs, positions = [], torch.arange(query.shape[2], device=query.device)
    chunk = _SHORT_QUERY_CHUNK if _is_short_on_cpu(query) else _QUERY_CHUNK
    if not query.is_cpu:  # once, since gradients keep every chunk's keys
        key, value = _for_every_head(query, key, value)
    for start in range(0, query.shape[2], chunk):
        queries, keys = slice(start, start + chunk), slice(max(0, start - window + 1), start + chunk)
        distance = positions[queries, None] - positions[keys]
        allowed = (distance >= 0) & (distance < window)
        if indices is not None:
            allowed = allowed & allowed_keys(indices[:, queries], len(positions))[..., keys]
        output = _attend(query[:, :, queries], key[:, :, keys], value[:, :, keys], allowed, **settings)
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, 1).contiguous()


def _unpadded_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: _Mask, *, caps: bool, **kwargs: Any
) -> Any:
    """Keys arrive after their norm and RoPE. A module's `watch_attention`, if any, sees them before rounding."""
    check_arguments(module, kwargs)
    if watch := getattr(module, "watch_attention", None):
        watch(query, key, value, kwargs["scaling"])
    length, cap = query.shape[2], kwargs.get("softcap") if caps else None
    sinks, indices = kwargs.get("s_aux"), kwargs.get("indices")
    settings = {"scaling": kwargs["scaling"], "cap": cap, "sinks": sinks}
    if indices is not None:  # an indexer may ask for a real mask, but no family with one has more than a causal mask
        mask = None
    if isinstance(mask, Tensor):
        key, value = _cached(module, key, value)
        return _attend(query, key, value, mask, **settings).transpose(1, 2).contiguous(), None
    size = min(mask.size, length) if mask else length
    # A CPU's only kernel with linear memory needs values as wide as the keys, which latent attention lacks.
    has_kernel = not (_is_short_on_cpu(query) or (query.is_cpu and value.shape[-1] != key.shape[-1]))
    if size == length and not cap and sinks is None and indices is None and has_kernel:
        return _attention(module, query, key, value, None, **kwargs)
    return _in_chunks(query, *_cached(module, key, value), window=size, indices=indices, **settings), None


def _window_for_mask(*, local_size: int | None = None, **settings: Any) -> _Mask:
    """A real mask is built only where it is more than causal, as when an image's tokens all see each other."""
    if not settings.get("allow_is_causal_skip", True):
        return sdpa_mask(local_size=local_size, **settings)
    return _Window(local_size) if local_size else None


def _mask(**settings: Any) -> Tensor | None:
    """An indexer adds the mask to its scores, so that one has to be of floats."""
    return eager_mask(**settings) if hasattr(settings.get("config"), "index_topk") else sdpa_mask(**settings)


# Without a mask function, sliding windows vanish silently.
AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
for _name in (UNPADDED, CAPPED):
    AttentionInterface.register(_name, partial(_unpadded_attention, caps=_name == CAPPED))
    AttentionMaskInterface.register(_name, _window_for_mask)
