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


def _from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    values = levels[torch.stack([blocks & 15, blocks >> 4], -1).long()].view(*scales.shape, -1)
    return (values * torch.exp2(scales.float() - 127)[..., None]).flatten(1)


def mxfp4_experts(
    hidden_states: Tensor,
    gate_proj_blocks: Tensor,
    gate_proj_scales: Tensor,
    gate_proj_bias: Tensor,
    up_proj_blocks: Tensor,
    up_proj_scales: Tensor,
    up_proj_bias: Tensor,
    down_proj_blocks: Tensor,
    down_proj_scales: Tensor,
    down_proj_bias: Tensor,
    masked_routing_weight: Tensor,
    alpha: Tensor,
    limit: Tensor,
) -> Tensor:
    """Inferred from its call site, and from the clamped SwiGLU that the model is defined by."""
    output = torch.zeros_like(hidden_states)
    for expert, shares in enumerate(masked_routing_weight):
        tokens = shares.nonzero()[:, 0]
        if not len(tokens):
            continue
        x = hidden_states[tokens].float()
        gate = x @ _from_mxfp4(gate_proj_blocks[expert], gate_proj_scales[expert]).T + gate_proj_bias[expert]
        up = x @ _from_mxfp4(up_proj_blocks[expert], up_proj_scales[expert]).T + up_proj_bias[expert]
        gate, up = gate.clamp(max=float(limit)), up.clamp(-float(limit), float(limit))
        inner = gate * torch.sigmoid(gate * alpha) * (up + 1)
        y = inner @ _from_mxfp4(down_proj_blocks[expert], down_proj_scales[expert]).T + down_proj_bias[expert]
        output[tokens] += (y * shares[tokens, None]).to(output.dtype)
    return output


def _triangular_update(attn: Tensor) -> Tensor:
    """(I - A)^-1 - I for a strictly lower triangular A: the forward substitution of the chunked delta rule."""
    eye = torch.eye(attn.shape[-1], dtype=attn.dtype)
    return torch.linalg.solve_triangular(eye - attn, eye.expand_as(attn), upper=False) - eye


def register() -> None:
    for namespace, name, compute in (
        (VENDOR_NAMESPACE, "custom_moe_glu", _experts),
        (VENDOR_NAMESPACE, "custom_moe_glu_mxfp4", mxfp4_experts),
        ("rbln", "tri_recur_update", _triangular_update),
    ):
        if hasattr(getattr(torch.ops, namespace), name):
            torch.library.register_kernel(f"{namespace}::{name}", "cpu", compute)
        else:
            torch.library.custom_op(f"{namespace}::{name}", compute, mutates_args=())
