"""The page's charts: errors and ranges by layer, and size against KL in the units of its SVG."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from ..results import Candidate, Manifest, ProjectionRecord, Range


def _place(name: str) -> tuple[int, str]:
    """A module's layer, and its short name, which all of a layer's experts share."""
    found = re.search(r"\.(\d+)\.", name)
    short_name = name.rpartition(".")[2]
    if len(re.findall(r"\.\d+(?=\.)", name)) > 1:  # numbered within its layer
        short_name = f"experts' {short_name}"
    return int(found[1]) if found else 0, short_name


def error_map(layers: dict[str, ProjectionRecord]) -> dict[str, object]:
    rows: dict[int, dict[str, object]] = defaultdict(dict)
    for name, record in sorted(layers.items(), key=lambda item: item[1]["error"]):  # the worst expert comes last
        index, column = _place(name)
        rows[index][column] = {**record, "name": name}
    columns = list(dict.fromkeys(_place(name)[1] for name in layers))
    return {"columns": columns, "rows": sorted(rows.items()), "worst": max(r["error"] for r in layers.values())}


def _range_chart(titles: list[str], ranges: list[tuple[int, Range]]) -> dict[str, object]:
    """Every layer's limit and observed peak on one logarithmic axis."""
    logs = []
    for _, seen in ranges:
        values = {"limit": seen["limit"], "peak": seen.get("peak")}
        logs.append({key: math.log10(value) for key, value in values.items() if value})
    low = math.floor(min(min(point.values()) for point in logs) - 0.05)
    high = math.ceil(max(max(point.values()) for point in logs) + 0.01)
    points = [
        ({**seen, "layer": layer}, {key: (log - low) / (high - low) for key, log in point.items()})
        for (layer, seen), point in zip(ranges, logs, strict=True)
    ]
    ticks = [(f"{10.0**power:g}", (power - low) / (high - low)) for power in range(low, high + 1)]
    return {"title": ", ".join(titles), "points": points, "ticks": ticks}


def range_charts(manifest: Manifest) -> Iterator[dict[str, object]]:
    """A chart for each kind of scaled point. Linears that share an input share a chart."""
    series: dict[str, list[tuple[int, Range]]] = defaultdict(list)
    for name, record in manifest["layers"].items():
        if "input" in record:
            layer, short_name = _place(name)
            series[f"{short_name} input"].append((layer, record["input"]))
    for name, ranges in manifest.get("kv_cache", {}).items():
        for cached, seen in ranges.items():
            series[f"{cached.upper()} cache"].append((_place(name)[0], seen))
    titles = defaultdict(list)
    for title, points in series.items():
        titles[repr(points)].append(title)
    for shared in titles.values():
        yield _range_chart(shared, series[shared[0]])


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
