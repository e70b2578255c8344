"""Fit a block's experts, each on the tokens that the quantized model routes to it. Several are solved at once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ..families import Branch, InputGroup
from ..planning import Plan
from ..quant.matmul import product
from ..quant.solver import work_values
from ..runtime.block import Block
from ..runtime.experts import Experts, Routes
from ..runtime.model import fill_experts, linear_module, set_weight
from ..runtime.ranks import Ranks
from ..runtime.runner import inputs_of, watching_input
from ..runtime.states import States, Store
from ..runtime.weights import StoredWeight
from .inputs import InputRounding, choose_input_rounding
from .solving import GroupSolver, Moments, weighted_moments

_CHUNK_TOKENS = 2048  # an expert's tokens from several batches are put together, up to about this many


@dataclass(frozen=True, kw_only=True)
class _Mlp:
    """An expert and what it is fitted on, in chunks of [1, tokens, channels]."""

    entry: InputGroup
    exit: InputGroup
    ours: States
    theirs: States  # the float model's inputs at the same positions
    weights: list[Tensor]  # the root of each token's weight
    count: int  # of tokens, over all ranks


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
    choices: list[Tensor] = []

    def count(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        choices.append(inputs[1].flatten())

    with module.get_submodule(experts.module).register_forward_pre_hook(count):
        yield
    _record_tokens(block, ranks.sum(torch.bincount(torch.cat(choices), minlength=len(experts.routed)).cpu()))


@contextmanager
def watching_experts(block: Block, module: nn.Module, store: Store) -> Iterator[States]:
    """Keep the experts' input, if the block has any, as [1, tokens, channels] for each batch."""
    inputs = States(store)
    if block.spec.experts is None:
        yield inputs
        return
    with watching_input(module.get_submodule(block.spec.experts.module), lambda hidden: inputs.append(hidden[None])):
        yield inputs


def _chunks(routes: list[Routes], expert: int) -> list[list[int]]:
    """Runs of batches."""
    chunks, tokens = [list[int]()], 0
    for batch, routed in enumerate(routes):
        if tokens >= _CHUNK_TOKENS:
            chunks, tokens = [*chunks, []], 0
        chunks[-1].append(batch)
        tokens += len(routed.tokens[expert])
    return chunks


def _routed_chunks(inputs: States, routes: list[Routes], expert: int) -> Iterator[Tensor]:
    for chunk in _chunks(routes, expert):
        yield torch.cat([inputs[batch].index_select(1, routes[batch].tokens[expert]) for batch in chunk], 1)


