"""Keep weight scales normal in float16 once an input scale is folded into them, in case the NPU holds them so.

fp8 is a floating format, so a power of two can move between codes and their scale at the cost of the smallest codes
alone. Integers leave no such choice.
"""

import math

import torch

from ..families import Feed
from ..quant.formats import FP8
from ..quant.rounding import to_codes
from ..quant.weight import QuantizedWeight, widen
from ..results import CARRIED, significant
from ..runtime.block import Block

SMALLEST_NORMAL = 2.0**-14
_MOST_FOR_WEIGHTS = 2.0**9  # a row's peak is then still near 1, six octaves above fp8's own subnormals
_MOST_FOR_INPUTS = 2.0**6  # inputs have outliers, so less of their range is free


def keep_scales_normal(block: Block, feed: Feed) -> None:
    """Call before the feed's measured input scale is folded. Codes that were carried over stay as they are."""
    readers = [block.projections[name] for name in feed.readers]
    input_scale = readers[0].input_scale
    if readers[0].grid is None or not readers[0].grid.format.is_float or input_scale is None:
        return
    shortfall = 1.0
    for reader in readers:
        assert isinstance(reader.weight, QuantizedWeight)
        codes, scale = reader.weight.codes, reader.weight.scale
        missing = torch.exp2(torch.log2(SMALLEST_NORMAL / (scale * input_scale)).ceil()).clamp(min=1)
        shift = missing.clamp(max=1 if reader.treatment == CARRIED else _MOST_FOR_WEIGHTS)
        if shift.max() > 1:
            reader.weight = QuantizedWeight(to_codes(widen(codes) / shift, FP8), scale * shift)
        in_use = (widen(codes) != 0).any(1, keepdim=True)
        shortfall = max(shortfall, float((missing / shift).where(in_use, 1).max()))
    if shortfall == 1 or math.isnan(shortfall):
        return
    for reader in readers:
        reader.input_scale = input_scale * min(shortfall, _MOST_FOR_INPUTS)
        if reader.input_range:
            reader.input_range["limit"] = significant(reader.input_scale * FP8.high)
