"""Fit a block's codes so that the quantized model follows the float one.

Two streams of hidden states pass through the model: the float model's, and that of the model quantized so far. Each
linear is solved for the float model's output given the quantized model's input, so it also undoes earlier error.

Both streams go through transformers' own forward pass. The float one does so once, watched by hooks. The quantized one
is run up to each linear in turn, with the branches that are finished replaying their outputs.
"""

from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from ..data.windows import spread
from ..families import Branch, InputGroup
from ..planning import Plan
from ..planning.steps import Solve
from ..runtime.block import Block
from ..runtime.model import linear_module, set_tensors
from ..runtime.ranks import Ranks
from ..runtime.routing import RoutedTokens
from ..runtime.runner import Runner, input_of, replaying, watching_input, watching_output
from ..runtime.states import States, Store
from .experts import ExpertFitter
from .inputs import choose_input_rounding
from .kv_cache import align_keys, watching_attention
from .observers import measuring_cache
from .sensitivity import Gradients
from .solving import GroupSolver, weighted_moments

_MASSIVE = 4  # a token counts for less once its energy is this many times its sequence's median
_KEY_BATCHES = 4  # on which the keys are aligned


@dataclass
class _Trace:
    """What is known of one branch, for each batch."""

    branch: Branch
    float_inputs: States  # of its first linears
    targets: States  # what its last linear should output, less its bias
    outputs: States  # of the quantized branch, once it is finished
    inner_inputs: list[States]  # of each of its inner feeds, in the float model
    exit_weights: list[Tensor] = field(default_factory=list)
    tuple_length: int | None = None  # if the module returns a tuple, which opens with its output
    flat: bool = False  # the module works on [tokens, channels]

    def replayed(self, batch: int) -> object:
        output = self.outputs[batch].flatten(0, 1) if self.flat else self.outputs[batch]
        return output if self.tuple_length is None else (output, *[None] * (self.tuple_length - 1))