@dataclass(frozen=True, kw_only=True)
class ExpertFitter:
    plan: Plan
    ranks: Ranks
    store: Store
    block: Block
    module: nn.Module
    forward: Callable[[int], Tensor]  # the block on a batch of the quantized stream
    solver: GroupSolver

    def fit(self, branch: Branch, float_inputs: States) -> None:
        """`float_inputs` are the experts' inputs in the float model. They are used up."""
        block, experts = self.block, branch.experts
        assert experts
        fits_routed = block.projections[experts.linears[0]].grid is not None
        if fits_routed or branch.feeds:
            inputs, routes = self._routing(len(float_inputs))
            if fits_routed:
                self._fit_routed(inputs, float_inputs, routes)
            if branch.feeds:
                self._fit_shared(branch.feeds[0], branch.exit, inputs, float_inputs)
                for feed in branch.feeds:
                    for name in feed.readers:
                        self.module.set_submodule(name, linear_module(block, name, dynamic=self.plan.scheme.dynamic))
            inputs.clear()
            set_weight(self.module, experts.norm, block.vectors[f"{experts.norm}.weight"])
            fill_experts(self.module, block)
            self.module.to(self.store.device)
        float_inputs.clear()

    def _routing(self, batches: int) -> tuple[States, list[Routes]]:
        experts = self.block.spec.experts
        assert experts
        stacked = self.module.get_submodule(experts.module)
        inputs, routes = States(self.store), []
        for batch in range(batches):
            hidden, choices, shares = inputs_of(stacked, partial(self.forward, batch))
            inputs.append(hidden[None])
            routes.append(Routes.of(choices, shares, len(experts.routed)))
        return inputs, routes

    def _fit_shared(self, entry: InputGroup, exit: InputGroup, inputs: States, float_inputs: States) -> None:
        lengths = [shape[1] for shape in inputs.shapes]
        weights = [torch.ones(1, length, 1, device=self.store.device) for length in lengths]
        count = int(self.ranks.sum(torch.tensor([sum(lengths)])))
        self._fit_mlps([_Mlp(entry=entry, exit=exit, ours=inputs, theirs=float_inputs, weights=weights, count=count)])

    def _fit_routed(self, inputs: States, float_inputs: States, routes: list[Routes]) -> None:
        experts = self.block.spec.experts
        assert experts
        counts = self.ranks.sum(torch.tensor([[len(tokens) for tokens in batch.tokens] for batch in routes]).sum(0))
        _record_tokens(self.block, counts)
        inner, hidden = self.block.spec.linears[experts.linears[0]].shape
        budget = work_values(on_cpu=self.store.device.type == "cpu")  # for the weights and Hessians of a group
        size = max(1, budget // (3 * inner * hidden + inner**2 + hidden**2))
        for first in range(0, len(experts.routed), size):
            mlps = []
            for number, (gate, up, down) in list(enumerate(experts.routed))[first : first + size]:
                mlp = _Mlp(
                    entry=InputGroup(experts.norm, (gate, up), through="norm"),
                    exit=InputGroup(up, (down,), through="rows"),
                    ours=States(self.store, _routed_chunks(inputs, routes, number)),
                    theirs=States(self.store, _routed_chunks(float_inputs, routes, number)),
                    weights=[
                        torch.cat([routes[batch].shares[number] for batch in chunk]).sqrt()[None, :, None]
                        for chunk in _chunks(routes, number)
                    ],
                    count=int(counts[number]),
                )
                mlps.append(mlp)
            self._fit_mlps(mlps)
            for mlp in mlps:
                mlp.ours.clear()
                mlp.theirs.clear()

    def _fit_mlps(self, mlps: Sequence[_Mlp]) -> None:
        """The gate and up projections undo the input's error, and the down projection aims for the float output."""
        counts, entries, exits = [mlp.count for mlp in mlps], [mlp.entry for mlp in mlps], [mlp.exit for mlp in mlps]
        targets = [self._float_outputs(mlp) for mlp in mlps]
        roundings = [self._input_rounding(mlp.entry, mlp.ours) for mlp in mlps]
        self.solver.solve(entries, list(map(self._entry_moments, mlps, roundings)), counts)
        self.solver.solve(exits, list(map(self._exit_moments, mlps, roundings, targets)), counts, are_exits=True)

    def _float_outputs(self, mlp: _Mlp) -> States:
        inner, writer = self._inner(mlp.entry), self._floats(mlp.exit.readers[0])
        return States(self.store, (product(inner(theirs), writer) for theirs in mlp.theirs))

    def _entry_moments(self, mlp: _Mlp, rounding: InputRounding) -> Moments:
        return weighted_moments(rounding.errors(mlp.ours, mlp.theirs, mlp.weights), self.ranks)

    def _exit_moments(self, mlp: _Mlp, entry_rounding: InputRounding, targets: States) -> Moments:
        """`targets` are used up."""
        inputs = States(self.store, map(self._inner(mlp.entry), map(entry_rounding.rounded, mlp.ours)))
        rounding = self._input_rounding(mlp.exit, inputs)
        moments = weighted_moments(zip(map(rounding.rounded, inputs), targets, mlp.weights, strict=True), self.ranks)
        inputs.clear()
        targets.clear()
        return moments

    def _floats(self, name: str) -> Tensor:
        """A projection as it stands. One that is still on disk is read, for good."""
        projection = self.block.projections[name]
        values = self.block.floats(name).to(self.store.device)
        if isinstance(projection.weight, StoredWeight):
            projection.weight = values
        return values

    def _inner(self, entry: InputGroup) -> Callable[[Tensor], Tensor]:
        """From an MLP's input to its down projection's."""
        assert self.block.spec.experts
        experts = self.module.get_submodule(self.block.spec.experts.module)
        assert isinstance(experts, Experts)
        gate, up = map(self._floats, entry.readers)
        return lambda x: experts.gating(product(x, gate), product(x, up))

    def _input_rounding(self, feed: InputGroup, inputs: States) -> InputRounding:
        return choose_input_rounding(self.plan, self.block, feed, inputs=inputs, ranks=self.ranks)
