"""Fit a block's experts, each on the tokens that the quantized model routes to it.

The ranks share the experts out, and each solves a few at once. No more than those are ever in memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from ..families import Branch, InputGroup
from ..families.spec import ExpertsSpec
from ..planning import Plan
from ..quant.linear import FloatLinear
from ..quant.matmul import product
from ..quant.solver import work_values
from ..results import FITTED
from ..runtime.block import Block
from ..runtime.experts import Expert, Experts
from ..runtime.model import fill_experts, linear_module, set_tensors
from ..runtime.ranks import Ranks
from ..runtime.routing import RoutedTokens
from ..runtime.runner import inputs_of
from ..runtime.states import States, Store
from ..runtime.weights import SpilledWeight, StoredWeight
from .inputs import InputRounding, choose_input_rounding
from .solving import GroupSolver, weighted_moments


@dataclass(frozen=True, kw_only=True)
class _Mlp:
    """An expert and what it is fitted on, in chunks of [1, tokens, channels]."""

    entry: InputGroup
    exit: InputGroup
    inputs: States
    float_inputs: States  # at the same positions
    weights: list[Tensor]  # the root of each token's weight
    count: int  # of tokens, over all the ranks that share the fit


def record_tokens(block: Block, routed: RoutedTokens) -> None:
    assert block.spec.experts
    for name, number in block.spec.experts.numbers.items():
        block.projections[name].tokens = routed.counts[number]


@dataclass(frozen=True, kw_only=True)
class ExpertFitter:
    plan: Plan
    ranks: Ranks
    store: Store
    folder: Path  # that every rank can reach
    block: Block
    module: nn.Module
    forward: Callable[[int], Tensor]  # the block on a batch of the quantized stream
    solver: GroupSolver

    @property
    def _spec(self) -> ExpertsSpec:
        assert self.block.spec.experts
        return self.block.spec.experts

    @property
    def _experts(self) -> Experts:
        return cast(Experts, self.module.get_submodule(self._spec.module))

    def fit(self, branch: Branch, shapes: list[tuple[int, ...]], in_float: RoutedTokens) -> RoutedTokens:
        """Returns the quantized stream's tokens, with the routed experts' outputs. The float stream's are used up."""
        block, experts = self.block, self._experts
        arguments = (inputs_of(experts, partial(self.forward, batch)) for batch in range(len(shapes)))
        routed = RoutedTokens(arguments, shapes, experts=experts.count, store=self.store, ranks=self.ranks)
        record_tokens(block, routed)
        if block.projections[self._spec.linears[0]].treatment == FITTED:
            self._fit_routed(routed, in_float)
        else:
            routed.run(experts)
        if branch.feeds:
            self._fit_shared(branch, routed, in_float)
        in_float.clear()
        return routed

    def _fit_shared(self, branch: Branch, routed: RoutedTokens, in_float: RoutedTokens) -> None:
        block, norm = self.block, self._spec.norm
        inputs, float_inputs = (States(self.store, each.batch_inputs()) for each in (routed, in_float))
        lengths = [shape[1] for shape in inputs.shapes]
        mlp = _Mlp(
            entry=branch.feeds[0],
            exit=branch.exit,
            inputs=inputs,
            float_inputs=float_inputs,
            weights=[torch.ones(1, length, 1, device=self.store.device) for length in lengths],
            count=int(self.ranks.sum(torch.tensor([sum(lengths)]))),
        )
        self._fit_mlps([mlp], self.solver)[0].clear()
        for name in (*mlp.entry.readers, *mlp.exit.readers):
            self.module.set_submodule(name, linear_module(block, name, dynamic=self.plan.scheme.dynamic))
        set_tensors(self.module, {name: v for name, v in block.vectors.items() if name.startswith(f"{norm}.")})
        fill_experts(self.module, block)
        self.module.to(self.store.device)

    def _routed_mlp(self, number: int, routed: RoutedTokens, in_float: RoutedTokens) -> _Mlp:
        (gate, up, down), chunks = self._spec.routed[number], routed.chunks(number)
        return _Mlp(
            entry=InputGroup(self._spec.norm, (gate, up), through="norm"),
            exit=InputGroup(up, (down,), through="rows"),
            inputs=States(self.store, (routed.inputs(tokens)[None] for tokens, _ in chunks)),
            float_inputs=States(self.store, (in_float.inputs(tokens)[None] for tokens, _ in chunks)),
            weights=[shares.sqrt()[None, :, None] for _, shares in chunks],
            count=routed.counts[number],
        )

    def _fit_routed(self, routed: RoutedTokens, in_float: RoutedTokens) -> None:
        block, spec, alone = self.block, self._spec, replace(self.solver, ranks=Ranks())
        inner, hidden = block.spec.linears[spec.linears[0]].shape
        budget = work_values(on_cpu=self.store.device.type == "cpu")  # for the weights and Hessians of a group
        size = max(1, budget // (3 * inner * hidden + inner**2 + hidden**2))
        spilled = {name: SpilledWeight(self.folder / f"{block.index}.{name}") for name in spec.linears}
        for first in range(0, len(routed.own), size):
            numbers = routed.own[first : first + size]
            mlps = [self._routed_mlp(number, routed, in_float) for number in numbers]
            for number, inputs in zip(numbers, self._fit_mlps(mlps, alone), strict=True):
                down = self._linear(spec.routed[number][-1])
                for (tokens, shares), values in zip(routed.chunks(number), inputs, strict=True):
                    routed.add(tokens, shares, down(values[0]))
                inputs.clear()
                for name in spec.routed[number]:
                    spilled[name].save(block.codes(name))
                    block.projections[name].weight = spilled[name]
        routed.add_up()

        projections = [block.projections[name] for name in spec.linears]
        found = torch.tensor([[each.error, each.damping or 0] for each in projections], dtype=torch.float64)
        for name, projection, (error, damping) in zip(
            spec.linears, projections, self.ranks.sum(found).tolist(), strict=True
        ):
            projection.weight, projection.error, projection.damping = spilled[name], error, damping or None

    def _fit_mlps(self, mlps: Sequence[_Mlp], solver: GroupSolver) -> list[States]:
        """The gate and up projections undo the input's error, and the down projection aims for the float output.

        Returns the inputs of each down projection. Those of the MLPs are used up.
        """
        counts, entries, exits = [mlp.count for mlp in mlps], [mlp.entry for mlp in mlps], [mlp.exit for mlp in mlps]
        targets = [self._float_outputs(mlp) for mlp in mlps]
        roundings, inner, moments = [], [], []
        for mlp in mlps:
            roundings.append(self._input_rounding(mlp.entry, mlp.inputs))
            errors = roundings[-1].errors(mlp.inputs, mlp.float_inputs, mlp.weights)
            moments.append(weighted_moments(errors, solver.ranks))
        solver.solve(entries, moments, counts)

        moments = []
        for mlp, entry_rounding, wanted in zip(mlps, roundings, targets, strict=True):
            inner.append(States(self.store, map(self._expert(mlp).inner, map(entry_rounding.rounded, mlp.inputs))))
            rounded = map(self._input_rounding(mlp.exit, inner[-1]).rounded, inner[-1])
            moments.append(weighted_moments(zip(rounded, wanted, mlp.weights, strict=True), solver.ranks))
            for states in (wanted, mlp.inputs, mlp.float_inputs):
                states.clear()
        solver.solve(exits, moments, counts, are_exits=True)
        return inner

    def _float_outputs(self, mlp: _Mlp) -> States:
        """Less any bias."""
        expert, down = self._expert(mlp), self._linear(mlp.exit.readers[0]).weight
        return States(self.store, (product(expert.inner(values), down) for values in mlp.float_inputs))

    def _linear(self, name: str) -> FloatLinear:
        """A projection as it stands. One that is still on disk is read, for good."""
        projection, device = self.block.projections[name], self.store.device
        values = self.block.floats(name).to(device)
        if isinstance(projection.weight, StoredWeight):
            projection.weight = values
        return FloatLinear(values, self.block.bias(name)).to(device)

    def _expert(self, mlp: _Mlp) -> Expert:
        gate, up, down = map(self._linear, (*mlp.entry.readers, *mlp.exit.readers))
        return Expert(gate, up, down, self._experts.gating)

    def _input_rounding(self, feed: InputGroup, inputs: States) -> InputRounding:
        return choose_input_rounding(self.plan, self.block, feed, inputs=inputs, ranks=self.ranks)
