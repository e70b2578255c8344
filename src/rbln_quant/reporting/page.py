"""The report: one HTML page with no scripts and nothing to fetch. The template escapes every value."""

import math
from dataclasses import dataclass
from functools import cache
from importlib import resources
from pathlib import Path
from string import ascii_uppercase
from typing import TYPE_CHECKING

from ..families import Architecture
from ..notes import Note
from ..output.checksums import is_signed, signed
from ..output.manifest import grid_of, target_of
from ..quant.formats import INT4
from ..results import COSINE_LIMITS, KL_LIMITS, Comparison, Evaluation, Manifest, Verified
from ..sizes import format_size
from ..targets.scheme import QuantizationConfig
from . import history
from .charts import error_map, range_charts, size_against_kl
from .comparing import beaten_by, choice
from .hardware import Fit, speed_words, unverified
from .summaries import answer_rows, error_references, gates_of, worst_kind
from .usage import argument, command, next_commands
from .verdict import Verdict

if TYPE_CHECKING:
    from jinja2 import Template

_COSTLIEST = 5


@dataclass(frozen=True, kw_only=True)
class Page:
    """All of it may leave the machine."""

    name: str
    manifest: Manifest
    architecture: Architecture | None
    evaluation: Evaluation | None
    verdict: Verdict
    fits: list[Fit]
    notes: list[Note]  # on the saved results
    is_against_original: bool
    comparison: Comparison | None
    verification: Verified | None
    candidate: str | None  # this folder's name in the comparison


def is_report(path: Path) -> bool:
    """One of ours, unedited. Those of earlier releases have no signature to tell that by."""
    with path.open("rb") as file:
        return b'<meta name="generator" content="rbln-quant">' in file.read(1024) or is_signed(path)


def _figure(value: float, digits: int = 4) -> str:
    """With that many significant digits, and without an exponent."""
    if not value or not math.isfinite(value):
        return f"{value:g}"
    return f"{value:.{min(max(digits - 1 - math.floor(math.log10(abs(value))), 0), 7)}f}"


def _token(text: str) -> str:
    """With its white space to be seen."""
    return "part of a character" if not text or "\N{REPLACEMENT CHARACTER}" in text else repr(text)


def _costliest_layers(evaluation: Evaluation | None) -> list[dict[str, float]]:
    """Those across which the hidden state's error grows most."""
    layers = evaluation["layers"] if evaluation else []
    before = [0.0, *(layer["error"] for layer in layers)]
    steps = [
        {"layer": layer["layer"], "before": error, "after": layer["error"], "growth": layer["error"] - error}
        for layer, error in zip(layers, before, strict=False)
        if layer["error"] > error
    ]
    return sorted(steps, key=lambda step: -step["growth"])[:_COSTLIEST]


def _labels(comparison: Comparison | None) -> dict[str, str]:
    names = [candidate["checkpoint"] for candidate in comparison["candidates"]] if comparison else []
    return {name: ascii_uppercase[index % 26] * (index // 26 + 1) for index, name in enumerate(names)}


@cache
def _template() -> "Template":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (resources.files(__package__) / name).read_text("utf-8")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "size": format_size,
        "speed": speed_words,
        "percent": "{:.2%}".format,
        "share": "{:.1%}".format,
        "count": "{:,}".format,
        "figure": _figure,
        "token": _token,
        "scheme": lambda settings: str(QuantizationConfig.from_dict(settings)) if settings else "float",
    }
    return environment.get_template("page.html")


def _evaluate_command(name: str, manifest: Manifest) -> str:
    original = history.original_of(manifest)
    words = ["--reference", original["name"] if original["revision"] else "ORIGINAL"]
    if adapter := original.get("adapter"):
        words += ["--adapter", str(adapter["name"]) if adapter["revision"] else "ADAPTER"]
    return command("evaluate", argument(name), *words, "--save")


def render(page: Page) -> str:
    manifest, labels = page.manifest, _labels(page.comparison)
    candidates = {labels[each["checkpoint"]]: each for each in page.comparison["candidates"]} if page.comparison else {}
    html = _template().render(
        **vars(page),
        history=history,
        gates=gates_of(page.evaluation) if page.evaluation else [],
        choice=choice(page.comparison) if page.comparison else [],
        answer_rows=answer_rows,
        worst_kind=worst_kind,
        runs=history.runs_of(manifest),
        unverified=list(unverified(manifest, page.architecture)),
        labels=labels,
        better=beaten_by(page.candidate, page.comparison["pairs"]) if page.candidate and page.comparison else [],
        plot=size_against_kl(candidates) if candidates else None,
        costliest=_costliest_layers(page.evaluation),
        unpacked=grid_of(manifest).format == INT4 and not target_of(manifest).packs_integers,
        errors=error_map(manifest["layers"]),
        error_references=error_references(manifest),
        charts=list(range_charts(manifest)),
        limits=KL_LIMITS,
        cosine_limits=COSINE_LIMITS,
        evaluate_command=_evaluate_command(page.name, manifest),
        next_commands=next_commands(page.name, manifest),
    )
    return signed(html + "\n")
