"""Fit a block's experts, one at a time, each on the tokens that the quantized model routes to it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn

from ..families import Feed
from ..planning import Plan, steps
from ..quant.matmul import product
from ..runtime.block import Block
from ..runtime.hooks import inputs_of, watching_input
from ..runtime.modules import fill_experts, linear_module, set_weight
from ..runtime.ranks import Ranks
from ..runtime.states import States, Store
from ..runtime.weights import StoredWeight
from .inputs import InputRounding, choose_input_rounding
from .moments import weighted_moments

# Damping that is added for each input channel per token. With no tokens at all, the solver rounds to the nearest.
_SCARCITY_DAMPING = 0.1


class _Solve(Protocol):
    def __call__(self, feed: Feed, *, hessian: Tensor, cross: Tensor, plan: Plan, tokens: int) -> None: ...


@dataclass(frozen=True)
class _Tokens:
    """What an MLP is fitted on, batch by batch. Each tensor is [1, tokens, channels]."""

    ours: States
    theirs: States  # the float model's inputs at the same positions
    weights: list[Tensor]  # the root of each token's weight
    count: int  # over all ranks


def _record_tokens(block: Block, counts: Tensor) -> None:
    assert block.spec.experts
    for names, count in zip(block.spec.experts.routed, counts.tolist(), strict=True):
        for name in names:
            block.projections[name].tokens = count


@contextmanager
def counting_tokens(block: Block, module: nn.Module, ranks: Ranks) -> Iterator[None]:
    """Record how many tokens are routed to each expert meanwhile."""
    experts = block.spec.experts
    if experts is None:
        yield
        return
    counts = torch.zeros(len(experts.routed), dtype=torch.int64)

    def count(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        counts.add_(torch.bincount(inputs[1].flatten(), minlength=len(counts)).cpu())

    with module.get_submodule(experts.module).register_forward_pre_hook(count):
        yield
    _record_tokens(block, ranks.sum(counts))


@contextmanager
def watching_experts(block: Block, module: nn.Module, store: Store) -> Iterator[States]:
    """Keep the experts' input, if the block has any, as [1, tokens, channels] for each batch."""
    inputs = States(store)
    if block.spec.experts is None:
        yield inputs
        return
    with watching_input(module.get_submodule(block.spec.experts.module), lambda hidden: inputs.append(hidden[None])):
        yield inputs


