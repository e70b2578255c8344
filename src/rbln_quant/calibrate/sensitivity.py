"""How much an error in each direction of a linear's output matters: the second moment of a gradient there.

The gradients are of random projections of an output, so that their second moment is the Hessian of the error in it.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from ..data.windows import spread
from ..families import Role
from ..planning import Plan
from ..planning.steps import WeighOutputs
from ..progress import track
from ..quant.matmul import product
from ..quant.two_sided import Sensitivity
from ..runtime.block import Block, read_planned_block
from ..runtime.ranks import Ranks
from ..runtime.runner import Inputs, Runner, input_of, watching_output
from ..runtime.states import States, Store

_DAMPING, _SCARCITY_DAMPING = 0.1, 3.0  # always, and for each output of a block per token
_MASSIVE = 4  # a token's gradient is cut to this many times the median energy
_HEAD_TOKENS = 256  # whose logits are held at once


def _spread_batches(batches: Sequence[Inputs], tokens: int) -> list[int]:
    """The fewest evenly spaced batches that have so many tokens, or all."""
    chosen: list[int] = []
    while len(chosen) < len(batches) and sum(batches[each]["input_ids"].numel() for each in chosen) < tokens:
        chosen = [len(batches) - 1 - each for each in spread(range(len(batches)), len(chosen) + 1)]
    return chosen


def _tempered(gradient: Tensor) -> Tensor:
    energy = gradient.square().sum(1, keepdim=True)
    return gradient * (_MASSIVE * energy.median() / energy).nan_to_num(0).clamp(max=1).sqrt()


class Gradients:
    def __init__(self, step: WeighOutputs, runner: Runner, *, ranks: Ranks, batches: Sequence[Inputs]) -> None:
        self.step = step
        self._runner = runner
        self._ranks = ranks
        self._chosen = {number: batches[number] for number in _spread_batches(batches, step.tokens // ranks.size or 1)}
        self._at_outputs: dict[int, States] = {}  # of each block

    def _signs(self, like: Tensor, *place: int) -> Tensor:
        """Random, but the same on any device and in a resumed run."""
        generator = torch.Generator().manual_seed(hash((self.step.seed, self._ranks.rank, *place)) % 2**32)
        signs = torch.empty(like.shape, dtype=torch.int8).random_(2, generator=generator)
        return signs.to(like.device).float() * 2 - 1

    def propagate(self, plan: Plan, store: Store, *, first: int, rotation: Tensor | None) -> None:
        """Take the float model forward and back, and keep the gradient at the output of each block from `first`."""
        runner, blocks, show = self._runner, plan.source.architecture.layers, self._ranks.leads
        if first == blocks:
            return
        streams = {0: States(store, runner.embed(list(self._chosen.values())))}  # at each block's input
        for index in track(range(blocks), "Running forward", show=show):
            run = partial(runner.run, runner.build(read_planned_block(plan, index)), index)
            streams[index + 1] = States(store, (run(hidden, batch) for batch, hidden in enumerate(streams[index])))
            if index <= first:
                streams.pop(index).clear()

        gradients = streams.pop(blocks)
        for batch, hidden in enumerate(gradients):
            gradients[batch] = self._from_output(hidden, batch)
        runner.release_head()
        for index in track(range(blocks - 1, first - 1, -1), "Running backward", show=show):
            turned = (each if rotation is None else product(each, rotation) for each in gradients)
            self._at_outputs[index] = States(store, turned)
            if index > first:
                module = runner.build(read_planned_block(plan, index))
                for batch, hidden in enumerate(streams[index]):
                    with torch.enable_grad():
                        hidden = hidden.detach().requires_grad_()
                        output = runner.run(module, index, hidden, batch)
                    gradients[batch] = torch.autograd.grad(output, hidden, gradients[batch])[0]
                streams.pop(index).clear()
        gradients.clear()

    def _from_output(self, hidden: Tensor, batch: int) -> Tensor:
        """For logits, the second moment is the Hessian of KL. An embedding's channels all count the same."""
        parts = []
        for number, part in enumerate(hidden.flatten(0, 1).split(_HEAD_TOKENS)):
            embeds = self._runner.source.embeds
            with torch.enable_grad():
                part = part.detach().requires_grad_()
                output = self._runner.last_hidden_state(part) if embeds else self._runner.logits(part)
            projection = self._signs(output, batch, number)
            if not embeds:
                probabilities = output.softmax(-1)
                projection *= probabilities.sqrt()
                projection -= probabilities * projection.sum(-1, keepdim=True)
            parts.append(torch.autograd.grad(output, part, projection)[0])
        return torch.cat(parts).view_as(hidden)

    def sensitivities(self, block: Block, module: nn.Module, floats: States) -> dict[str, Sensitivity]:
        """`module` is the block in float, and `floats` are its inputs."""
        sizes = self._block_sizes(block)
        if not sizes:
            return {}
        moments: dict[str, Tensor] = {}
        for gradients in self._at_linears(block, module, floats, list(sizes)):
            for (name, size), gradient in zip(sizes.items(), gradients, strict=True):
                parts = _tempered(gradient.flatten(0, -2)).unflatten(1, (-1, size)).transpose(0, 1)
                if name not in moments:
                    moments[name] = parts.new_zeros(len(parts), size, size)
                moments[name].baddbmm_(parts.mT, parts)
        tokens = int(self._ranks.sum(torch.tensor([sum(each["input_ids"].numel() for each in self._chosen.values())])))
        return {
            name: Sensitivity(self._ranks.sum(moments[name]), _DAMPING + _SCARCITY_DAMPING * size / tokens)
            for name, size in sizes.items()
        }

    def _block_sizes(self, block: Block) -> dict[str, int]:
        """The linears to weigh, and how many of their outputs act together. A head's queries meet only its keys."""
        spec, sizes = block.spec, {}
        for name in spec.projections:
            linear = spec.linears[name]
            if block.projections[name].grid is None:
                continue
            if linear.role in (Role.QUERY, Role.KEY) and spec.attention:
                sizes[name] = spec.attention.head_dim
            elif self.step.whole_model and linear.role != Role.VALUE:
                sizes[name] = linear.shape[0]
        return sizes

    def _at_linears(
        self, block: Block, module: nn.Module, floats: States, names: list[str]
    ) -> Iterator[tuple[Tensor, ...]]:
        """For each chosen batch, the gradients at the outputs of these linears."""
        at_output = self._at_outputs.pop(block.index, None)
        for number, batch in enumerate(self._chosen):
            outputs: dict[str, Tensor] = {}
            forward = partial(self._runner.run, module, block.index, floats[batch], batch)
            with ExitStack() as stack, torch.enable_grad():
                for name in names:
                    stack.enter_context(watching_output(module.get_submodule(name), partial(_keep, outputs, name)))
                if at_output is not None:
                    end, gradient = forward(), at_output[number]
                else:
                    assert block.spec.attention_branch
                    writer = block.spec.attention_branch.writer
                    end, weight = input_of(module.get_submodule(writer), forward), block.floats(writer)
                    gradient = product(
                        self._signs(end.new_empty(*end.shape[:-1], len(weight)), block.index, batch), weight.T
                    )
            yield torch.autograd.grad(end, [outputs[name] for name in names], gradient)
        if at_output is not None:
            at_output.clear()


def _keep(outputs: dict[str, Tensor], name: str, output: Tensor) -> None:
    outputs[name] = output.requires_grad_()
