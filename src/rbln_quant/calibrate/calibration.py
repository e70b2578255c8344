"""The steps of a plan that need data: what happens to each block between reading and writing it."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.windows import Samples
from ..planning import Plan
from ..planning.steps import BalanceColumns, RotateResidual, RotateValues
from ..quant.matmul import bf16_products
from ..quant.solver import ridge_fit
from ..results import CARRIED
from ..runtime.block import Block, read_final_norm, read_planned_block
from ..runtime.ranks import Ranks
from ..runtime.runner import Runner
from ..runtime.states import States, Store
from .experts import record_tokens
from .fitting import Fitter
from .observers import measuring_cache, measuring_inputs
from .sensitivity import Gradients
from .solving import weighted_moments
from .transforms import (
    OuterMaps,
    balance_columns,
    head_rotation,
    keep_scales_normal,
    random_rotation,
    rotate_residual,
    rotate_values,
)


class Calibration:
    def __init__(self, plan: Plan, samples: Samples, *, ranks: Ranks, store: Store, folder: Path) -> None:
        """Every rank can reach `folder`."""
        self._plan = plan
        self._ranks = ranks
        self._store = store
        self._runner = Runner(plan.source, store.device)
        self._batches = samples.batches(ranks.rank, ranks.size)
        self.streams = {"quantized": States(store)}
        self._fitter: Fitter | None = None
        self._rotation: Tensor | None = None  # of the residual stream
        if rotate := plan.method.rotate_residual:
            rotation = random_rotation(plan.source.architecture.hidden, rotate.seed)
            self._rotation = ranks.broadcast(rotation).to(store.device)
        self._gradients: Gradients | None = None
        if weigh := plan.method.weigh_outputs:
            self._gradients = Gradients(weigh, self._runner, ranks=ranks, batches=self._batches)
        if solve := plan.method.solve:
            self.streams["float"] = States(store)
            self._fitter = Fitter(
                plan=plan,
                settings=solve,
                runner=self._runner,
                ranks=ranks,
                store=store,
                folder=folder,
                tokens=samples.tokens,
                floats=self.streams["float"],
                quantized=self.streams["quantized"],
                gradients=self._gradients,
            )

    def embed(self, *, done: int) -> None:
        """A run that resumes after `done` blocks has its hidden states, and needs only their other arguments."""
        if self._gradients and self._gradients.step.whole_model:
            with self._precision():
                self._gradients.propagate(self._plan, self._store, first=done, rotation=self._rotation)
        for hidden in self._runner.embed(self._batches, self._rotation):
            for states in () if done else self.streams.values():
                states.append(hidden)

    def blocks(self, indices: range) -> Generator[Block, None, None]:
        """While a GPU works on one block, a thread reads the next. A CPU has no core to spare for that."""
        if self._runner.device.type == "cpu":
            yield from map(self._read, indices)
            return
        with ThreadPoolExecutor(1) as pool:
            ahead = None
            for index in indices:
                current = ahead or pool.submit(self._read, index)
                ahead = pool.submit(self._read, index + 1) if index + 1 in indices else None
                yield current.result()

    def _read(self, index: int) -> Block:
        """In memory: as floats to be fitted, or as its final codes."""
        block = read_planned_block(self._plan, index)
        if not self._fitter:
            block.round(search=self._plan.method.search_scales)
            return block
        for name in block.projections.keys() - block.spec.routed:
            projection = block.projections[name]
            projection.weight = block.codes(name) if projection.treatment == CARRIED else block.floats(name)
        return block

    def process(self, block: Block) -> None:
        """Give the block its codes and scales, and take the streams past it."""
        if self._fitter:
            self._transform(block)
            with self._precision():
                self._fitter.fit(block)
        else:
            with self._precision():
                self._measure(block)
        if self._plan.method.measure_input_scales:
            for feed in self._plan.folded_groups(block.spec):
                keep_scales_normal(block, feed)

    def _precision(self) -> AbstractContextManager[None]:
        """bf16's rounding is lost in that of int4 weights or fp8 inputs, but not in int8's."""
        scheme = self._plan.scheme
        return bf16_products(scheme.weight_format.is_coarse or scheme.float_inputs)

    def _measure(self, block: Block) -> None:
        """Scales alone: one pass with the final weights, and without the rounding that is being measured."""
        module, states = self._runner.build(block), self.streams["quantized"]
        device, format = self._runner.device, self._plan.scheme.input_format
        if routed := self._runner.run_experts(module, block.index, states, self._ranks):
            record_tokens(block, routed)
        with ExitStack() as stack:
            if cache := self._plan.method.measure_cache_scales:
                stack.enter_context(measuring_cache(cache, block, module, device=device, ranks=self._ranks))
            if format and (inputs := self._plan.method.measure_input_scales):
                stack.enter_context(
                    measuring_inputs(inputs, block, module, format=format, device=device, ranks=self._ranks)
                )
            self._runner.advance(module, block.index, states, routed)

    def _transform(self, block: Block) -> None:
        device, attention = self._runner.device, block.spec.attention
        for name, projection in block.projections.items():
            if name not in block.spec.routed and projection.treatment != CARRIED:
                projection.weight = block.floats(name).to(device)
        for step in self._plan.method.transforms:
            match step:
                case RotateResidual() if self._rotation is not None:
                    rotate_residual(block, self._rotation)
                case RotateValues(seed) if attention:
                    rotation = head_rotation(attention.head_dim, seed + 1 + block.index)
                    rotate_values(block, self._ranks.broadcast(rotation).to(device))
                case BalanceColumns():
                    for feed in block.spec.feeds:
                        if feed.takes_gains:
                            balance_columns(block, feed)

    def conclude(self) -> OuterMaps:
        """What the head must do: absorb the final norm's weight, undo the rotation, and correct the stream."""
        source, fit = self._plan.source, self._plan.method.fit_head
        rotation = None if self._rotation is None else self._rotation.cpu()
        if rotation is None and fit is None:
            return OuterMaps()
        gains = read_final_norm(source) + source.architecture.spec.norm_offset
        head = torch.diag(gains) if rotation is None else rotation * gains
        if fit:
            hessian, cross = weighted_moments(self._last_errors(), self._ranks)
            correction = ridge_fit(hessian[None], cross[None], fit.ridge, "the head")[0].cpu()
            head = head + correction.T @ head
        return OuterMaps(rotation=rotation, head=head)

    def _last_errors(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for ours, theirs in zip(self.streams["quantized"], self.streams["float"], strict=True):
            ours, theirs = F.rms_norm(ours, ours.shape[-1:]), F.rms_norm(theirs, theirs.shape[-1:])
            yield ours, theirs - ours, torch.ones_like(ours[..., :1])
