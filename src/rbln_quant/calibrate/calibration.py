"""The steps of a plan that need data: what happens to each block between reading and writing it."""

from collections.abc import Iterator
from contextlib import ExitStack

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.windows import Samples
from ..planning import Plan, steps
from ..quant.solver import ridge_fit
from ..runtime.block import Block
from ..runtime.ranks import Ranks
from ..runtime.reading import read_final_norm
from ..runtime.runner import Runner
from ..runtime.states import States, Store
from .experts import counting_tokens
from .fitting import Fitter
from .moments import weighted_moments
from .normal_scales import keep_scales_normal
from .observers import measuring_cache, measuring_inputs
from .transforms import OuterMaps, balance_columns, head_rotation, random_rotation, rotate_residual, rotate_values


class Calibration:
    def __init__(self, plan: Plan, samples: Samples, *, ranks: Ranks, store: Store) -> None:
        self._plan = plan
        self._ranks = ranks
        self._runner = Runner(plan.source, store.device)
        self._batches = samples.batches(ranks.rank, ranks.size)
        self.streams = {"quantized": States(store)}
        self._fitter: Fitter | None = None
        self._rotation: Tensor | None = None  # of the residual stream
        if plan.step(steps.Solve):
            self.streams["float"] = States(store)
            self._fitter = Fitter(
                plan=plan,
                runner=self._runner,
                ranks=ranks,
                store=store,
                tokens=samples.tokens,
                floats=self.streams["float"],
                quantized=self.streams["quantized"],
            )
        if rotate := plan.step(steps.RotateResidual):
            rotation = random_rotation(plan.source.architecture.hidden, rotate.seed)
            self._rotation = ranks.broadcast(rotation).to(store.device)

    def embed(self, *, resumed: bool) -> None:
        """A resumed run has its hidden states already, and needs only each block's other arguments."""
        for hidden in self._runner.embed(self._batches, self._rotation):
            for states in () if resumed else self.streams.values():
                states.append(hidden)

    def process(self, block: Block) -> None:
        """Give the block its codes and scales, and take the streams past it."""
        if self._fitter:
            self._transform(block)
            self._fitter.fit(block)
        else:
            self._measure(block)
        if self._plan.step(steps.MeasureInputScales):
            for feed in self._plan.folded_feeds(block.spec):
                keep_scales_normal(block, feed)

    def _measure(self, block: Block) -> None:
        """Scales alone: one pass with the final weights, and without the rounding that is being measured."""
        block.round()
        module, states = self._runner.build(block), self.streams["quantized"]
        with ExitStack() as stack:
            stack.enter_context(counting_tokens(block, module, self._ranks))
            if cache := self._plan.step(steps.MeasureCacheScales):
                stack.enter_context(measuring_cache(cache, block, module, ranks=self._ranks))
            if inputs := self._plan.step(steps.MeasureInputScales):
                dtype = self._plan.scheme.activations
                stack.enter_context(measuring_inputs(inputs, block, module, dtype=dtype, ranks=self._ranks))
            for batch, hidden in enumerate(states):
                states[batch] = self._runner.run(module, block.index, hidden, batch)

    def _transform(self, block: Block) -> None:
        device, attention = self._runner.device, block.spec.attention
        for name, projection in block.projections.items():
            if name not in block.spec.routed:
                projection.weight = block.floats(name).to(device)
        for step in self._plan.steps:
            match step:
                case steps.RotateResidual() if self._rotation is not None:
                    rotate_residual(block, self._rotation)
                case steps.RotateValues(seed) if attention:
                    rotation = head_rotation(attention.head_dim, seed + 1 + block.index)
                    rotate_values(block, self._ranks.broadcast(rotation).to(device))
                case steps.BalanceColumns():
                    for feed in block.spec.feeds:
                        if feed.takes_gains:
                            balance_columns(block, feed)

    def conclude(self) -> OuterMaps:
        """What the head must do: absorb the final norm's weight, undo the rotation, and correct the stream."""
        source, fit = self._plan.source, self._plan.step(steps.FitHead)
        rotation = None if self._rotation is None else self._rotation.cpu()
        if rotation is None and fit is None:
            return OuterMaps()
        gains = read_final_norm(source) + source.architecture.spec.norm_offset
        head = torch.diag(gains) if rotation is None else rotation * gains
        if fit:
            hessian, cross = weighted_moments(self._last_errors(), self._ranks)
            correction = ridge_fit(hessian, cross, fit.ridge, "the head").cpu()
            head = head + correction.T @ head
        return OuterMaps(rotation=rotation, head=head)

    def _last_errors(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for ours, theirs in zip(self.streams["quantized"], self.streams["float"], strict=True):
            ours, theirs = F.rms_norm(ours, ours.shape[-1:]), F.rms_norm(theirs, theirs.shape[-1:])
            yield ours, theirs - ours, torch.ones_like(ours[..., :1])
