"""The model card, README.md, of an output folder."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..formats.checkpoint import CARD
from ..formats.files import write_whole
from ..formats.repository import Folder
from ..output.checksums import signed
from ..output.manifest import local_manifest, read_full_manifest, target_of
from ..output.saved import Saved, read_saved
from ..output.serving import with_current_serving
from ..output.users_files import is_ours
from ..results import Manifest, Measures
from ..sizes import format_size
from ..targets import FROM_MODEL
from ..targets.scheme import QuantizationConfig
from . import history
from .public import public_evaluation, public_manifest
from .summaries import answer_rows, error_references, with_interval, worst_kind
from .usage import needs_calibration, next_commands, serve_command
from .verdict import judge


def _text(value: object) -> str:
    """Markdown that renders as exactly this text."""
    return re.sub(r"([\\`*_\[\]<>&|#!~$])", r"\\\1", " ".join(str(value).split()))


def _table(head: Iterable[str], *rows: Iterable[str]) -> str:
    labels = list(head)
    return "\n".join(f"| {' | '.join(row)} |" for row in (labels, ["---"] * len(labels), *rows))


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


def _quality(manifest: Manifest, saved: Saved) -> Iterator[str]:
    yield from (_text(note) for note in saved.notes)
    if not saved.evaluation:
        yield "End-to-end quality has not been measured. `rbln-quant evaluate --save` adds it here."
        return
    evaluation = public_evaluation(saved.evaluation)
    against = f", against {_text(evaluation['reference'])}" if evaluation["reference"] else ""
    text = _text(evaluation["data"].replace("built-in", "the built-in text"))
    if evaluation["failures"]:
        yield f"**It failed its gate:** {_text('; '.join(evaluation['failures']))}."
    yield f"Simulated, on {evaluation['tokens']} tokens of {text}{against}:"
    yield _figures(evaluation, {"Cosine to the reference's embeddings": evaluation["cosine"]})
    if images := evaluation["images"]:
        yield f"On {images['tokens']} tokens of answers about images:"
        yield _figures(images, {})
    if worst_kind(evaluation):
        yield _table(
            ["Kind of text", "KL"], *([kind, with_interval(each)] for kind, each in evaluation["by_kind"].items())
        )
    if answers := evaluation["answers"]:
        yield _table([f"Of {answers['prompts']} answers", "This model", "Reference"], *answer_rows(answers))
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
    if warnings := judge(manifest, saved).warnings:
        yield "\n".join(f"- **Warning.** {_text(warning)}" for warning in warnings)


def _history(manifest: Manifest) -> Iterator[str]:
    lines = []
    for number, run in enumerate(history.runs_of(manifest), 1):
        words = (
            f"{run['command']}, by rbln-quant {run['rbln_quant_version']}, to {run['weights']}: {history.changes(run)}."
        )
        if data := run["calibration"]:
            words += f" Calibrated on {data['tokens']} tokens ({data['data']})."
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
    lines, reason = next_commands("MODEL", manifest), manifest.get("serving_obstacle")
    is_next = "compiled" not in manifest and not needs_calibration(manifest)
    if is_next and not reason and not target_of(manifest).compiles_itself:
        lines.append(serve_command("MODEL-rbln"))
    if lines:
        yield "MODEL is this folder.\n\n```sh\n" + "\n".join(lines) + "\n```" + _route(manifest)
    if manifest.get("npu_obstacle"):
        yield f"This runs only in transformers or on a GPU: {_text(reason)}."
    elif reason:
        yield f"It cannot be served as it is: {_text(reason)}."


def has_our_card(path: Path) -> bool:
    """Or none at all."""
    manifest = local_manifest(path)
    return not os.path.lexists(path / CARD) or bool(manifest and is_ours(CARD, Folder(path, str(path)), manifest))


def write_card(path: Path, saved: Saved | None = None) -> None:
    """`saved` is what the folder holds, if that has been read."""
    import yaml

    folder = Folder(path, str(path))
    own = read_full_manifest(folder)
    assert own
    manifest, saved = public_manifest(with_current_serving(own, folder)), saved or read_saved(folder, own)
    original, scheme = history.original_of(manifest), QuantizationConfig.from_dict(manifest["quantization"])
    base = original["base_model"]
    front: dict[str, object] = {"base_model": base, "base_model_relation": "quantized"} if base else {}
    front |= history.licence_of(manifest)
    front |= {"pipeline_tag": manifest["task"], "tags": ["rbln", "rbln-quant", scheme.weights]}
    title = _text(base or "A model")
    sections = [
        f"---\n{yaml.safe_dump(front, sort_keys=False, allow_unicode=True)}---",
        f"# {title}{', quantized' if manifest.get('npu_obstacle') else ' for RBLN NPUs'}",
        f"Made by rbln-quant {manifest['rbln_quant_version']} from "
        f"{_text(history.original_words(manifest))}. It has {scheme} "
        f"({manifest['weights']}, {format_size(manifest['size'])}). Licence: {_text(history.licence_words(manifest))}. "
        "rbln-quant has not run this model on an NPU.",
        *("## Use", *_use(manifest)),
        *("## Quality", *_quality(own, saved)),
        *("## History", *_history(manifest)),
        *("## Notes", "\n".join(f"- {_text(note)}" for note in manifest["notes"]) or "None."),
    ]
    write_whole(path / CARD, signed("\n\n".join(sections) + "\n\n"))
