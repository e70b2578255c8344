"""From the values that pass a point in the model to one static scale."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import RblnQuantError
from ..families import ATTENTION, Feed, layer_prefix
from ..planning import Plan
from ..quant.rounding import fake_quantize_plain
from ..runtime.block import Layer, significant
from ..runtime.ranks import Ranks
from ..scheme import CODE_RANGE

# docs/benchmarks.md has the measurements behind these. fp8 is a floating format, so its headroom is nearly free.
DEFAULT_OBSERVER = {"fp8": "minmax", "int8": "mse"}
HEADROOM = {"fp8": 1.5, "int8": 1.05}
PERCENTILE = 0.99999

# Magnitudes are counted by the upper bits of their float32 form: 32 bins to an octave, whatever the range.
_SHIFT = 18
_BINS = 255 << (23 - _SHIFT)
_MINMAX_STRIDE = 61  # min-max needs the counts only for the manifest, so a sample will do


class Observer:
    def __init__(self, name: str, dtype: str, method: str | None) -> None:
        self._name, self._dtype, self._method = name, dtype, method or DEFAULT_OBSERVER[dtype]
        self._peak, self._counts = torch.zeros(1), torch.zeros(_BINS, dtype=torch.int64)

    def see(self, values: Tensor) -> None:
        peak = torch.maximum(values.amax(), -values.amin()).cpu()
        self._peak = torch.maximum(self._peak, peak.nan_to_num(torch.inf, torch.inf))
        sample = values.reshape(-1)[:: _MINMAX_STRIDE if self._method == "minmax" else 1]
        self._counts += torch.bincount(sample.abs().view(torch.int32) >> _SHIFT, minlength=_BINS)[:_BINS].cpu()

    def settle(self, ranks: Ranks, spare: float = 1.0) -> tuple[float, dict[str, Any]]:
        """The scale, and what the manifest records of it: the peak seen, and the share of values that round to 0."""
        peak, counts = float(ranks.max(self._peak)), ranks.sum(self._counts)[1:].double()
        if not 0 < peak < torch.inf:
            found = "non-finite" if peak else "all zero or never observed"
            raise RblnQuantError(
                f"The values at {self._name} were {found} during calibration, so no scale can be set. "
                "Check that layer's weights and the data."
            )
        sizes = ((torch.arange(1, _BINS, dtype=torch.int32) << _SHIFT) + (1 << _SHIFT - 1)).view(torch.float32)
        sizes, counts = sizes[counts > 0].clamp(max=peak), counts[counts > 0]
        top, limit = CODE_RANGE[self._dtype][1], peak
        if self._method == "percentile":
            limit = float(sizes[torch.searchsorted(counts.cumsum(0), PERCENTILE * counts.sum())])
        elif self._method == "mse":
            limits = peak * torch.logspace(0, -8, 65, base=2)[:, None]
            errors = (fake_quantize_plain(sizes, limits / top, self._dtype) - sizes).double().square() @ counts
            limit = float(limits[errors.argmin()])
        scale = float(torch.tensor(limit * HEADROOM[self._dtype] * spare / top))
        lost = counts[fake_quantize_plain(sizes, scale, self._dtype) == 0].sum() / counts.sum().clamp(min=1)
        return scale, {"peak": significant(peak), "limit": significant(scale * top), "zeroed": round(float(lost), 4)}


@contextmanager
def watching_inputs(plan: Plan, layer: Layer, module: nn.Module, ranks: Ranks) -> Iterator[None]:
    """Set the layer's input scales from what passes through `module` meanwhile, if the plan measures them."""
    watched = []
    for feed in layer.architecture.feeds * plan.measures_inputs:
        observer = input_observer(plan, layer, feed)
        first = module.get_submodule(feed.readers[0])
        watched.append((feed, observer, first.register_forward_pre_hook(lambda _, x, see=observer.see: see(x[0]))))
    yield
    for feed, observer, hook in watched:
        hook.remove()
        set_input_scale(layer, feed, *observer.settle(ranks))


def input_observer(plan: Plan, layer: Layer, feed: Feed) -> Observer:
    name = f"the input of {layer_prefix(layer.index)}{feed.readers[0]}"
    return Observer(name, plan.scheme.activations, plan.recipe.observer)


def set_input_scale(layer: Layer, feed: Feed, scale: float, seen: dict[str, Any]) -> None:
    for name in feed.readers:
        layer.projections[name].input_scale, layer.projections[name].record["input"] = scale, seen


@contextmanager
def watching_kv(plan: Plan, layer: Layer, module: nn.Module, ranks: Ranks, attends: bool = True) -> Iterator[None]:
    """Likewise for the K and V scales. Keys are seen as the cache gets them: after their norm and RoPE."""
    if not (plan.measures_kv and attends):
        yield
        return
    place = layer_prefix(layer.index) + ATTENTION
    observers = [Observer(f"the {name} of {place}", "fp8", plan.recipe.observer) for name in ("keys", "values")]
    attention: Any = module.get_submodule(ATTENTION)

    def watch(keys: Tensor, values: Tensor) -> None:
        observers[0].see(keys)
        observers[1].see(values)

    attention.watch_kv = watch
    yield
    del attention.watch_kv
    scales, records = zip(*(observer.settle(ranks) for observer in observers), strict=True)
    layer.kv_scales, layer.kv_record = list(scales), dict(zip("kv", records, strict=True))
