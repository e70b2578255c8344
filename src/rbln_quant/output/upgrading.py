"""What earlier releases wrote, as this one writes it. Nothing else knows of their keys."""

import math
import re
from collections.abc import Callable

from ..results import MIXED_WITH, GridRecord, NoteRecord, Settings

_PRIVATE = re.compile(r"/|\\|^(Files not copied|Skipped|Images beside|Only the|The LoRA)|json sets ")


def _note_records(notes: list[str]) -> list[NoteRecord]:
    """These notes were only sentences. One that may hold a local name or some of the data is not shared."""
    records = []
    for sentence in notes:
        text = sentence.removeprefix("Warning: ")
        if text != sentence:
            text = "The model was calibrated on the scored text." if "calibrated on" in text else text
            records.append(NoteRecord(code="earlier", severity="warning", text=text))
        elif not _PRIVATE.search(text):
            records.append(NoteRecord(code="earlier", severity="info", text=text))
    return records


def _with_records(holder: Settings) -> Settings:
    return holder if "note_records" in holder else holder | {"note_records": _note_records(holder["notes"])}


def _with_sources(holder: Settings) -> Settings:
    return {"sources": holder["data"].split(MIXED_WITH)} | holder


def _upgraded_run(run: Settings) -> Settings:
    calibration = {"calibration": _with_sources(run["calibration"])} if run.get("calibration") else {}
    return _with_records(run) | calibration


def _grid(words: str) -> GridRecord:
    """From `int4 per channel`, `int4 per group of 64`, `fp8 per tensor` or `fp8 per block of 128x128`."""
    format, _, scope = words.partition(" per ")
    sizes = list(map(int, re.findall(r"\d+", scope)))
    return GridRecord(format=format, per_tensor=scope == "tensor", block_size=[1, *sizes][-2:] if sizes else None)


def upgraded_manifest(manifest: Settings) -> Settings:
    added: Settings = dict.fromkeys(("architecture", "route", "npu_obstacle", "serving_obstacle"))
    added |= {
        "task": "text-generation",
        "serving_flags": [],
        "steps": [],
        "history": [],
        "suspect": {},
        "checksums": {},
    }
    manifest = _upgraded_run(added | manifest)
    if manifest["quantization"] and "grid" not in manifest:
        manifest["grid"] = _grid(manifest["weights"])
    manifest["history"] = list(map(_upgraded_run, manifest["history"]))
    manifest["suspect"] = {part: text.removeprefix("Warning: ") for part, text in manifest["suspect"].items()}
    return manifest


def _dropped(task: Settings) -> bool:
    """Unpaired, since the answers were not kept."""
    if None in (task["reference_accuracy"], task["stderr"], task["reference_stderr"]):
        return False
    return task["reference_accuracy"] - task["accuracy"] > 1.96 * math.hypot(task["stderr"], task["reference_stderr"])


def upgraded_evaluation(evaluation: Settings) -> Settings:
    added: Settings = dict.fromkeys(("kl_interval", "kl_percentiles", "images", "cosine", "worst_cosine", "min_cosine"))
    added |= dict.fromkeys(("reference_revision", "adapter", "evidence"))
    added |= dict.fromkeys(("recall", "answers", "max_task_drop", "max_answer_drop"))
    added |= {"passages": [], "advice": [], "chat": False, "share_text": False}
    added |= {"windows": 0, "by_position": [], "by_kind": {}, "tasks": {}, "notes": []}
    evaluation = _with_sources(_with_records(added | evaluation))
    evaluation["tasks"] = {
        name: {"dropped": _dropped(task), "drop_interval": None} | task for name, task in evaluation["tasks"].items()
    }
    if "failures" in evaluation:
        return evaluation
    limits = [
        f"{flag} {evaluation[key]}"
        for flag, key in (("--max-kl", "max_kl"), ("--min-cosine", "min_cosine"))
        if evaluation.get(key) is not None
    ]
    failures = [] if evaluation.get("passed") else [f"it does not meet {' and '.join(limits) or 'its limit'}"]
    records = [NoteRecord(code="earlier", severity="failure", text=text) for text in failures]
    return evaluation | {"failures": failures, "note_records": evaluation["note_records"] + records}


def upgraded_comparison(comparison: Settings) -> Settings:
    candidates = list(map(upgraded_evaluation, comparison["candidates"]))
    if comparison["failures"] and all(each["passed"] for each in candidates):  # then --no-worse failed the first
        text = "it did not pass --no-worse"
        candidates[0] |= {"passed": False, "failures": [text]}
        candidates[0]["note_records"] += [NoteRecord(code="no_worse", severity="failure", text=text)]
    return {"choose": False, "chosen": None} | comparison | {"candidates": candidates}


def upgraded(value: Settings, upgrade: Callable[[Settings], Settings]) -> Settings:
    """What is too malformed to upgrade stays as it is, for the check of its type to name the fault."""
    try:
        return upgrade(value)
    except (AttributeError, KeyError, TypeError):
        return value
