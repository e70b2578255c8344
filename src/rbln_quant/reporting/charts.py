"""The manifest's errors and ranges, laid out by layer for the page."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator

from ..results import Manifest, ProjectionRecord, Range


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
