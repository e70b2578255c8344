"""The data-driven steps for one job: what happens to each layer between reading and writing it."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.windows import Samples, batched
from ..families import EMBEDDING, HEAD
from ..planning import Plan
from ..quant.matmul import product
from ..quant.solver import ridge_fit
from ..runtime.block import Layer
from ..runtime.ranks import Ranks
from ..runtime.runner import Runner, final_norm
from ..runtime.states import States, Store
from .fitting import Fitter
from .methods import method_for
from .moments import weighted_moments
from .observers import watching_inputs, watching_kv
from .transforms import balance_columns, head_rotation, random_rotation, rotate_residual, rotate_values

_HEAD_RIDGE = 0.01


class Calibration:
    def __init__(self, plan: Plan, samples: Samples, ranks: Ranks, device: torch.device, scratch: Path, memory: int):
        self._plan, self._ranks, self._runner = plan, ranks, Runner(plan.source, device)
        self._batches = batched(samples.sequences[ranks.rank :: ranks.size])
        self._method, store = method_for(plan), Store(scratch / "spilled", memory, device)
        self.streams = {name: States(store) for name in ("quantized", "float")[: 1 + plan.fits]}
        self._fitter: Fitter | None = None
        self._rotation: Tensor | None = None  # of the residual stream
        self._head_map: Tensor | None = None
        architecture = plan.source.architecture
        if plan.fits:
            streams = (self.streams["float"], self.streams["quantized"])
            self._fitter = Fitter(plan, self._method, self._runner, ranks, store, samples.tokens, *streams)
        if self._method.rotate and not architecture.family.post_norms:
            self._rotation = ranks.broadcast(random_rotation(architecture.hidden, plan.recipe.seed)).to(device)

    def embed(self) -> None:
        for hidden in map(self._runner.embedder(self._batches), self._batches):
            hidden = hidden if self._rotation is None else product(hidden, self._rotation)
            for states in self.streams.values():
                states.append(hidden)

    def process(self, layer: Layer) -> None:
        """Give the layer its codes and scales, and take the streams past it."""
        if self._fitter:
            self.transform(layer)
            self._fitter.fit(layer)
            return
        # Scales alone: one pass with the final weights, and without the rounding that is being measured.
        module, states = self._runner.build(layer), self.streams["quantized"]
        with ExitStack() as stack:
            stack.enter_context(watching_kv(self._plan, layer, module, self._ranks))
            stack.enter_context(watching_inputs(self._plan, layer, module, self._ranks))
            for i, hidden in enumerate(states):
                states[i] = self._runner.run(module, layer.index, hidden)

    def transform(self, layer: Layer) -> None:
        device, architecture = self._runner.device, layer.architecture
        for projection in layer.projections.values():
            projection.set_floats(projection.floats().to(device))
        if self._rotation is not None:
            rotate_residual(layer, self._rotation)
        if self._method.rotate:
            seed = self._plan.recipe.seed + 1 + layer.index
            rotate_values(layer, self._ranks.broadcast(head_rotation(architecture.head_dim, seed)).to(device))
        for feed in architecture.feeds if self._method.balance else ():
            balance_columns(layer, feed)

    def conclude(self) -> None:
        """Work out what the head must do: absorb the final norm's weight, undo the rotation, and correct the stream."""
        corrects = self._plan.fits and self._method.fit_head
        if self._rotation is None and not corrects:
            return
        source = self._plan.source
        gains = final_norm(source) + source.architecture.family.norm_offset
        self._head_map = torch.diag(gains) if self._rotation is None else self._rotation.cpu() * gains
        if corrects:
            pairs = (map(_normalized, pair) for pair in zip(*self.streams.values(), strict=True))
            batches = ((ours, theirs - ours, torch.ones_like(ours[..., :1])) for ours, theirs in pairs)
            correction = ridge_fit(*weighted_moments(batches, self._ranks), _HEAD_RIDGE, HEAD).cpu()
            self._head_map = self._head_map + correction.T @ self._head_map

    def row_map(self, table: str) -> Callable[[Tensor], Tensor] | None:
        """What becomes of the rows of the embedding or the head."""
        matrix = self._rotation if table == EMBEDDING else self._head_map
        return None if matrix is None else lambda rows: product(rows, matrix.cpu())

    def final_norm(self, weight: Tensor) -> Tensor:
        offset = self._plan.source.architecture.family.norm_offset
        return weight if self._head_map is None else torch.full_like(weight, 1 - offset)


def _normalized(hidden: Tensor) -> Tensor:
    return F.rms_norm(hidden, hidden.shape[-1:])
