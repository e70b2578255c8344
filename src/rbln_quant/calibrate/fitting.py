"""Fit a layer's codes so that the quantized model follows the float one.

Two streams of hidden states pass through the model: the float model's, and that of the model quantized so far. Each
linear is solved for the float model's output given the quantized model's input, so it also undoes earlier error.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..families import ATTENTION, Branch, Feed, layer_prefix
from ..planning import Plan
from ..quant.linear import frozen
from ..quant.matmul import product
from ..quant.rounding import TORCH_DTYPE, fake_quantize, fake_quantize_per_token, scale_for
from ..quant.solver import Solver, ridge_fit
from ..quant.weight import QuantizedWeight
from ..runtime.block import Layer, significant
from ..runtime.ranks import Ranks
from ..runtime.runner import Runner, linear_module
from ..runtime.states import States, Store
from .methods import REFERENCE_TOKENS, Method
from .moments import weighted_moments
from .observers import input_observer, set_input_scale, watching_kv
from .transforms import centred

_MASSIVE = 4  # a token counts for less once its energy is this many times its sequence's median
_ALIGN_STEPS, _ALIGN_STRIDE = 8, 4  # gains tried within an octave, on every fourth token


@contextmanager
def _without(module: nn.Module, name: str) -> Iterator[None]:
    """Take a branch's last linear out, so that the branch returns that linear's input."""
    linear = module.get_submodule(name)
    module.set_submodule(name, nn.Identity())
    try:
        yield
    finally:
        module.set_submodule(name, linear)


@dataclass(frozen=True)
class Fitter:
    plan: Plan
    method: Method
    runner: Runner
    ranks: Ranks
    store: Store
    tokens: int  # over all ranks
    floats: States
    quantized: States

    def fit(self, layer: Layer) -> None:
        """The module starts in float, and each linear is replaced once the float stream has passed it."""
        module = self.runner.build(layer)
        for branch in layer.architecture.branches:
            self._fit_entry(layer, module, branch.entry)
            targets, weights = self._advance_floats(layer, module, branch)
            self._install(layer, module, branch.entry)
            with watching_kv(self.plan, layer, module, self.ranks, branch.module == ATTENTION):
                inputs = States(self.store, (self._inner(layer, module, branch, h) for h in self.quantized))
            gain, rounded = self._settle_input(layer, branch.exit, inputs.__iter__)
            batches = zip(map(rounded, inputs), targets, weights, strict=True)
            self._solve(layer, branch.exit, *weighted_moments(batches, self.ranks), outputs=True)
            writer = linear_module(layer, branch.writer, self.plan.scheme.dynamic).to(self.runner.device)
            for i, (hidden, inner) in enumerate(zip(self.quantized, inputs, strict=True)):
                self.quantized[i] = hidden + self._after(
                    module, branch, writer(inner if gain is None else inner * gain)
                )
            inputs.clear()
            targets.clear()

    def _inner(self, layer: Layer, module: nn.Module, branch: Branch, hidden: Tensor) -> Tensor:
        """The input of the branch's last linear."""
        block, x = module.get_submodule(branch.module), module.get_submodule(branch.entry.source)(hidden)
        with _without(module, branch.writer):
            if branch.module == ATTENTION:
                return block(hidden_states=x, **self.runner.arguments(layer.index, hidden))[0]
            return block(x)

    def _after(self, module: nn.Module, branch: Branch, output: Tensor) -> Tensor:
        return module.get_submodule(branch.post_norm)(output) if branch.post_norm else output

    def _token_weights(self, hidden: Tensor) -> Tensor:
        """[B, T, 1], the square root of each token's weight. A few massive tokens would otherwise decide every fit."""
        energy = hidden.square().sum(-1, keepdim=True) + 1e-30
        share = (_MASSIVE * energy.median(1, keepdim=True).values / energy).clamp(max=1).sqrt()
        return share if self.method.temper else torch.ones_like(share)

    def _fit_entry(self, layer: Layer, module: nn.Module, feed: Feed) -> None:
        norm = module.get_submodule(feed.source)
        gain, rounded = self._settle_input(layer, feed, lambda: map(norm, self.quantized))
        batches = (
            (x := rounded(norm(ours)), norm(theirs) * (1 if gain is None else gain) - x, self._token_weights(ours))
            for ours, theirs in zip(self.quantized, self.floats, strict=True)
        )
        self._solve(layer, feed, *weighted_moments(batches, self.ranks), outputs=False)

    def _advance_floats(self, layer: Layer, module: nn.Module, branch: Branch) -> tuple[States, list[Tensor]]:
        """Take the float stream through the branch. Returns what the last linear should output, less its bias."""
        writer, targets, weights = module.get_submodule(branch.writer), States(self.store), []
        bias = layer.vectors.get(f"{branch.writer}.bias")
        for i, (hidden, ours) in enumerate(zip(self.floats, self.quantized, strict=True)):
            output = writer(self._inner(layer, module, branch, hidden))
            self.floats[i] = after = hidden + self._after(module, branch, output)
            target = output if branch.post_norm else after - ours  # the residual stream's error included
            targets.append(target if bias is None else target - bias.to(target.device))
            weights.append(self._token_weights(after))
        return targets, weights

    def _install(self, layer: Layer, module: nn.Module, feed: Feed) -> None:
        module.get_submodule(feed.source).weight = frozen(layer.vectors[f"{feed.source}.weight"])
        for name in feed.readers:
            module.set_submodule(name, linear_module(layer, name, self.plan.scheme.dynamic))
        module.to(self.runner.device)

    def _settle_input(
        self, layer: Layer, feed: Feed, inputs: Callable[[], Iterable[Tensor]]
    ) -> tuple[Tensor | None, Callable[[Tensor], Tensor]]:
        """Choose the input's channel gains and scale. Returns the gains, and a map from input to rounded input."""
        scheme, method = self.plan.scheme, self.method
        if scheme.activations == "fp16":
            return None, lambda x: x
        # Gains go into the feeding rows' scales, which per-tensor fp8 lacks, and would outdate a measured V scale.
        free = feed.from_norm or not (self.plan.grid.per_tensor or feed.source.startswith(ATTENTION))
        gain = torch.ones(layer.projections[feed.readers[0]].shape[1], device=self.runner.device)
        if free and method.smooth:
            peaks = self.ranks.max(torch.stack([x.abs().amax((0, 1)) for x in inputs()]).amax(0))
            gain = centred(peaks**-method.smooth)
        scale = None
        if scheme.static_activations:
            observer = input_observer(self.plan, layer, feed)
            for x in inputs():
                observer.see(x * gain if method.smooth else x)
            scale, seen = observer.settle(self.ranks, method.spare if free and method.smooth else 1.0)
            set_input_scale(layer, feed, scale, seen)
            if free and method.align:
                gain = gain * self._aligned(inputs(), gain / scale)
        layer.rescale(feed, gain)
        if scale is None:
            return gain, lambda x: fake_quantize_per_token(x * gain)
        return gain, lambda x: fake_quantize(x * gain, scale, scheme.activations)

    def _aligned(self, inputs: Iterable[Tensor], to_codes: Tensor) -> Tensor:
        """fp8 is twice as fine just below a power of two as just above, which matters for near-constant channels."""
        gains, errors = torch.logspace(0, 1 / _ALIGN_STEPS - 1, _ALIGN_STEPS, base=2).to(to_codes.device), []
        for x in inputs:
            sample = x.flatten(0, 1)[1::_ALIGN_STRIDE] * to_codes
            errors.append(
                torch.stack([fake_quantize(sample, 1 / gain, "fp8").sub_(sample).square_().sum(0) for gain in gains])
            )
        return gains[self.ranks.sum(torch.stack(errors).sum(0)).argmin(0)]

    def _solve(self, layer: Layer, feed: Feed, hessian: Tensor, cross: Tensor, outputs: bool) -> None:
        """`cross` pairs the inputs with wanted outputs if `outputs`, and otherwise with the inputs' own error."""
        method, grid, name = self.method, self.plan.grid, layer_prefix(layer.index) + feed.readers[0]
        readers = [layer.projections[reader] for reader in feed.readers]
        heights = [reader.shape[0] for reader in readers]
        target = weight = torch.cat([reader.floats() for reader in readers])
        if method.ridges:
            missing = cross - product(weight, hessian) if outputs else product(weight, cross.T)
            scarcity = REFERENCE_TOKENS * layer.architecture.hidden / self.tokens
            target = weight + ridge_fit(hessian, missing, method.ridges[outputs] * scarcity**0.5, name)

        solver = Solver.prepare(hessian, grid.dtype, method.damping, name)
        for reader, rows in zip(readers, target.split(heights), strict=True):
            fixed = float(self.ranks.max(scale_for(rows.abs().max(), grid.dtype))) if grid.per_tensor else None
            parts = solver.solve(rows[self.ranks.share(len(rows))], method.trials, method.passes, fixed)
            codes, scale = (self.ranks.join(part, len(rows)) for part in parts)
            reader.hold(QuantizedWeight(codes.to("cpu", TORCH_DTYPE[grid.dtype]).contiguous(), scale.cpu()))
            reader.record |= _solved(solver, method, hessian, rows, codes * scale)


def _solved(solver: Solver, method: Method, hessian: Tensor, target: Tensor, result: Tensor) -> dict[str, Any]:
    """The manifest's record of a solve: the rounding's relative error in the output, on the calibration data."""
    error, norm = (float((product(w, hessian) * w).sum().clamp(min=0)) for w in (result - target, target))
    record = {"error": significant((error / norm) ** 0.5) if norm else 0.0}
    return record | ({"damping": solver.damping} if solver.damping > method.damping else {})
