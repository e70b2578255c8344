"""The module that takes the place of transformers' stacked experts. Its router and the block around it still run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..errors import RblnQuantError
from ..families.spec import ExpertsSpec
from ..formats.decode import decoder_for
from ..formats.reader import finite
from ..quant.linear import FloatLinear
from ..quant.matmul import product
from ..quant.weight import QuantizedWeight
from .weights import StoredWeight

Gating = Callable[[Tensor, Tensor], Tensor]  # from the gate's and the up projection's outputs


def gating_of(module: Any, spec: ExpertsSpec) -> Gating:
    """By transformers' own formula, which its module of stacked experts offers to other implementations."""
    if isinstance(module, Experts):
        return module.gating
    layout = {"has_gate": True, "has_bias": bool(spec.biases), "is_concatenated": not spec.interleaved}
    if unknown := [name for name, expected in layout.items() if getattr(module, name, None) != expected]:
        raise RblnQuantError(f"transformers' {type(module).__name__} has a {unknown[0]} that is not implemented here.")
    return lambda gate, up: module._apply_gate(torch.stack([gate, up], -1 if spec.interleaved else -2).flatten(-2))


class StoredLinear(nn.Module):
    """Holds a weight as the checkpoint does, and widens it to float32 only while it is used, on its own device."""

    weight: Tensor
    bias: Tensor | None
    column_gain: Tensor | None
    scale: Tensor | None
    zero: Tensor | None
    group_index: Tensor | None

    def __init__(self, stored: StoredWeight, bias: Tensor | None) -> None:
        super().__init__()
        values = decoder_for(stored.folder, stored.linear).rows(range(stored.linear.shape[0]))
        parts = {"codes": values} if isinstance(values, Tensor) else vars(values)
        self.group_size = 0 if isinstance(values, Tensor) else values.group_size
        self.register_buffer("weight", finite(parts["codes"], stored.linear.storage.codes.tensor))
        for name in ("scale", "zero", "group_index"):
            self.register_buffer(name, parts.get(name))
        self.register_buffer("bias", bias)
        self.register_buffer("column_gain", stored.column_gain)

    def dequantize(self) -> Tensor:
        if self.scale is None:
            values = self.weight.float()
        else:
            values = QuantizedWeight(self.weight, self.scale, self.group_size, self.zero, self.group_index).dequantize()
        return values if self.column_gain is None else values * self.column_gain

    def forward(self, input: Tensor) -> Tensor:
        return FloatLinear(self.dequantize(), self.bias)(input.float()).to(input.dtype)


class Expert(nn.Module):
    def __init__(self, gate: nn.Module, up: nn.Module, down: nn.Module, gating: Gating) -> None:
        super().__init__()
        self.gate, self.up, self.down, self.gating = gate, up, down, gating

    def decoded(self, device: torch.device) -> "Expert":
        """In float32, for as many tokens as there are."""
        gate, up, down = (cast(Any, linear).to(device) for linear in (self.gate, self.up, self.down))
        gate, up, down = (FloatLinear(linear.dequantize(), linear.bias) for linear in (gate, up, down))
        return Expert(gate, up, down, self.gating)

    def inner(self, x: Tensor) -> Tensor:
        return self.gating(self.gate(x), self.up(x))

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.inner(x))


@dataclass(frozen=True)
class Routes:
    """For each expert, the tokens that are routed to it, and its weight in their sums."""

    tokens: Sequence[Tensor]
    shares: Sequence[Tensor]

    @classmethod
    def of(cls, choices: Tensor, shares: Tensor, experts: int) -> "Routes":
        """From a router's two [tokens, k]. It waits for the device once, however many experts there are."""
        chosen = choices.flatten()
        order = chosen.argsort(stable=True)
        counts = chosen.new_zeros(experts).index_add_(0, chosen, torch.ones_like(chosen)).tolist()
        return cls((order // choices.shape[1]).split(counts), shares.flatten()[order].split(counts))


class Experts(nn.Module):
    """Gated MLPs, each run on the tokens that are routed to it. The maps are those that stored experts are due.

    An expert is read whenever it is needed, unless they are all held.
    """

    input_map: Tensor | None
    output_map: Tensor | None

    def __init__(
        self,
        read: Callable[[int], Expert],
        count: int,
        gating: Gating,
        *,
        input_map: Tensor | None = None,
        output_map: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.read, self.count, self.gating = read, count, gating
        self.experts = nn.ModuleList()
        self.register_buffer("input_map", input_map)
        self.register_buffer("output_map", output_map)

    def hold(self) -> None:
        self.experts.extend(map(self.read, range(self.count)))
        del self.read  # and with it the block's other weights

    def mapped_inputs(self, hidden: Tensor) -> Tensor:
        return hidden if self.input_map is None else product(hidden, self.input_map.T)

    def mapped_outputs(self, output: Tensor) -> Tensor:
        return output if self.output_map is None else product(output, self.output_map)

    def forward(self, hidden: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
        """`hidden` is [tokens, channels]. Each token's experts, and their weights in the sum, are [tokens, k]."""
        hidden, output = self.mapped_inputs(hidden), torch.zeros_like(hidden)
        routes = Routes.of(choices, shares, self.count)
        for number, (tokens, share) in enumerate(zip(routes.tokens, routes.shares, strict=True)):
            if len(tokens):
                expert = self.experts[number] if self.experts else self.read(number).to(hidden.device)
                output.index_add_(0, tokens, (expert(hidden[tokens]) * share[:, None]).to(output.dtype))
        return self.mapped_outputs(output)
