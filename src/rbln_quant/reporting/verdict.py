"""What the measurements allow one to say of an output, and what weakens that."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..notes import shared_notes, texts
from ..output.saved import Saved
from ..results import BUILT_IN_KINDS, COSINE_LIMITS, KL_LIMITS, Evaluation, Manifest, Measures
from . import history
from .summaries import worst_kind

_TONES = ("good", "fair", "poor")
_GRADES = ("close to the reference", "a noticeable loss", "a large loss")


@dataclass(frozen=True)
class Verdict:
    tone: str  # good, fair, poor or unknown
    headline: str
    figures: str
    warnings: list[str]

    def __str__(self) -> str:
        return f"{self.headline}: {self.figures}"


def _grades(measures: Measures) -> tuple[int, int]:
    """The worst and the best that the interval allows."""
    kl = measures["kl"] or 0
    low, high = measures["kl_interval"] or (kl, kl)
    return sum(high > limit for limit in KL_LIMITS), sum(low > limit for limit in KL_LIMITS)


def _kl_words(measures: Measures) -> str:
    interval = measures["kl_interval"]
    spread = f"95% interval {interval[0]:.4f} to {interval[1]:.4f}" if interval else "no interval"
    return f"KL {measures['kl']:.4f} ({spread})"


def _scored(evaluation: Evaluation) -> list[Measures]:
    return [measures for measures in (evaluation, evaluation["images"]) if measures and measures["kl"] is not None]


def _graded(evaluation: Evaluation) -> tuple[int, str, str] | None:
    """The grade, in words too, and the figures behind it."""
    by_kl = _graded_by_kl(evaluation)
    if (cosine := evaluation["cosine"]) is None:
        return by_kl
    grade = sum(cosine < limit for limit in COSINE_LIMITS)
    if by_kl and by_kl[0] > grade:
        return by_kl
    return grade, _GRADES[grade], f"cosine {cosine:.4f} to its embeddings."


def _graded_by_kl(evaluation: Evaluation) -> tuple[int, str, str] | None:
    """The worst kind of text counts, and images."""
    if evaluation["kl"] is None:
        return None
    text, *images = _scored(evaluation)
    worst, best = max(map(_grades, [text, *images]))
    words = _GRADES[worst] if worst == best else f"either {_GRADES[best]} or {_GRADES[worst]}"
    if (worst, best) != _grades(text):
        words += " on answers about images"
    figures = f"{_kl_words(text)}, {text['top1']:.1%} top-1 agreement."
    if kind := worst_kind(evaluation):
        measures, name = evaluation["by_kind"][kind], kind if kind in BUILT_IN_KINDS else "one kind of text"
        figures += f" At worst, on {name}, {_kl_words(measures)}."
        if (grade := sum((measures["kl"] or 0) > limit for limit in KL_LIMITS)) > worst:
            worst, words = grade, f"{_GRADES[grade]} on {name}"
    return worst, words, figures + "".join(f" On answers about images, {_kl_words(each)}." for each in images)


def _reference_warnings(manifest: Manifest, reference: str) -> Iterator[str]:
    original, *outputs = history.sources_of(manifest)
    if history.is_named(original, reference):
        if history.came_quantized(manifest):
            yield "The reference is itself quantized, so what it lost from the float model is not in these figures."
    elif any(history.is_named(output, reference) for output in outputs):
        yield (
            "The reference is an earlier output of rbln-quant, so the loss up to there is not in these figures. "
            "Evaluate against the original."
        )


def _evaluation_warnings(manifest: Manifest, evaluation: Evaluation) -> Iterator[str]:
    yield from texts(shared_notes(evaluation), "warning")
    if evaluation["reference"]:
        yield from _reference_warnings(manifest, evaluation["reference"])
    if evaluation["reference"] and evaluation["evidence"] and not evaluation["adapter"]:
        original = history.original_of(manifest)
        if "adapter" in original and history.is_named(original, evaluation["reference"]):
            yield "The reference lacks the adapter that this model has merged in. Evaluate with --adapter."
    gated = [*_scored(evaluation), *evaluation["by_kind"].values()]
    highs = [measures["kl_interval"][1] for measures in gated if measures["kl_interval"]]
    if evaluation["passed"] and (limit := evaluation["max_kl"]) is not None and max(highs, default=0) > limit:
        yield f"It passed --max-kl {limit}, but the interval reaches past that. More --samples would settle it."
    for name, task in evaluation["tasks"].items():
        most, interval = evaluation["max_task_drop"], task["drop_interval"]
        if evaluation["passed"] and most is not None and interval and 100 * interval[1] > most:
            yield f"It passed --max-task-drop {most}, but the interval on {name} reaches past that: ask more questions."
        if task["dropped"]:
            yield (
                f"On {name} it scores {task['accuracy']:.1%} against the reference's "
                f"{task['reference_accuracy']:.1%}, a larger drop than chance explains."
            )


def judge(manifest: Manifest, saved: Saved) -> Verdict:
    """It names nothing that is local."""
    if saved.damage:
        return Verdict("poor", "No verdict", f"{saved.damage}. Copy or write the folder again.", [])
    evaluation, verification, suspect = saved.evaluation, saved.verification, list(manifest["suspect"].values())
    warnings = [*suspect, *(_evaluation_warnings(manifest, evaluation) if evaluation else [])]
    if verification and not verification["passed"]:
        warnings.append("The server that was verified does not compute this model.")
    graded = _graded(evaluation) if evaluation else None
    if evaluation is None or graded is None:
        headline = "Suspect, and not yet compared with a reference" if suspect else "Not yet compared with a reference"
        return Verdict("poor" if suspect else "unknown", headline, history.weights_sentence(manifest), warnings)
    grade, words, figures = graded
    if not evaluation["passed"]:
        failures = "; ".join(texts(shared_notes(evaluation), "failure"))
        return Verdict("poor", "Failed its gate", f"{failures}. {figures}", warnings)
    if suspect:
        words = f"Suspect, and measured as {words}"
    elif warnings:
        words += ", with a warning" if len(warnings) == 1 else ", with warnings"
    return Verdict(_TONES[max(grade, 1) if warnings else grade], words[0].upper() + words[1:], figures, warnings)
