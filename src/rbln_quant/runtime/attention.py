"""Attention for transformers' models that rounds keys and values as an fp8 cache would."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ..quant.rounding import fake_quantize

IMPLEMENTATION = "rbln_quant"


def _attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any) -> Any:
    """Keys arrive after their norm and RoPE. A module's `watch_kv`, if it has one, sees them before rounding."""
    if watch := getattr(module, "watch_kv", None):
        watch(key, value)
    k_scale, v_scale = (getattr(module, name, None) for name in ("k_scale", "v_scale"))
    if k_scale is not None and v_scale is not None:
        key = fake_quantize(key, k_scale, "fp8").to(key.dtype)
        value = fake_quantize(value, v_scale, "fp8").to(value.dtype)
    return sdpa_attention_forward(module, query, key, value, mask, **kwargs)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)  # without one, sliding windows vanish silently
