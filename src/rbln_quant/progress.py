"""Progress bars and status lines. Both go to stderr; bars appear only on a terminal."""

import logging
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")

log = logging.getLogger("rbln_quant")


def track(items: Iterable[T], label: str, *, unit: str = "layer", show: bool = True) -> Iterable[T]:
    from tqdm import tqdm

    layout = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} {unit}s, {remaining} left"
    return tqdm(items, label, unit=unit, bar_format=layout, leave=False, disable=None if show else True)
