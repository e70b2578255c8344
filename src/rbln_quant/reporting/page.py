"""The report: one HTML page with no scripts and nothing to fetch. The template escapes every value."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

from ..scheme import BITS, QuantizationConfig
from ..sizes import format_size
from .usage import compile_command, is_vllm, npu_of, serve_command

# KL in nats per token up to which a result gets each word. The page shows them, as they are only rules of thumb.
_KL_WORDS = (
    (0.05, "good", "Close to the reference"),
    (0.2, "fair", "A noticeable loss"),
    (math.inf, "poor", "A large loss"),
)


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b'<meta name="generator" content="rbln-quant">' in file.read(1024)


def verdict(manifest: dict[str, Any], evaluation: dict[str, Any] | None) -> tuple[str, str]:
    """A tone for the page, and one sentence."""
    if evaluation and evaluation["kl"] is not None:
        if not evaluation["passed"]:
            return "poor", f"Failed its gate: KL {evaluation['kl']:.4f} is above {evaluation['max_kl']}."
        tone, words = next((tone, words) for limit, tone, words in _KL_WORDS if evaluation["kl"] <= limit)
        return tone, f"{words}: KL {evaluation['kl']:.4f}, {evaluation['top1']:.1%} top-1 agreement."
    worst = max(record["error"] for record in manifest["layers"].values())
    if not worst:
        return "good", "The source's weights are kept exactly. Not yet compared with a reference."
    return "unknown", f"Rounded, with at most {worst:.2%} error in a projection. Not yet compared with a reference."


def _place(name: str) -> tuple[int, str]:
    """A module's layer, and its short name, which all of a layer's experts share."""
    found = re.search(r"\.(\d+)\.", name)
    return int(found[1]) if found else 0, "experts' " * (".experts." in name) + name.rpartition(".")[2]


def _error_map(layers: dict[str, Any]) -> dict[str, Any]:
    rows: dict[int, dict[str, Any]] = defaultdict(dict)
    for name, record in sorted(layers.items(), key=lambda item: item[1]["error"]):  # the worst expert comes last
        index, column = _place(name)
        rows[index][column] = record | {"name": name}
    columns = list(dict.fromkeys(_place(name)[1] for name in layers))
    return {"columns": columns, "rows": sorted(rows.items()), "worst": max(r["error"] for r in layers.values())}


def _range_charts(manifest: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """For each kind of scaled point, every layer's limit and observed peak on one logarithmic axis."""
    series: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for name, record in manifest["layers"].items():
        if "input" in record:
            series[f"{_place(name)[1]} input"].append(record["input"] | {"layer": _place(name)[0]})
    for name, ranges in manifest.get("kv_cache", {}).items():
        for x, record in ranges.items():
            series[f"{x.upper()} cache"].append(record | {"layer": _place(name)[0]})
    merged: dict[str, tuple[list[str], list[dict[str, Any]]]] = {}
    for title, points in series.items():  # linears that share an input share a chart
        merged.setdefault(repr(points), ([], points))[0].append(title)
    for titles, points in merged.values():
        values = [point[key] for point in points for key in ("limit", "peak") if point.get(key)]
        low, high = math.floor(math.log10(min(values)) - 0.05), math.ceil(math.log10(max(values)) + 0.01)
        heights = [{k: (math.log10(p[k]) - low) / (high - low) for k in ("limit", "peak") if p.get(k)} for p in points]
        ticks = [(f"{10.0**power:g}", (power - low) / (high - low)) for power in range(low, high + 1)]
        yield {"title": ", ".join(titles), "points": list(zip(points, heights, strict=True)), "ticks": ticks}


def render(name: str, manifest: dict[str, Any], evaluation: dict[str, Any] | None) -> str:
    import jinja2

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"size": format_size, "percent": "{:.2%}".format}
    scheme = QuantizationConfig.from_dict(manifest["quantization"])
    tone, sentence = verdict(manifest, evaluation)
    return environment.from_string((resources.files(__package__) / "page.html").read_text("utf-8")).render(
        name=name,
        manifest=manifest,
        scheme=scheme,
        evaluation=evaluation,
        tone=tone,
        verdict=sentence,
        unpacked=BITS[scheme.weights] < 8 and not is_vllm(manifest),
        errors=_error_map(manifest["layers"]),
        charts=list(_range_charts(manifest)),
        limits=[limit for limit, _, _ in _KL_WORDS],
        next_command=serve_command(name, native=True) if is_vllm(manifest) else compile_command(name, npu_of(manifest)),
    )
