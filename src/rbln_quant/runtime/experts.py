"""The module that takes the place of transformers' stacked experts. Its router and the block around it still run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import RblnQuantError
from ..formats.decode import decoder_for
from ..formats.reader import finite
from ..quant.matmul import product
from ..quant.weight import QuantizedWeight, dense
from .weights import StoredWeight

Gating = Callable[[Tensor, Tensor], Tensor]  # from the gate's and the up projection's outputs


def gating_of(module: Any) -> Gating:
    """By transformers' own formula, which its module of stacked experts offers to other implementations."""
    if isinstance(module, Experts):
        return module.gating
    layout = {"has_gate": True, "has_bias": False, "is_concatenated": True}
    if unknown := [name for name, usual in layout.items() if getattr(module, name, None) != usual]:
        raise RblnQuantError(f"transformers' {type(module).__name__} has a {unknown[0]} that is not implemented here.")
    return lambda gate, up: module._apply_gate(torch.cat([gate, up], -1))


class StoredLinear(nn.Module):
    """Holds a weight as the checkpoint does, and widens it to float32 only while it is used."""

    weight: Tensor | QuantizedWeight
    column_gain: Tensor | None

    def __init__(self, stored: StoredWeight) -> None:
        super().__init__()
        values = decoder_for(stored.folder, stored.linear).rows(range(stored.linear.shape[0]))
        finite(values if isinstance(values, Tensor) else values.codes, stored.linear.storage.codes.tensor)
        if isinstance(values, Tensor):
            self.register_buffer("weight", values)
        else:
            self.weight = values
        self.register_buffer("column_gain", stored.column_gain)

    def forward(self, input: Tensor) -> Tensor:
        x = input.float() if self.column_gain is None else input * self.column_gain
        return product(x, dense(self.weight).to(x.device)).to(input.dtype)


class Expert(nn.Module):
    def __init__(self, gate: nn.Module, up: nn.Module, down: nn.Module) -> None:
        super().__init__()
        self.gate, self.up, self.down = gate, up, down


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
    """Gated MLPs, each run on the tokens that are routed to it. The maps are those that stored experts are due."""

    input_map: Tensor | None
    output_map: Tensor | None

    def __init__(
        self,
        experts: Sequence[Expert],
        gating: Gating,
        *,
        input_map: Tensor | None = None,
        output_map: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.experts = nn.ModuleList(experts)
        self.gating = gating
        self.register_buffer("input_map", input_map)
        self.register_buffer("output_map", output_map)

    def forward(self, hidden: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
        """`hidden` is [tokens, channels]. Each token's experts, and their weights in the sum, are [tokens, k]."""
        if self.input_map is not None:
            hidden = product(hidden, self.input_map.T)
        output = torch.zeros_like(hidden)
        routes = Routes.of(choices, shares, len(self.experts))
        for expert, tokens, share in zip(self.experts, routes.tokens, routes.shares, strict=True):
            assert isinstance(expert, Expert)
            if len(tokens):
                x = hidden[tokens]
                y = expert.down(self.gating(expert.gate(x), expert.up(x)))
                output.index_add_(0, tokens, (y * share[:, None]).to(output.dtype))
        return output if self.output_map is None else product(output, self.output_map)
