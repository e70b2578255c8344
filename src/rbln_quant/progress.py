"""Status lines and progress. A terminal gets a bar on stderr, and anything else a log line now and then."""

import io
import logging
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

T = TypeVar("T")

log = logging.getLogger("rbln_quant")

_BETWEEN_LINES = 30  # seconds, and before the first


class _LogLines(io.StringIO):
    def write(self, text: str) -> int:
        if line := text.strip():
            log.info("%s", line)
        return len(text)


def track(items: Iterable[T], label: str, *, unit: str = "layer", show: bool = True) -> Iterable[T]:
    """The same items. Nothing is shown unless the logger takes INFO, as it does on the command line."""
    if not show or not log.isEnabledFor(logging.INFO):
        return items
    from tqdm import tqdm

    if sys.stderr and sys.stderr.isatty():
        layout = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} {unit}s, {remaining} left"
        return tqdm(items, label, unit=unit, bar_format=layout, leave=False)
    layout = "{desc}: {n_fmt} of {total_fmt} {unit}s, about {remaining} left."
    rates: dict[str, Any] = {"delay": _BETWEEN_LINES, "mininterval": _BETWEEN_LINES, "miniters": 1, "position": 0}
    return tqdm(items, label, unit=unit, bar_format=layout, leave=False, file=_LogLines(), **rates)
