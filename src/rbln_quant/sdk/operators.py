"""The `rbln_custom_ops` operators as torch custom ops. Importing this registers nothing."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from . import attention

VENDOR_NAMESPACE = "rbln_custom_ops"
OWN_NAMESPACE = "rbln_quant"

_QKV = ["Tensor q", "Tensor k", "Tensor v"]
_CACHES = ["Tensor(a!) kcache", "Tensor(b!) vcache"]
_PAGING = ["Tensor scale", "Tensor block_table", "int block_size"]
_SINKS = ["Tensor? s_aux=None"]


@dataclass(frozen=True)
class Operator:
    name: str
    parameters: list[str]
    compute: Callable[..., Tensor]
    fake: Callable[..., Tensor] = lambda first, *_, **__: first.new_empty(first.shape)

    def names(self, mutated: bool = False) -> list[str]:
        return [text.split()[1].split("=")[0] for text in self.parameters if not mutated or "!" in text]

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.compute(**dict(zip(self.names(), args, strict=False)), **kwargs)


def _cache_update(cache: Tensor, state: Tensor, position: Tensor, axis: Tensor) -> Tensor:
    cache.narrow(int(axis), int(position), state.shape[int(axis)]).copy_(state)
    return cache.clone(memory_format=torch.contiguous_format)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Not F.linear, which the vendor replaces with this very operator while it compiles."""
    return input @ weight.T if bias is None else input @ weight.T + bias


def _fake_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return input.new_empty(*input.shape[:-1], weight.shape[0])


def paged_name(flash: bool, causal: bool, phase: str, fp8: bool) -> str:
    words = {"paged": True, "flash": flash, "causal": causal, "attn": True, phase: True, "kv_fp8": fp8}
    return "_".join(word for word, applies in words.items() if applies)


def _operators() -> Iterator[Operator]:
    base, both = [*_CACHES, "Tensor seq", *_PAGING], (False, True)
    for phase in ("prefill", "decode"):
        direction = ["bool is_bidirectional"] * (phase == "prefill")
        for flash, causal, fp8 in itertools.product(both, both, both):
            parameters = _QKV + ["Tensor mask"] * (not causal) + base + ["int partition"] * flash + direction * causal
            parameters += ["Tensor k_scale", "Tensor v_scale"] * fp8 + ["Tensor? mask=None", *_SINKS] * causal
            compute = partial(attention.paged, "causal" if causal else "masked")
            yield Operator(paged_name(flash, causal, phase, fp8), parameters, compute)
        window = [*_QKV, *_CACHES, "Tensor cache_seq_len", "Tensor cache_offset", *_PAGING, *direction]
        yield Operator(
            f"paged_sliding_window_attn_{phase}", [*window, "Tensor? attn_mask=None", *_SINKS], attention.sliding
        )
    yield Operator("paged_add_softmax_attn_decode", [*_QKV, "Tensor mask", *base], partial(attention.paged, "added"))
    yield Operator(
        "rbln_cache_update", ["Tensor(a!) cache", "Tensor state", "Tensor position", "Tensor axis"], _cache_update
    )
    yield Operator("linear", ["Tensor input", "Tensor weight", "Tensor? bias=None"], _linear, _fake_linear)


OPERATORS = {operator.name: operator for operator in _operators()}


@cache
def register(namespace: str = OWN_NAMESPACE) -> Any:
    """Define the operators and return `torch.ops.<namespace>`. One that exists already gets our CPU kernel."""
    for name, operator in OPERATORS.items():
        if hasattr(getattr(torch.ops, namespace), name):
            torch.library.register_kernel(f"{namespace}::{name}", "cpu", operator.__call__)
            continue
        schema = f"({', '.join(operator.parameters)}) -> Tensor"
        definition = torch.library.custom_op(
            f"{namespace}::{name}", operator.__call__, mutates_args=operator.names(mutated=True), schema=schema
        )
        definition.register_fake(operator.fake)
    return getattr(torch.ops, namespace)
