"""The report: one HTML page with no scripts and nothing to fetch. The template escapes every value."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from ..formats.manifest import target_of
from ..results import Evaluation, Manifest, ProjectionRecord, Range
from ..scheme import BITS, QuantizationConfig
from ..sizes import format_size
from .summaries import error_references, gate_failure
from .usage import next_command

# KL in nats per token up to which a result gets each word. The page shows them, as they are only rules of thumb.
_KL_WORDS = (
    (0.05, "good", "Close to the reference"),
    (0.2, "fair", "A noticeable loss"),
    (math.inf, "poor", "A large loss"),
)
_COSINE_LIMITS = (0.99, 0.95, -math.inf)  # from which an embedding model gets those words


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b'<meta name="generator" content="rbln-quant">' in file.read(1024)


def verdict(manifest: Manifest, evaluation: Evaluation | None) -> tuple[str, str]:
    """A tone for the page, and one sentence."""
    if evaluation and not evaluation["passed"]:
        return "poor", f"Failed its gate: {gate_failure(evaluation)}."
    if evaluation and (cosine := evaluation.get("cosine")) is not None:
        _, tone, words = next(entry for least, entry in zip(_COSINE_LIMITS, _KL_WORDS, strict=True) if cosine >= least)
        return tone, f"{words}: cosine {cosine:.4f} to its embeddings."
    if evaluation and evaluation["kl"] is not None:
        tone, words = next((tone, words) for limit, tone, words in _KL_WORDS if evaluation["kl"] <= limit)
        return tone, f"{words}: KL {evaluation['kl']:.4f}, {evaluation['top1']:.1%} top-1 agreement."
    if any(note.startswith(("Implausible", "Warning")) for note in manifest["notes"]):
        return "poor", "Suspect: see the notes. Not yet compared with a reference."
    worst = max(record["error"] for record in manifest["layers"].values())
    if not worst:
        return "good", "The source's weights are kept exactly. Not yet compared with a reference."
    return "unknown", f"Rounded, with at most {worst:.2%} error in a projection. Not yet compared with a reference."


def _place(name: str) -> tuple[int, str]:
    """A module's layer, and its short name, which all of a layer's experts share."""
    found = re.search(r"\.(\d+)\.", name)
    short_name = name.rpartition(".")[2]
    if ".experts." in name:
        short_name = f"experts' {short_name}"
    return int(found[1]) if found else 0, short_name


def _error_map(layers: dict[str, ProjectionRecord]) -> dict[str, object]:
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


def _range_charts(manifest: Manifest) -> Iterator[dict[str, object]]:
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


def render(name: str, manifest: Manifest, evaluation: Evaluation | None) -> str:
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
        unpacked=BITS[scheme.weights] < 8 and not target_of(manifest).packs_integers,
        errors=_error_map(manifest["layers"]),
        error_references=error_references(manifest),
        charts=list(_range_charts(manifest)),
        limits=[limit for limit, _, _ in _KL_WORDS],
        cosine_limits=_COSINE_LIMITS,
        next_command=next_command(name, manifest),
    )
