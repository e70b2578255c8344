"""Run transformers' own model a block at a time, with no more than a block's weights in memory."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..errors import RblnQuantError
from ..formats.describe import Source
from ..progress import track
from ..quant.matmul import product
from .attention import UNPADDED
from .block import Block, read_final_norm
from .experts import Experts
from .model import (
    check_outer_tensors,
    empty_model,
    empty_outer,
    fill_block,
    fill_outer,
    holding_rows,
    set_head,
    set_weight,
)
from .ranks import Ranks
from .routing import RoutedTokens
from .states import States
from .weights import table_reader


@contextmanager
def watching_input(module: nn.Module, see: Callable[[Tensor], object]) -> Iterator[None]:
    def hook(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        see(inputs[0])

    with module.register_forward_pre_hook(hook):
        yield


@contextmanager
def watching_output(module: nn.Module, see: Callable[[Any], object]) -> Iterator[None]:
    def hook(_: nn.Module, inputs: object, output: object) -> None:
        see(output)

    with module.register_forward_hook(hook):
        yield


class _ReachedError(Exception):
    """Ends a forward pass."""


def input_of(module: nn.Module, forward: Callable[[], object]) -> Tensor:
    """Run `forward` only until it calls `module`, and return the first thing that it passes."""
    return inputs_of(module, forward)[0]


def inputs_of(module: nn.Module, forward: Callable[[], object]) -> tuple[Tensor, ...]:
    seen = []

    def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        seen.append(inputs)
        raise _ReachedError

    try:
        with module.register_forward_pre_hook(stop):
            forward()
    except _ReachedError:
        return seen[0]
    raise AssertionError(f"the forward pass never reached its {type(module).__name__}")


@contextmanager
def replaying(module: nn.Module, output: object) -> Iterator[None]:
    """Have a module return `output` without computing it."""
    module.forward = lambda *args, **kwargs: output
    try:
        yield
    finally:
        del module.forward


Inputs = dict[str, Tensor]  # input_ids, and whatever else the model's processor gives


@dataclass
class _Call:
    """What the model does around a block, for one batch."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    added: Tensor | None = None  # to the block's output, as a tower's inner features are in some families


class _Recorder(nn.Module):
    """Stands in for a block. It returns zeros, so whatever the next one gets was added in between."""

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.hidden, self.call = hidden, _Call(args, kwargs)
        return torch.zeros_like(hidden)


