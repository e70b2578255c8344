"""While fitting: choose the channel gains and the scale with which a linear's input is rounded."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..families import InputGroup
from ..planning import Plan
from ..quant.formats import NumberFormat
from ..quant.rounding import fake_quantize, fake_quantize_per_token
from ..runtime.block import Block
from ..runtime.ranks import Ranks
from ..runtime.states import States
from .observers import input_observer, set_input_scale
from .transforms import centred


@dataclass(frozen=True)
class InputRounding:
    format: NumberFormat | None = None
    gain: Tensor | None = None  # for each channel
    scale: float | None = None  # None for one per token

    def scaled(self, values: Tensor) -> Tensor:
        return values if self.gain is None else values * self.gain

    def rounded(self, values: Tensor) -> Tensor:
        if self.format is None:
            return values
        if self.scale is None:
            return fake_quantize_per_token(self.scaled(values))
        return fake_quantize(self.scaled(values), self.scale, self.format)

    def errors(self, ours: States, theirs: States, weights: list[Tensor]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Batch by batch: the rounded inputs, what they miss of the float model's, and the tokens' weights."""
        for values, wanted, weight in zip(ours, theirs, weights, strict=True):
            rounded = self.rounded(values)
            yield rounded, self.scaled(wanted) - rounded, weight


def choose_input_rounding(plan: Plan, block: Block, feed: InputGroup, *, inputs: States, ranks: Ranks) -> InputRounding:
    """The gains are folded into the block, and its readers get the scale. `inputs` are from before the gains."""
    format = plan.scheme.input_format
    if format is None or block.projections[feed.readers[0]].grid is None:
        return InputRounding()
    # Gains on rows go into their scales, which per-tensor fp8 lacks. On values, they would outdate a measured V scale.
    takes_gains = feed.through == "norm" or (feed.through == "rows" and not plan.grid.per_tensor)
    smooth = plan.method.smooth_inputs if takes_gains else None
    gain = torch.ones_like(inputs[0][0, 0])
    if smooth:
        peaks = ranks.max(torch.stack([values.abs().amax((0, 1)) for values in inputs]).amax(0))
        gain = centred(peaks**-smooth.strength)

    scale = None
    if measure := plan.method.measure_input_scales:
        observer = input_observer(measure, block, feed, format=format, device=gain.device)
        for values in inputs:
            observer.see(values * gain if smooth else values)
        scale, seen = observer.choose_scale(ranks, headroom=smooth.headroom if smooth else 1.0)
        set_input_scale(block, feed, scale, seen)
    if feed.takes_gains:
        block.rescale(feed, gain)
    return InputRounding(format, gain, scale)
