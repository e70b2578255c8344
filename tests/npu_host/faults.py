"""What the pretended NPU does where the vendor's Python leaves it open, and each way to get that wrong.

NPU_HOST_FAULT names the one fault that it has, if any. With NPU_HOST_BFLOAT16, its linears have 16 bits.
"""

import os
import sys

import torch
import torch.nn.functional as F

FP8 = torch.float8_e4m3fn


def _has(fault):
    return os.environ.get("NPU_HOST_FAULT") == fault


def _linear(x, weight, bias):
    if not os.environ.get("NPU_HOST_BFLOAT16"):
        return F.linear(x, weight, bias)
    return F.linear(x.bfloat16().float(), weight.bfloat16().float(), bias).bfloat16().float()


def _to_fp8(x, *, truncates, saturates):
    if not saturates:  # as a plain cast does
        x = torch.where(x.abs() > 464, torch.nan, x)
    x = x.clamp(-448, 448)
    if truncates:
        step = torch.exp2(x.abs().clamp(min=2**-6).log2().floor() - 3)
        return (x / step).trunc() * step
    return x.to(FP8).to(x.dtype)


def _integer_linear(layer, x):
    codes = layer.weight
    if _has("int4 stops at -7") and codes.abs().max() <= 8:
        codes = codes.clamp(min=-7)
    scale = layer.input_scale
    if layer.dynamic:
        scale = (x.abs().amax(-1, keepdim=True) / 127).clamp(min=torch.finfo(x.dtype).eps)
    if scale is not None:
        x = x / scale
        x = x.trunc() if _has("int8 activations are truncated") else x.round()
        x = (x + 128).remainder(256) - 128 if _has("int8 activations overflow") else x.clamp(-128, 127)
    y = _linear(x, codes * layer.weight_scale, layer.bias)
    return y * scale if layer.dynamic else y


def _fp8_linear(layer, x):
    weight = layer.weight.to(layer.weight_scale.dtype) * layer.weight_scale
    if _has("fp8 has another bias"):
        weight = weight / 2
    if layer.input_scale is None:
        return _linear(x, weight, layer.bias)
    faulty = {"truncates": _has("fp8 activations are truncated"), "saturates": not _has("fp8 activations overflow")}
    x = _to_fp8(x / layer.input_scale, **faulty)
    return _linear(x, weight, layer.bias) * layer.input_scale


def _cache_with_faults(write_then_read):
    def wrong(cache, new, table, start, keys, scale):
        if scale is None:
            return write_then_read(cache, new, table, start, keys, scale)
        if _has("the KV scale is inverted"):
            scale = 1 / scale
        faulty = {"truncates": _has("the cache is truncated"), "saturates": not _has("the cache overflows")}
        return write_then_read(cache, _to_fp8(new / scale, **faulty) * scale, table, start, keys, scale)

    return wrong


def install():
    from optimum.rbln.transformers.utils import qlinear

    qlinear.QIntLinear.forward = _integer_linear
    qlinear.QFloatLinear.forward = _fp8_linear
    attention = sys.modules["rbln_quant_sdk.attention"]
    attention._write_then_read = _cache_with_faults(attention._write_then_read)


def while_compiling(model):
    if _has("fp8 does not compile") and any(values.dtype == FP8 for values in model.state_dict().values()):
        raise RuntimeError("float8 is not supported")
    if _has("only the loader's layers are quantized"):
        for name, module in model.named_modules():
            if name.endswith("fc2") and hasattr(module, "weight_scale"):
                module.weight_scale.data.fill_(1)


def dynamo_backend(graph, *_, **__):
    if _has("groups do not compile") and any(node.target == "view" for node in graph.graph.nodes):
        raise RuntimeError("grouped weights are not supported")
    return graph.forward
