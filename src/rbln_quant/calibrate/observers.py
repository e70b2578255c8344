"""From the values that pass a point in the model to one static scale."""

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from ..errors import RblnQuantError
from ..families import InputGroup
from ..planning.steps import MeasureCacheScales, MeasureInputScales
from ..quant.formats import FP8, NumberFormat
from ..quant.rounding import fake_quantize_plain
from ..results import Range, significant
from ..runtime.block import Block
from ..runtime.ranks import Ranks
from ..runtime.runner import watching_input
from .kv_cache import attention_harm, mean_harm, watching_attention

PERCENTILE = 0.99999

# Magnitudes are counted by the upper bits of their float32 form: 32 bins to an octave, whatever the range.
_SHIFT = 18
_BINS, _NOT_FINITE_BINS = 255 << (23 - _SHIFT), 1 << (23 - _SHIFT)
_HARM_STRIDE = 4  # of the batches
_MINMAX_STRIDE = 61  # min-max needs the counts only for the manifest, so a sample will do


class Observer:
    def __init__(self, name: str, format: NumberFormat, method: str, device: torch.device | None = None) -> None:
        self._name = name
        self._format = format
        self._method = method
        self._peak = torch.zeros(1, device=device)
        self._counts = torch.zeros(_BINS + _NOT_FINITE_BINS, dtype=torch.int64, device=device)

    def see(self, values: Tensor) -> None:
        peak = torch.maximum(values.amax(), -values.amin())
        self._peak = torch.maximum(self._peak, peak.nan_to_num(torch.inf, torch.inf))
        sample = values.reshape(-1)[:: _MINMAX_STRIDE if self._method == "minmax" else 1]
        bins = sample.abs().view(torch.int32) >> _SHIFT
        if bins.is_cpu:
            self._counts += torch.bincount(bins, minlength=len(self._counts))
        else:  # where bincount would wait for the device, to learn its result's size
            self._counts.index_add_(0, bins, self._counts.new_ones(1).expand(len(bins)))

    def choose_scale(self, ranks: Ranks, *, headroom: float = 1.0, power_of_two: bool = False) -> tuple[float, Range]:
        """The scale, and what the manifest records of it: the peak seen, and the share of values that round to 0."""
        peak, counts = float(ranks.max(self._peak)), ranks.sum(self._counts)[1:_BINS].cpu().double()
        if not 0 < peak < torch.inf:
            found = "non-finite" if peak else "all zero or never observed"
            raise RblnQuantError(
                f"The values at {self._name} were {found} during calibration, so no scale can be set. "
                "Check that layer's weights and the data."
            )
        sizes = ((torch.arange(1, _BINS, dtype=torch.int32) << _SHIFT) + (1 << _SHIFT - 1)).view(torch.float32)
        sizes, counts = sizes[counts > 0].clamp(max=peak), counts[counts > 0]
        top, limit = self._format.high, peak
        if self._method == "percentile":
            limit = float(sizes[torch.searchsorted(counts.cumsum(0), PERCENTILE * counts.sum())])
        elif self._method == "mse":
            limits = peak * torch.logspace(0, -8, 65, base=2)[:, None]
            errors = (fake_quantize_plain(sizes, limits / top, self._format) - sizes).double().square() @ counts
            limit = float(limits[errors.argmin()])
        scale = float(torch.tensor(limit * self._format.headroom * headroom / top))
        if power_of_two:
            scale = 2.0 ** math.ceil(math.log2(scale))
        lost = counts[fake_quantize_plain(sizes, scale, self._format) == 0].sum() / counts.sum().clamp(min=1)
        return scale, Range(peak=significant(peak), limit=significant(scale * top), zeroed=round(float(lost), 4))


def input_observer(
    step: MeasureInputScales, block: Block, feed: InputGroup, *, format: NumberFormat, device: torch.device
) -> Observer:
    return Observer(f"the input of {block.full_name(feed.readers[0])}", format, step.observer, device)


def set_input_scale(block: Block, feed: InputGroup, scale: float, seen: Range) -> None:
    for name in feed.readers:
        block.projections[name].input_scale = scale
        block.projections[name].input_range = seen


@contextmanager
def measuring_inputs(
    step: MeasureInputScales,
    block: Block,
    module: nn.Module,
    *,
    format: NumberFormat,
    device: torch.device,
    ranks: Ranks,
) -> Iterator[None]:
    """Set the block's input scales from what passes through `module` meanwhile."""
    observers = {
        feed: input_observer(step, block, feed, format=format, device=device)
        for feed in block.spec.feeds
        if block.projections[feed.readers[0]].grid
    }
    with ExitStack() as stack:
        for feed, observer in observers.items():
            stack.enter_context(watching_input(module.get_submodule(feed.readers[0]), observer.see))
        yield
    for feed, observer in observers.items():
        set_input_scale(block, feed, *observer.choose_scale(ranks))


@contextmanager
def measuring_cache(
    step: MeasureCacheScales, block: Block, module: nn.Module, *, device: torch.device, ranks: Ranks
) -> Iterator[None]:
    """Likewise for the K and V scales. Keys are seen as the cache gets them: after their norm and RoPE."""
    if block.spec.attention is None:
        yield
        return
    place = block.full_name(block.spec.attention.module)
    keys = Observer(f"the keys of {place}", FP8, step.observer, device)
    values = Observer(f"the values of {place}", FP8, step.observer, device)
    harm, seen = list[Tensor](), itertools.count()

    def watch(query: Tensor, key: Tensor, value: Tensor, scaling: float) -> None:
        keys.see(key)
        values.see(value)
        if next(seen) % _HARM_STRIDE == 0:
            harm.append(attention_harm(query[:1], key[:1], scaling))

    with watching_attention(module.get_submodule(block.spec.attention.module), watch):
        yield
    k_scale, block.kv_ranges["k"] = keys.choose_scale(ranks, power_of_two=step.align_keys)
    v_scale, block.kv_ranges["v"] = values.choose_scale(ranks)
    block.kv_scales = (k_scale, v_scale)
    block.kv_ranges["k"]["attention"] = mean_harm(harm)