def _by_sequence(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    return values.reshape(*shape[:2], -1)


def _keep(states: States, shape: tuple[int, ...], values: Tensor) -> None:
    states.append(_by_sequence(values, shape))


def _stream_reader(entry: InputGroup) -> str:
    return entry.source or entry.readers[0]


@dataclass(frozen=True)
class _Pass:
    """A block under transformers, with the branches that are finished."""

    block: Block
    module: nn.Module
    finished: list[_Trace]
    solver: GroupSolver


@dataclass(frozen=True, kw_only=True)
class Fitter:
    plan: Plan
    settings: Solve
    runner: Runner
    ranks: Ranks
    store: Store
    folder: Path  # for fitted experts, which every rank can reach
    tokens: int  # over all ranks
    floats: States
    quantized: States
    gradients: Gradients | None

    def fit(self, block: Block) -> None:
        cache, attention = self.plan.method.measure_cache_scales, block.spec.attention
        if cache and cache.align_keys and attention and attention.paired_halves:
            align_keys(block, self._queries_and_keys(block), self.ranks)
        module = self.runner.build(block)
        sensitivities = self.gradients.sensitivities(block, module, self.floats) if self.gradients else {}
        solver = GroupSolver(
            plan=self.plan, settings=self.settings, ranks=self.ranks, block=block, sensitivities=sensitivities
        )
        work = _Pass(block, module, finished=[], solver=solver)
        routed = self.runner.run_experts(module, block.index, self.floats, self.ranks)
        traces = self._advance_floats(work, routed)
        for trace in traces:
            if trace.branch.entry:
                self._fit_entry(work, trace, trace.branch.entry)
            for feed, float_inputs in zip(trace.branch.inner, trace.inner_inputs, strict=True):
                self._fit_inner(work, feed, float_inputs, trace.exit_weights)
            self._fit_exit(work, trace)
            work.finished.append(trace)
        for branch in block.spec.branches:
            if branch.experts and routed:
                routed = self._fit_experts(work, branch, routed)
        for batch in range(len(self.quantized)):
            self.quantized[batch] = self._forward(work, batch, routed)
        for trace in work.finished:
            trace.outputs.clear()
        if routed:
            routed.clear()

    def _queries_and_keys(self, block: Block) -> Iterator[tuple[Tensor, Tensor]]:
        """Of the float block, on a few batches."""
        module, branch, seen = self.runner.build(block), block.spec.attention_branch, []
        assert branch
        with watching_attention(module.get_submodule(branch.module), lambda q, k, *_: seen.append((q, k))):
            for batch in spread(range(len(self.floats)), _KEY_BATCHES):
                forward = partial(self.runner.run, module, block.index, self.floats[batch], batch)
                input_of(module.get_submodule(branch.writer), forward)
                yield seen.pop()

    def _fit_experts(self, work: _Pass, branch: Branch, in_float: RoutedTokens) -> RoutedTokens:
        return ExpertFitter(
            plan=self.plan,
            ranks=self.ranks,
            store=self.store,
            folder=self.folder,
            block=work.block,
            module=work.module,
            forward=partial(self._forward, work),
            solver=work.solver,
        ).fit(branch, self.quantized.shapes, in_float)

    def _forward(self, work: _Pass, batch: int, routed: RoutedTokens | None = None) -> Tensor:
        """The block on a batch of the quantized stream."""
        with ExitStack() as stack:
            for trace in work.finished:
                stack.enter_context(replaying(work.module.get_submodule(trace.branch.module), trace.replayed(batch)))
            return self.runner.run(work.module, work.block.index, self.quantized[batch], batch, routed)

    def _input_of(self, work: _Pass, name: str, batch: int) -> Tensor:
        values = input_of(work.module.get_submodule(name), partial(self._forward, work, batch))
        return _by_sequence(values, self.quantized.shapes[batch])

    def _token_weights(self, hidden: Tensor) -> Tensor:
        """[B, T, 1], the square root of each token's weight. A few massive tokens would otherwise decide every fit."""
        energy = hidden.square().sum(-1, keepdim=True) + 1e-30
        if not self.settings.temper:
            return torch.ones_like(energy)
        return (_MASSIVE * energy.median(1, keepdim=True).values / energy).clamp(max=1).sqrt()

    def _advance_floats(self, work: _Pass, routed: RoutedTokens | None) -> list[_Trace]:
        """Take the float stream through the block, which is still in float, and keep what each branch does."""
        block, store = work.block, self.store
        traces = [
            _Trace(
                branch,
                float_inputs=States(store),
                targets=States(store),
                outputs=States(store),
                inner_inputs=[States(store) for _ in branch.inner],
            )
            for branch in block.spec.branches
            if not branch.experts
        ]
        for batch, hidden in enumerate(self.floats):
            self.floats[batch] = self._trace_batch(work, traces, hidden, batch, routed)
        return traces

    def _trace_batch(
        self, work: _Pass, traces: list[_Trace], hidden: Tensor, batch: int, routed: RoutedTokens | None
    ) -> Tensor:
        streams: list[Tensor] = []  # as each entry finds it
        inputs: list[Tensor] = []
        outputs: list[Tensor | tuple[Tensor, ...]] = []
        with ExitStack() as stack:
            for trace in traces:
                branch, part = trace.branch, work.module.get_submodule
                for feed, seen in zip(branch.inner, trace.inner_inputs, strict=True):
                    stack.enter_context(watching_input(part(feed.readers[0]), partial(_keep, seen, hidden.shape)))
                if branch.entry:
                    stack.enter_context(watching_input(part(_stream_reader(branch.entry)), streams.append))
                    stack.enter_context(watching_input(part(branch.entry.readers[0]), inputs.append))
                stack.enter_context(watching_output(part(branch.module), outputs.append))
            result = self.runner.run(work.module, work.block.index, hidden, batch, routed)

        streams = [_by_sequence(stream, hidden.shape) for stream in (*streams, result)]
        for trace, output in zip(traces, outputs, strict=True):
            branch = trace.branch
            if isinstance(output, tuple):
                trace.tuple_length, output = len(output), output[0]
            trace.flat, output = output.ndim == 2, _by_sequence(output, hidden.shape)
            if branch.entry:
                trace.float_inputs.append(_by_sequence(inputs.pop(0), hidden.shape))
                before = streams.pop(0)
                if not branch.post_norm:  # the quantized stream is taken off later, which leaves its error
                    output = output + before / branch.multiplier
            bias = work.block.vectors.get(f"{branch.writer}.bias")
            trace.targets.append(output if bias is None else output - bias.to(output.device))
            trace.exit_weights.append(self._token_weights(streams[0]))
        return result

    def _fit_entry(self, work: _Pass, trace: _Trace, feed: InputGroup) -> None:
        block, branch = work.block, trace.branch
        inputs, weights = States(self.store), []
        for batch, shape in enumerate(self.quantized.shapes):
            streams: list[Tensor] = []
            with watching_input(work.module.get_submodule(_stream_reader(feed)), streams.append):
                inputs.append(self._input_of(work, feed.readers[0], batch))
            stream = _by_sequence(streams[0], shape)
            weights.append(self._token_weights(stream))
            # Most heads rest on the first token, so its key and value reach every other. Tempering would drop it.
            if self.settings.sink_share and branch == block.spec.attention_branch:
                weights[-1][:, 0] = max(1, self.settings.sink_share * shape[1]) ** 0.5
            if not branch.post_norm:
                trace.targets[batch] = trace.targets[batch] - stream / branch.multiplier
        self._fit_readers(work, feed, inputs=inputs, float_inputs=trace.float_inputs, weights=weights)

    def _fit_inner(self, work: _Pass, feed: InputGroup, float_inputs: States, weights: list[Tensor]) -> None:
        inputs = States(
            self.store, (self._input_of(work, feed.readers[0], batch) for batch in range(len(self.quantized)))
        )
        self._fit_readers(work, feed, inputs=inputs, float_inputs=float_inputs, weights=weights)

    def _fit_readers(
        self, work: _Pass, feed: InputGroup, *, inputs: States, float_inputs: States, weights: list[Tensor]
    ) -> None:
        """They undo the error in their inputs, which are used up."""
        block = work.block
        rounding = choose_input_rounding(self.plan, block, feed, inputs=inputs, ranks=self.ranks)
        moments = weighted_moments(rounding.errors(inputs, float_inputs, weights), self.ranks)
        inputs.clear()
        float_inputs.clear()
        work.solver.solve([feed], [moments], [self.tokens])

        set_tensors(work.module, {name: v for name, v in block.vectors.items() if name.startswith(f"{feed.source}.")})
        for name in feed.all_readers:
            work.module.set_submodule(name, linear_module(block, name, dynamic=self.plan.scheme.dynamic))
        work.module.to(self.runner.device)

    def _fit_exit(self, work: _Pass, trace: _Trace) -> None:
        block, branch, feed = work.block, trace.branch, trace.branch.exit
        device = self.runner.device
        cache = self.plan.method.measure_cache_scales if branch == block.spec.attention_branch else None
        with measuring_cache(cache, block, work.module, device=device, ranks=self.ranks) if cache else nullcontext():
            batches = range(len(self.quantized))
            inputs = States(self.store, (self._input_of(work, branch.writer, batch) for batch in batches))
        rounding = choose_input_rounding(self.plan, block, feed, inputs=inputs, ranks=self.ranks)
        pairs = zip(map(rounding.rounded, inputs), trace.targets, trace.exit_weights, strict=True)
        moments = weighted_moments(pairs, self.ranks)
        trace.targets.clear()
        work.solver.solve([feed], [moments], [self.tokens], are_exits=True)

        writer = linear_module(block, branch.writer, dynamic=self.plan.scheme.dynamic).to(device)
        for values in inputs:
            trace.outputs.append(writer(rounding.scaled(values)))
        inputs.clear()
