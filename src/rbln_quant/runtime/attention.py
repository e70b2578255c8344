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
from transformers.masking_utils import sdpa_mask

from ..errors import RblnQuantError
from ..quant.formats import FP8
from ..quant.rounding import fake_quantize

IMPLEMENTATION = "rbln_quant"  # for any input
# For whole sequences without padding or a cache. For text, these never build a mask of length x length.
UNPADDED, CAPPED = "rbln_quant_unpadded", "rbln_quant_unpadded_capped"

# Those that are implemented or that the mask repeats, and those that a model passes on to every module.
_KNOWN_ARGUMENTS = {"scaling", "dropout", "softcap", "sliding_window", "is_causal", "position_ids", "cache_position"}
_KNOWN_ARGUMENTS |= {"use_cache", "return_dict", "labels", "logits_to_keep", "token_type_ids", "mm_token_type_ids"}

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


def _attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any) -> Any:
    check_arguments(module, kwargs)
    kwargs.pop("softcap", None)
    kwargs["is_causal"] = True  # where there is no mask: a prefix that sees itself whole comes with one
    return sdpa_attention_forward(module, query, *_cached(module, key, value), mask, **kwargs)


def _attend(query: Tensor, key: Tensor, value: Tensor, allowed: Tensor, *, scaling: float, cap: float | None) -> Tensor:
    if query.is_cpu and not cap:  # on a GPU, the kernel that takes a mask does not take grouped heads
        return F.scaled_dot_product_attention(query, key, value, allowed, scale=scaling, enable_gqa=True)
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    if not cap:
        return F.scaled_dot_product_attention(query, key, value, allowed, scale=scaling)
    scores = torch.tanh(query @ key.mT * (scaling / cap)) * cap
    return scores.masked_fill(~allowed, -torch.inf).softmax(-1) @ value


def _is_short_on_cpu(query: Tensor) -> bool:
    return query.is_cpu and query.shape[2] <= _KEY_BLOCK


def _in_chunks(query: Tensor, key: Tensor, value: Tensor, *, window: int, scaling: float, cap: float | None) -> Tensor:
    """[B, heads, T, D] to [B, T, heads, D], a chunk of queries at a time against the keys that they can see."""
    outputs, positions = [], torch.arange(query.shape[2], device=query.device)
    chunk = _SHORT_QUERY_CHUNK if _is_short_on_cpu(query) else _QUERY_CHUNK
    for start in range(0, query.shape[2], chunk):
        queries, keys = slice(start, start + chunk), slice(max(0, start - window + 1), start + chunk)
        distance = positions[queries, None] - positions[keys]
        allowed = (distance >= 0) & (distance < window)
        output = _attend(query[:, :, queries], key[:, :, keys], value[:, :, keys], allowed, scaling=scaling, cap=cap)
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
    if isinstance(mask, Tensor):
        key, value = _cached(module, key, value)
        return _attend(query, key, value, mask, scaling=kwargs["scaling"], cap=cap).transpose(1, 2).contiguous(), None
    size = min(mask.size, length) if mask else length
    if size == length and not cap and not _is_short_on_cpu(query):
        return _attention(module, query, key, value, None, **kwargs)
    return _in_chunks(query, *_cached(module, key, value), window=size, scaling=kwargs["scaling"], cap=cap), None


def _window_for_mask(*, local_size: int | None = None, **settings: Any) -> _Mask:
    """A real mask is built only where it is more than causal, as when an image's tokens all see each other."""
    if not settings.get("allow_is_causal_skip", True):
        return sdpa_mask(local_size=local_size, **settings)
    return _Window(local_size) if local_size else None


# Without a mask function, sliding windows vanish silently.
AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
for _name in (UNPADDED, CAPPED):
    AttentionInterface.register(_name, partial(_unpadded_attention, caps=_name == CAPPED))
    AttentionMaskInterface.register(_name, _window_for_mask)
