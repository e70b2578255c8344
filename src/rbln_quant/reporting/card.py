"""The model card, README.md, of an output folder."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..formats.checkpoint import CARD
from ..formats.files import write_whole
from ..formats.manifest import target_of
from ..formats.repository import Folder
from ..results import MIXED_WITH, Evaluation, Manifest, Measures
from ..scheme import QuantizationConfig
from ..sizes import format_size
from ..sizing.serving import with_current_serving
from ..targets import FROM_MODEL
from . import history
from .summaries import error_references
from .usage import next_commands, serve_command
from .verdict import judge


def _text(value: object) -> str:
    """Markdown that renders as exactly this text."""
    return re.sub(r"([\\`*_\[\]<>&|#!~$])", r"\\\1", " ".join(str(value).split()))


def _table(head: Iterable[str], *rows: Iterable[str]) -> str:
    labels = list(head)
    return "\n".join(f"| {' | '.join(row)} |" for row in (labels, ["---"] * len(labels), *rows))


def _short(name: str) -> str:
    """A local path is nobody else's business."""
    return _text(Path(name).name if name.startswith(("/", ".", "~")) and Path(name).name else name)


def _figures(measures: Measures, more: dict[str, float | None]) -> str:
    figures = {
        "Perplexity": measures["perplexity"],
        "Reference's": measures["reference_perplexity"],
        "KL": measures["kl"],
        "Top-1 agreement": measures["top1"],
    }
    shown = {label: f"{value:.4g}" for label, value in (figures | more).items() if value is not None}
    if interval := measures["kl_interval"]:
        shown["KL"] += f" (95% interval {interval[0]:.4g} to {interval[1]:.4g})"
    return _table(shown, shown.values())


def _accuracy(accuracy: float | None, stderr: float | None) -> str:
    if accuracy is None:
        return "not run"
    return f"{accuracy:.1%}" if stderr is None else f"{accuracy:.1%} ± {stderr:.1%}"


def _quality(manifest: Manifest, evaluation: Evaluation | None) -> Iterator[str]:
    if not evaluation:
        yield "End-to-end quality has not been measured. `rbln-quant evaluate --save` adds it here."
        return
    against = f", against {_short(evaluation['reference'])}" if evaluation["reference"] else ""
    text = "the built-in text" if evaluation["data"] == "built-in" else _text(Path(evaluation["data"]).name)
    yield f"Simulated, on {evaluation['tokens']} tokens of {text}{against}:"
    yield _figures(evaluation, {"Cosine to the reference's embeddings": evaluation["cosine"]})
    if images := evaluation["images"]:
        yield f"On {images['tokens']} tokens of answers about images:"
        yield _figures(images, {})
    if evaluation["tasks"]:
        rows = [
            [
                _text(f"{name} ({task['metric']})"),
                str(task["samples"]),
                _accuracy(task["accuracy"], task["stderr"]),
                _accuracy(task["reference_accuracy"], task["reference_stderr"]),
            ]
            for name, task in evaluation["tasks"].items()
        ]
        yield _table(["Task", "Questions", "Score ± standard error", "Reference's"], *rows)
    if warnings := judge(manifest, evaluation).warnings:
        yield "\n".join(f"- **Warning.** {_text(warning)}" for warning in warnings)


def _history(manifest: Manifest) -> Iterator[str]:
    lines = []
    for number, run in enumerate(history.runs_of(manifest), 1):
        words = (
            f"{run['command']}, by rbln-quant {run['rbln_quant_version']}, to {run['weights']}: {history.changes(run)}."
        )
        if data := run["calibration"]:
            names = ", ".join(Path(name).name for name in data["data"].split(MIXED_WITH))
            words += f" Calibrated on {data['tokens']} tokens ({names})."
        lines.append(f"{number}. {_text(words)}")
    yield "\n".join(lines)
    references = _text(" and ".join(error_references(manifest)))
    yield f"{_text(history.weights_sentence(manifest))} The last run's errors are measured against {references}."


def _route(manifest: Manifest) -> str:
    if manifest.get("route") == FROM_MODEL:
        return (
            "\n\nRoute: `from_model`. Compile this folder only with rbln-quant, which builds the model from "
            "optimum-rbln's own quantized layers. The vendor's `from_pretrained` would load it wrongly, so an entry "
            "in config.json makes that call fail with a TypeError, unless a note below says otherwise. The vendor's "
            "Python runs this route on a CPU. That its compiler takes the graph is inferred."
        )
    if manifest.get("route"):
        return "\n\nRoute: optimum-rbln's own `from_pretrained`, which must be given `quantization`, as `compile` does."
    return ""


def _use(manifest: Manifest) -> Iterator[str]:
    lines, obstacle = next_commands("MODEL", manifest), manifest.get("serving_obstacle")
    if not obstacle and not target_of(manifest).compile_obstacle:
        lines.append(serve_command("MODEL-rbln"))
    if lines:
        yield "MODEL is this folder.\n\n```sh\n" + "\n".join(lines) + "\n```" + _route(manifest)
    if manifest.get("npu_obstacle"):
        yield f"This runs only in transformers or on a GPU: {_text(obstacle)}."
    elif obstacle:
        yield f"It cannot be served as it is: {_text(obstacle)}."


def write_card(folder: Path, manifest: Manifest, evaluation: Evaluation | None = None) -> None:
    import yaml

    manifest = with_current_serving(manifest, Folder(folder, str(folder)))
    original, scheme = history.original_of(manifest), QuantizationConfig.from_dict(manifest["quantization"])
    base = original["base_model"]
    front: dict[str, object] = {"base_model": base, "base_model_relation": "quantized"} if base else {}
    front |= history.licence_of(manifest)
    front |= {"pipeline_tag": manifest.get("task", "text-generation"), "tags": ["rbln", "rbln-quant", scheme.weights]}
    title = _text(base or history.public_name(original))
    sections = [
        f"---\n{yaml.safe_dump(front, sort_keys=False, allow_unicode=True)}---",
        f"# {title}{', quantized' if manifest.get('npu_obstacle') else ' for RBLN NPUs'}",
        f"Made by rbln-quant {manifest['rbln_quant_version']} from "
        f"{_text(history.original_words(manifest, history.public_name))}. It has {scheme} "
        f"({manifest['weights']}, {format_size(manifest['size'])}). Licence: {_text(history.licence_words(manifest))}. "
        "rbln-quant has not run this model on an NPU.",
        *("## Use", *_use(manifest)),
        *("## Quality", *_quality(manifest, evaluation)),
        *("## History", *_history(manifest)),
        *("## Notes", "\n".join(f"- {_text(note)}" for note in manifest["notes"]) or "None."),
    ]
    write_whole(folder / CARD, "\n\n".join(sections) + "\n")
