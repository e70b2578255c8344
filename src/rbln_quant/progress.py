"""Status lines and progress. A terminal gets a bar on stderr, and anything else a log line now and then."""

import logging
import sys
import threading
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from time import monotonic
from typing import TypeVar

T = TypeVar("T")

log = logging.getLogger("rbln_quant")

_SHORT = 10  # seconds, below which a loop is not mentioned
_BETWEEN_LINES = 30


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(1, round(seconds))} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


@dataclass(eq=False)
class _Loop:
    label: str
    unit: str
    total: int | None
    started: float
    stepped: float  # when the last item was finished
    done: int = 0
    mentioned: bool = False

    def status(self, now: float) -> str:
        if self.total is None:
            return f"{self.label}: {self.unit} {self.done} is done"
        count = f"{self.label}: {self.done} of {self.total} {self.unit}s"
        if not self.done:
            return count
        pace = (self.stepped - self.started) / self.done
        left = pace * (self.total - self.done) - min(now - self.stepped, pace)
        return f"{count}, about {_duration(left)} left"


class _Running(threading.local):
    """Loops share one line and one rate, so nesting them adds no lines."""

    def __init__(self) -> None:
        self.loops: list[_Loop] = []  # outermost first
        self.next_line = 0.0

    def report(self, now: float) -> None:
        long = [loop for loop in self.loops if now - loop.started >= _SHORT and loop.done != loop.total]
        if not long or now < self.next_line:
            return
        log.info("%s.", ". ".join(loop.status(now) for loop in long))
        self.next_line = now + _BETWEEN_LINES
        for loop in long:
            loop.mentioned = True


_running = _Running()


def _logged(items: Iterable[T], label: str, unit: str) -> Iterator[T]:
    now, running = monotonic(), _running.loops
    loop = _Loop(label, unit, total=len(items) if isinstance(items, Sized) else None, started=now, stepped=now)
    running.append(loop)
    try:
        for item in items:
            yield item
            loop.done += 1
            loop.stepped = monotonic()
            _running.report(loop.stepped)
    finally:
        running.remove(loop)
    if loop.mentioned and not running:
        log.info("%s: done in %s.", label, _duration(loop.stepped - loop.started))


def track(items: Iterable[T], label: str, *, unit: str = "layer", show: bool = True) -> Iterable[T]:
    """The same items. Nothing is shown unless the logger takes INFO, as it does on the command line."""
    if not show or not log.isEnabledFor(logging.INFO):
        return items
    if not (sys.stderr and sys.stderr.isatty()):
        return _logged(items, label, unit)

    from tqdm import tqdm

    layout = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} {unit}s, {remaining} left"
    return tqdm(items, label, unit=unit, bar_format=layout, leave=False)
