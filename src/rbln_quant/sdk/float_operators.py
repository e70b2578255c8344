"""The operators that the vendor's graphs call for experts and for linear attention. Only the stand-in needs them."""

import torch
from torch import Tensor
from transformers.activations import ACT2FN

from .operators import VENDOR_NAMESPACE


def _experts(
    hidden_states: Tensor,
    gate_proj_weight: Tensor,
    up_proj_weight: Tensor,
    down_proj_weight: Tensor,
    masked_routing_weight: Tensor,
    hidden_act: str,
) -> Tensor:
    """Hidden states are [tokens, hidden], weights [experts, out, in], and routing weights [experts, tokens]."""
    activation = ACT2FN["gelu_pytorch_tanh" if "gelu" in hidden_act else hidden_act]
    output = torch.zeros_like(hidden_states)
    for expert, shares in enumerate(masked_routing_weight):
        tokens = shares.nonzero()[:, 0]
        x = hidden_states[tokens]
        inner = activation(x @ gate_proj_weight[expert].T) * (x @ up_proj_weight[expert].T)
        output[tokens] += (inner @ down_proj_weight[expert].T * shares[tokens, None]).to(output.dtype)
    return output


def _triangular_update(attn: Tensor) -> Tensor:
    """(I - A)^-1 - I for a strictly lower triangular A: the forward substitution of the chunked delta rule."""
    eye = torch.eye(attn.shape[-1], dtype=attn.dtype)
    return torch.linalg.solve_triangular(eye - attn, eye.expand_as(attn), upper=False) - eye


def register() -> None:
    for namespace, name, compute in (
        (VENDOR_NAMESPACE, "custom_moe_glu", _experts),
        ("rbln", "tri_recur_update", _triangular_update),
    ):
        if hasattr(getattr(torch.ops, namespace), name):
            torch.library.register_kernel(f"{namespace}::{name}", "cpu", compute)
        else:
            torch.library.custom_op(f"{namespace}::{name}", compute, mutates_args=())
