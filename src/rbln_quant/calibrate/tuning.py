"""Tune a fitted block's codes and scales by gradient, so that the whole block gives the float model's output.

Each code has a real number behind it, which starts at the code and is rounded for every step. The gradient passes
straight through that rounding, as in AutoRound (Cheng et al., 2023), so a code changes only once many steps agree. In
the end under 1% of them have.
"""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..data.windows import spread
from ..planning.steps import Tune
from ..quant.formats import NumberFormat
from ..quant.linear import FloatLinear
from ..quant.matmul import product
from ..quant.weight import QuantizedWeight
from ..results import FITTED
from ..runtime.block import Block
from ..runtime.ranks import Ranks
from ..runtime.runner import Runner
from ..runtime.states import States

_HELD_OUT_SHARE, _MOST_HELD_OUT = 8, 12  # one batch in so many, and at most so many
_CHECKS = (0.85, 1.0)  # of the steps. Before that, the rate is so high that the loss says little.
_BETAS = (0.5, 0.95)


def held_out_batches(count: int) -> list[int]:
    """The fit leaves them out too, or they would speak for it."""
    return [count - 1 - batch for batch in spread(range(count), min(_MOST_HELD_OUT, count // _HELD_OUT_SHARE))]


class _TunedLinear(FloatLinear):
    """Autograd gives only the gradient of the weight, from which those of the codes and scales follow."""

    def __init__(
        self, fitted: QuantizedWeight, bias: Tensor | None, format: NumberFormat, device: torch.device
    ) -> None:
        codes = fitted.codes.to(device).float()
        super().__init__(torch.empty_like(codes), None if bias is None else bias.to(device))
        self.weight.requires_grad_()
        self._fitted, self._format = fitted, format
        self.unrounded, self.log_scale = codes, fitted.scale.to(device).log()

    def _by_group(self, values: Tensor) -> Tensor:
        return values.unflatten(1, (self.log_scale.shape[1], -1))

    def round(self) -> None:
        self.unrounded.clamp_(self._format.low - 0.49, self._format.high + 0.49)
        self._by_group(torch.round(self.unrounded, out=self.weight.data)).mul_(self.log_scale.exp()[..., None])

    def pass_gradient_on(self, ranks: Ranks) -> None:
        """Adam takes no notice of a constant factor, such as the scale that belongs in a code's gradient."""
        assert self.weight.grad is not None
        self.unrounded.grad, self.weight.grad = ranks.sum(self.weight.grad), None
        self.log_scale.grad = self._by_group(self.unrounded.grad * self.weight).sum(2)

    def result(self) -> QuantizedWeight:
        codes = self.unrounded.round().to(self._fitted.codes.dtype)
        return replace(self._fitted, codes=codes.cpu(), scale=self.log_scale.exp().cpu())


@dataclass(frozen=True, kw_only=True)
class Tuner:
    settings: Tune
    runner: Runner
    ranks: Ranks
    block: Block
    inputs: States  # of the quantized stream
    targets: States  # the float block's outputs
    sensitivity: Tensor  # of the model's output to each direction of the block's
    token_weights: Callable[[Tensor], Tensor]

    def tune(self) -> None:
        """The block keeps what does best on batches that are held out, which may be the fit that it came with."""
        held_out = held_out_batches(len(self.inputs))
        trained = [batch for batch in range(len(self.inputs)) if batch not in held_out]
        fewest = -int(
            self.ranks.max(torch.tensor([-len(trained) if held_out else 0]))
        )  # every rank takes as many steps
        if not (steps := self.settings.epochs * fewest):
            return
        module, linears = self._build()
        checks = {math.ceil(share * steps) for share in _CHECKS}
        best = self._held_out_loss(module, held_out)
        for step in self._descend(module, list(linears.values()), trained, steps):
            if step in checks and (loss := self._held_out_loss(module, held_out)) < best:
                best = loss
                for name, linear in linears.items():
                    self.block.projections[name].weight = linear.result()

    def _build(self) -> tuple[nn.Module, dict[str, _TunedLinear]]:
        """Without the rounding of inputs and of the cache, which has no gradient and adds only noise."""
        exact = {name: replace(each, input_scale=None) for name, each in self.block.projections.items()}
        module, linears = self.runner.build(replace(self.block, projections=exact, kv_scales=None)), {}
        for name, projection in exact.items():
            if projection.grid and projection.treatment == FITTED and isinstance(projection.weight, QuantizedWeight):
                bias, format = self.block.bias(name), projection.grid.format
                linears[name] = _TunedLinear(projection.weight, bias, format, self.runner.device)
                linears[name].round()
                module.set_submodule(name, linears[name])
        return module, linears

    def _loss(self, module: nn.Module, batch: int) -> Tensor:
        target = self.targets[batch]
        error = self.runner.run(module, self.block.index, self.inputs[batch], batch) - target
        error = error * self.token_weights(target)
        return (product(error, self.sensitivity) * error).sum()

    def _held_out_loss(self, module: nn.Module, batches: list[int]) -> float:
        return float(self.ranks.sum(torch.stack([self._loss(module, batch) for batch in batches]).sum()[None]))

    def _descend(self, module: nn.Module, linears: list[_TunedLinear], batches: list[int], steps: int) -> Iterator[int]:
        """Yields the number of steps taken. The fewer there are, the further a code has to go in each."""
        rate = min(self.settings.highest_rate, self.settings.rate / math.sqrt(steps))
        groups = [
            {"params": [linear.unrounded for linear in linears], "lr": rate},
            {"params": [linear.log_scale for linear in linears], "lr": self.settings.scale_rate},
        ]
        fused = self.runner.device.type in ("cpu", "cuda")  # which needs no copies of the weights
        optimizer = torch.optim.Adam(groups, betas=_BETAS, eps=1e-20, fused=fused)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
        chance = random.Random(self.settings.seed + self.block.index)
        order = [batch for _ in range(self.settings.epochs) for batch in chance.sample(batches, len(batches))]
        for step, batch in enumerate(order[:steps], 1):
            with torch.enable_grad():
                self._loss(module, batch).backward()
            for linear in linears:
                linear.pass_gradient_on(self.ranks)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            for linear in linears:
                linear.round()
            yield step