class _LastHiddenState:
    """Stands in for a decoder's output, of which a head needs nothing else."""

    def __init__(self, values: Tensor) -> None:
        self.last_hidden_state = values

    def __getitem__(self, index: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> None:
        return None


class Runner:
    """Sequences in a batch have equal lengths, so there is never any padding."""

    def __init__(self, source: Source, device: torch.device, attention: str = UNPADDED) -> None:
        self.source = source
        self.device = device
        architecture = source.architecture
        self._names = architecture.names
        self._model = empty_model(source, attention)
        check_outer_tensors(source, self._model)
        self._decoder = self._model.get_submodule(self._names.decoder)
        self._empty_blocks = list(self._model.get_submodule(self._names.blocks))
        self._recorders = [_Recorder() for _ in self._empty_blocks]
        self._model.set_submodule(self._names.blocks, nn.ModuleList(self._recorders))
        self._calls: list[list[_Call]] = []  # by batch, then by block

        self._tower = [name for name in source.passed_through if architecture.is_in_tower(name)]
        self._token_tables = [name for name in source.passed_through if architecture.is_token_table(name)]
        fill_outer(self._model, source, source.passed_through.keys() - {*self._tower, *self._token_tables}, device)
        empty_outer(self._model, self._tower, device)
        set_weight(self._model, self._names.final_norm, read_final_norm(source).to(device))
        for module in self._model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))

    @contextmanager
    def _front(self, batches: Sequence[Inputs]) -> Iterator[None]:
        """Hold what comes before the blocks: the tables' rows that are used, and the tower if there are images."""
        # Some families look an image's tokens up as 0 or as padding, and read the padding's row by its own number.
        padding = self._decoder.config.pad_token_id if self._token_tables else 0
        used = torch.cat([torch.arange((padding or 0) + 1), *(each["input_ids"].flatten() for each in batches)])
        if self.source.architecture.sees_images and self._decoder.config.pad_token_id is not None:
            used = torch.cat([used, torch.tensor([self._decoder.config.pad_token_id])])
        tables = [self._names.embedding, *(name.removesuffix(".weight") for name in self._token_tables)]
        with ExitStack() as stack:
            for name in tables:
                stack.enter_context(holding_rows(self._model, self.source, name, used.unique(), self.device))
            if any(len(inputs) > 1 for inputs in batches):
                fill_outer(self._model, self.source, self._tower, self.device)
                stack.callback(empty_outer, self._model, self._tower, self.device)
            yield

    def _record(self, inputs: Inputs, rotation: Tensor | None) -> tuple[Tensor, list[_Call]]:
        """The first block's input, and each block's own mask and positions, which differ in some families."""
        forward = partial(self._model, **{name: values.to(self.device) for name, values in inputs.items()})
        try:
            last = input_of(self._model.get_submodule(self._names.final_norm), partial(forward, use_cache=False))
        except ValueError as error:
            if len(inputs) == 1:
                raise
            raise RblnQuantError(
                f"{self.source.checkpoint.folder.name} rejects what its processor makes of an image ({error}). "
                "Restore the model's own processor files and config.json."
            ) from error
        first, *between = [vars(recorder).pop("hidden") for recorder in self._recorders]
        calls = [recorder.call for recorder in self._recorders]
        for call, added in zip(calls, [*between, last], strict=True):
            if len(inputs) > 1 and added.any():
                call.added = added if rotation is None else product(added, rotation)
        return first if rotation is None else product(first, rotation), calls

    def embed(self, batches: Sequence[Inputs], rotation: Tensor | None = None) -> Iterator[Tensor]:
        """The first block's input for each batch, in the stream's basis. `run` then knows batches by their number."""
        self._calls, by_shape = [], dict[torch.Size, list[_Call]]()
        has_images = any(len(inputs) > 1 for inputs in batches)
        with self._front(batches):
            for inputs in track(batches, "Encoding images", unit="step", show=has_images):
                hidden, calls = self._record(inputs, rotation)
                if len(inputs) == 1 and not self._token_tables:  # then only the shape matters
                    calls = by_shape.setdefault(inputs["input_ids"].shape, calls)
                self._calls.append(calls)
                yield hidden

    def build(self, block: Block, *, dynamic: bool = False) -> nn.Module:
        shared = {id(self._decoder.config): self._decoder.config}
        empty = copy.deepcopy(self._empty_blocks[block.index], shared)
        return fill_block(empty, block, dynamic=dynamic).to(self.device)

    def _experts(self, module: nn.Module, index: int) -> Experts | None:
        spec = self.source.architecture.blocks[index].experts
        return cast(Experts, module.get_submodule(spec.module)) if spec else None

    def run(
        self, module: nn.Module, index: int, hidden: Tensor, batch: int, routed: RoutedTokens | None = None
    ) -> Tensor:
        """`routed` has the experts' outputs, if they are known."""
        call, experts = self._calls[batch][index], self._experts(module, index)
        with replaying(experts, routed.output(batch)) if experts and routed else nullcontext():
            hidden = module(hidden, *call.args, **call.kwargs)
        return hidden if call.added is None else hidden + call.added

    def run_experts(self, module: nn.Module, index: int, states: States, ranks: Ranks) -> RoutedTokens | None:
        """Take every batch up to the block's experts, if it has any, and then through them, an expert at a time."""
        experts = self._experts(module, index)
        if experts is None:
            return None
        forwards = (partial(self.run, module, index, hidden, batch) for batch, hidden in enumerate(states))
        arguments = (inputs_of(experts, forward) for forward in forwards)
        routed = RoutedTokens(arguments, states.shapes, experts=experts.count, store=states.store, ranks=ranks)
        routed.run(experts)
        return routed

    def advance(self, module: nn.Module, index: int, states: States, routed: RoutedTokens | None) -> None:
        """Take the states past the block. `routed` is used up."""
        for batch, hidden in enumerate(states):
            states[batch] = self.run(module, index, hidden, batch, routed)
        if routed:
            routed.clear()

    def last_hidden_state(self, hidden: Tensor) -> Tensor:
        """From the last block's output to the decoder's."""
        return self._model.get_submodule(self._names.final_norm)(hidden)

    def release_head(self) -> None:
        if self._names.head:
            set_weight(self._model, self._names.head, self._model.get_submodule(self._names.head).weight.to("meta"))

    def logits(self, hidden: Tensor) -> Tensor:
        """From the last block's output [tokens, channels], through whatever the model does around its head."""
        assert self._names.head
        if self._model.get_submodule(self._names.head).weight.is_meta:
            set_head(
                self._model, self._names.head, table_reader(self.source, self._names.head).floats().to(self.device)
            )
        output = _LastHiddenState(self.last_hidden_state(hidden[None]))
        with ExitStack() as stack:
            for module in {self._model.base_model, self._decoder}:  # a head's class calls one or the other
                stack.enter_context(replaying(module, output))
            return self._model(inputs_embeds=hidden[None]).logits[0]