@dataclass(frozen=True, kw_only=True)
class ExpertFitter:
    plan: Plan
    ranks: Ranks
    store: Store
    block: Block
    module: nn.Module
    forward: Callable[[int], Tensor]  # the block on a batch of the quantized stream
    solve: _Solve

    def fit(self, float_inputs: States) -> None:
        """`float_inputs` are the experts' inputs in the float model. They are used up."""
        block, experts = self.block, self.block.spec.experts
        assert experts
        fits_routed = experts.linears[0] in block.spec.projections
        if fits_routed or experts.shared:
            inputs, choices, shares = self._routing(len(float_inputs))
            if fits_routed:
                self._fit_routed(inputs, float_inputs, choices=choices, shares=shares)
            if experts.shared:
                weights = [torch.ones(1, len(chosen), 1, device=chosen.device) for chosen in choices]
                count = int(self.ranks.sum(torch.tensor([sum(map(len, choices))])))
                self._fit_mlp(*experts.shared, _Tokens(inputs, float_inputs, weights, count))
                for feed in experts.shared:
                    for name in feed.readers:
                        self.module.set_submodule(name, linear_module(block, name, dynamic=self.plan.scheme.dynamic))
            inputs.clear()
            set_weight(self.module, experts.norm, block.vectors[f"{experts.norm}.weight"])
            fill_experts(self.module, block)
            self.module.to(self.store.device)
        float_inputs.clear()

    def _routing(self, batches: int) -> tuple[States, list[Tensor], list[Tensor]]:
        assert self.block.spec.experts
        stacked = self.module.get_submodule(self.block.spec.experts.module)
        inputs, choices, shares = States(self.store), [], []
        for batch in range(batches):
            hidden, chosen, share = inputs_of(stacked, partial(self.forward, batch))
            inputs.append(hidden[None])
            choices.append(chosen)
            shares.append(share)
        return inputs, choices, shares

    def _fit_routed(self, inputs: States, float_inputs: States, *, choices: list[Tensor], shares: list[Tensor]) -> None:
        experts, store = self.block.spec.experts, self.store
        assert experts
        counts = torch.bincount(torch.cat(choices).flatten(), minlength=len(experts.routed))
        counts = self.ranks.sum(counts.cpu())
        _record_tokens(self.block, counts)
        for number, (gate, up, down) in enumerate(experts.routed):
            tokens = _Tokens(States(store), States(store), [], int(counts[number]))
            for ours, theirs, chosen, share in zip(inputs, float_inputs, choices, shares, strict=True):
                routed, places = torch.where(chosen == number)
                tokens.ours.append(ours[:, routed])
                tokens.theirs.append(theirs[:, routed])
                tokens.weights.append(share[routed, places].sqrt()[None, :, None])
            self._fit_mlp(Feed(experts.norm, (gate, up), through="norm"), Feed(up, (down,), through="rows"), tokens)
            tokens.ours.clear()
            tokens.theirs.clear()

    def _fit_mlp(self, entry: Feed, exit: Feed, tokens: _Tokens) -> None:
        """The gate and up projections undo the input's error, and the down projection aims for the float output."""
        store, (down,) = self.store, exit.readers
        inner, writer = self._inner(entry), self._floats(down)
        targets = States(store, (product(inner(theirs), writer) for theirs in tokens.theirs))

        rounding = self._input_rounding(entry, tokens.ours)
        rounded = States(store, map(rounding.rounded, tokens.ours))
        errors = (rounding.scaled(theirs) - ours for ours, theirs in zip(rounded, tokens.theirs, strict=True))
        self._solve(entry, zip(rounded, errors, tokens.weights, strict=True), tokens.count)

        inputs = States(store, map(self._inner(entry), rounded))
        rounding = self._input_rounding(exit, inputs)
        self._solve(exit, zip(map(rounding.rounded, inputs), targets, tokens.weights, strict=True), tokens.count)
        for states in (targets, rounded, inputs):
            states.clear()

    def _floats(self, name: str) -> Tensor:
        """A projection as it stands. One that is still on disk is read, for good."""
        projection = self.block.projections[name]
        values = self.block.floats(name).to(self.store.device)
        if isinstance(projection.weight, StoredWeight):
            projection.weight = values
        return values

    def _inner(self, entry: Feed) -> Callable[[Tensor], Tensor]:
        """From an MLP's input to its down projection's."""
        assert self.block.spec.experts
        activation = self.module.get_submodule(self.block.spec.experts.module).get_submodule("act_fn")
        gate, up = map(self._floats, entry.readers)
        return lambda x: activation(product(x, gate)) * product(x, up)

    def _input_rounding(self, feed: Feed, inputs: States) -> InputRounding:
        return choose_input_rounding(self.plan, self.block, feed, inputs=inputs, ranks=self.ranks)

    def _solve(self, feed: Feed, batches: Iterator[tuple[Tensor, Tensor, Tensor]], count: int) -> None:
        """The fewer the tokens, the more damping, and the less the weights are refitted."""
        plan, count = self.plan, max(count, 1)
        hessian, cross = weighted_moments(batches, self.ranks)
        extra = _SCARCITY_DAMPING * len(hessian) / count
        damped = [replace(s, damping=s.damping + extra) if isinstance(s, steps.Solve) else s for s in plan.steps]
        self.solve(feed, hessian=hessian, cross=cross, plan=replace(plan, steps=tuple(damped)), tokens=count)
