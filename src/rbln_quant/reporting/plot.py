"""The geometry of the plot of size against KL, in the units of its SVG."""

import math
from collections.abc import Callable, Mapping

from ..results import Candidate

WIDTH, HEIGHT = 360, 250
LEFT, RIGHT, TOP, BOTTOM = 68, 344, 24, 206
_GAP = 15  # between two points, enough for their labels
_LOG_FROM = 20  # the ratio of the largest KL to the smallest


def _ticks(low: float, high: float) -> list[float]:
    """A few round numbers that enclose a range."""
    least = (high - low) / 4
    power = 10.0 ** math.floor(math.log10(least))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
    return [step * index for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _kl_axis(kls: list[float], ends: list[float]) -> tuple[list[float], Callable[[float], float], bool]:
    """The ticks, a KL's share of the height, and whether that is logarithmic."""
    if min(kls) > 0 and max(kls) > _LOG_FROM * min(kls):
        least = max(min(ends), min(kls) / 10)  # an interval may reach 0
        first, last = math.floor(math.log10(least)), math.ceil(math.log10(max(ends)))
        powers = [10.0**power for power in range(first, last + 1)]
        return powers, lambda kl: (math.log10(max(kl, powers[0])) - first) / (last - first), True
    margin = max((max(ends) - min(ends)) / 10, abs(max(ends)) / 100, 1e-9)
    ticks = _ticks(max(min(ends) - margin, 0), max(*ends, 0) + margin)
    return ticks, lambda kl: max(kl - ticks[0], 0) / (ticks[-1] - ticks[0]), False


def _spread(places: list[float]) -> list[float]:
    """Sorted places, with each crowd set side by side around its centre."""
    gap = min(_GAP, (RIGHT - LEFT) / (len(places) + 1))
    crowds: list[list[float]] = []

    def start(crowd: list[float]) -> float:
        width = gap * (len(crowd) - 1)
        return min(max(sum(crowd) / len(crowd) - width / 2, LEFT + gap / 2), RIGHT - width)

    for place in places:
        crowd = [place]
        while crowds and start(crowds[-1]) + gap * len(crowds[-1]) > start(crowd):
            crowd = crowds.pop() + crowd
        crowds.append(crowd)
    return [start(crowd) + gap * index for crowd in crowds for index in range(len(crowd))]


def size_against_kl(candidates: Mapping[str, Candidate]) -> dict[str, object] | None:
    """For candidates by their labels. None unless each has a KL."""
    ordered = sorted(candidates.items(), key=lambda item: item[1]["weights"])
    kls = [math.inf if each["kl"] is None else each["kl"] for _, each in ordered]
    intervals = [each["kl_interval"] or [kl, kl] for (_, each), kl in zip(ordered, kls, strict=True)]
    ends = [*kls, *(end for interval in intervals for end in interval)]
    if not all(map(math.isfinite, ends)):
        return None
    kl_ticks, share, logarithmic = _kl_axis(kls, ends)
    size_ticks = _ticks(0, max(1.05 * ordered[-1][1]["weights"], 4))

    def x(size: float) -> float:
        return LEFT + (RIGHT - LEFT) * size / size_ticks[-1]

    def y(kl: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * share(kl), 1)

    exact = [x(each["weights"]) for _, each in ordered]
    places = _spread(exact)
    points = [
        {
            "label": label,
            "candidate": each,
            "x": round(place, 1),
            "size": round(x(each["weights"]), 1),
            "y": y(kl),
            "low": y(low),
            "high": y(high),
        }
        for (label, each), place, kl, (low, high) in zip(ordered, places, kls, intervals, strict=True)
    ]
    unit, factor = next(pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 1)) if size_ticks[-1] >= pair[1])
    return {
        "box": {"width": WIDTH, "height": HEIGHT, "left": LEFT, "right": RIGHT, "top": TOP, "bottom": BOTTOM},
        "points": points,
        "kl_ticks": [(f"{tick:g}", y(tick)) for tick in kl_ticks],
        "size_ticks": [(f"{tick / factor:g}", round(x(tick), 1)) for tick in size_ticks],
        "unit": unit,
        "logarithmic": logarithmic,
        "moved": any(abs(a - b) > 1 for a, b in zip(exact, places, strict=True)),
    }
