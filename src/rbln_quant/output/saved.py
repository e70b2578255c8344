"""Saved evaluations and comparisons, as far as they still belong to a folder's bytes."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from ..errors import RblnQuantError, some
from ..formats.checkpoint import CONFIG, MANIFEST
from ..formats.files import local_path
from ..formats.repository import Folder
from ..notes import Note
from ..results import Candidate, Comparison, Evaluation, Identity, Manifest, Verified
from ..targets.scheme import QuantizationConfig
from .checksums import file_checksum
from .evidence import change_since, damaged_weights, identity_of, settings_files
from .manifest import COMPARISON, EVALUATION, VERIFICATION, validation_error
from .upgrading import upgraded, upgraded_comparison, upgraded_evaluation


def _interval_fault(interval: list[float] | None) -> str | None:
    if interval is None or (len(interval) == 2 and interval[0] <= interval[1]):
        return None
    return f"{interval} is not an interval from low to high"


def _evaluation_fault(evaluation: Evaluation) -> str | None:
    for measures in filter(None, (evaluation, evaluation["images"])):
        if fault := _interval_fault(measures["kl_interval"]):
            return fault
        if measures["kl"] is not None and (measures["top1"] is None or math.isnan(measures["kl"])):
            return "its kl is not a number, or has no top1"
    try:
        if evaluation["quantization"]:
            QuantizationConfig.from_dict(evaluation["quantization"])
    except RblnQuantError as error:
        return str(error).rstrip(".")
    return None


def _unknown_name(comparison: Comparison, names: list[str]) -> str | None:
    named = [name for pair in comparison["pairs"] for name in (pair["first"], pair["second"])]
    better = [each["better"] for pair in comparison["pairs"] for each in pair["differences"]]
    unknown = [
        name for name in (*named, comparison["best"], comparison["chosen"], *better) if name not in (None, *names)
    ]
    return f"{unknown[0]} is not among its candidates" if unknown else None


def _comparison_fault(comparison: Comparison) -> str | None:
    names = [candidate["checkpoint"] for candidate in comparison["candidates"]]
    if not names or len(set(names)) < len(names):
        return "it needs candidates, each with a name of its own"
    if len(comparison["pairs"]) != math.comb(len(names), 2) or len(names) < 2:
        return _unknown_name(comparison, names) or "it needs a pair for each two candidates"
    if not all(pair["differences"] for pair in comparison["pairs"]):
        return "a pair has no differences"
    differences = [each for pair in comparison["pairs"] for each in pair["differences"]]
    if fault := _unknown_name(comparison, names):
        return fault
    faults = [_evaluation_fault(candidate) for candidate in comparison["candidates"]]
    faults += [_interval_fault(each["interval"]) for each in differences]
    return next(filter(None, faults), None)


def read_evaluation(folder: Folder) -> Evaluation | None:
    if not folder.exists(EVALUATION):
        return None
    evaluation = cast(Evaluation, upgraded(folder.json(EVALUATION), upgraded_evaluation))
    if fault := validation_error(evaluation, Evaluation) or _evaluation_fault(evaluation):
        raise RblnQuantError(
            f"{folder.where(EVALUATION)} is not a result of `rbln-quant evaluate`: {fault}. "
            "Run that again with --save, or remove the file."
        )
    return evaluation


def read_comparison(folder: Folder, file: str) -> Comparison:
    comparison = cast(Comparison, upgraded(folder.json(file), upgraded_comparison))
    if fault := validation_error(comparison, Comparison) or _comparison_fault(comparison):
        raise RblnQuantError(
            f"{folder.where(file)} is not a result of `rbln-quant compare`: {fault}. "
            "Run that again, with --save or --json."
        )
    return comparison


def read_verification(folder: Folder) -> Verified | None:
    if not folder.exists(VERIFICATION):
        return None
    verified = cast(Verified, folder.json(VERIFICATION))
    if fault := validation_error(verified, Verified):
        raise RblnQuantError(
            f"{folder.where(VERIFICATION)} is not a result of `rbln-quant verify`: {fault}. "
            "Run that again with --save, or remove the file."
        )
    return verified


_NO_CHECKSUMS = Note(
    "no_checksums",
    "This folder was written without checksums, so damage to its weights since then would not be noticed. "
    "Write it again to get them.",
)


@dataclass
class Saved:
    """A result that no longer holds is None, and has a note."""

    evaluation: Evaluation | None = None
    comparison: Comparison | None = None
    verification: Verified | None = None
    damage: str | None = None  # why the weights cannot be trusted
    notes: list[Note] = field(default_factory=list)


def _current_identity(folder: Folder, manifest: Manifest) -> Identity:
    """A compiled folder stands for the model that it was compiled from, until it is edited."""
    if "compiled" not in manifest or "model" not in manifest["compiled"] or _has_edited_settings(folder, manifest):
        return identity_of(folder)
    return manifest["compiled"]["model"]


def _has_edited_settings(folder: Folder, manifest: Manifest) -> bool:
    return any(file_checksum(folder.path / file) != manifest["checksums"].get(file) for file in settings_files(folder))


def change_in(result: Evaluation | Verified, file: Path, folder: Folder, manifest: Manifest) -> str | None:
    """What has changed since a result was written to `file`. One without evidence is judged by what it does have."""
    if evidence := result["evidence"]:
        return change_since(evidence, _current_identity(folder, manifest))
    if result.get("quantization", manifest["quantization"]) != manifest["quantization"]:
        return "the weights"
    if manifest["checksums"] and file.stat().st_mtime < (folder.path / MANIFEST).stat().st_mtime:
        return "the folder"
    if manifest["checksums"] and _has_edited_settings(folder, manifest):
        return "the config, tokenizer, template or processor"
    return None


def own_candidate(comparison: Comparison, folder: Folder, manifest: Manifest) -> Candidate | None:
    """By its bytes, which move with the folder, or else by its path."""
    candidates, weights = comparison["candidates"], _current_identity(folder, manifest)["weights"]
    by_path = [each for each in candidates if local_path(each["checkpoint"]).resolve() == folder.path.resolve()]
    by_bytes = [each for each in (*by_path, *candidates) if each["evidence"] and each["evidence"]["weights"] == weights]
    return next(iter(by_bytes + by_path), None)


def has_changed_candidate(comparison: Comparison, own: Candidate | None) -> bool:
    """Among the others that are still at their places."""
    for candidate in comparison["candidates"]:
        evidence = candidate["evidence"]
        is_there = evidence and candidate is not own and Path(evidence["folder"], CONFIG).is_file()
        if evidence and is_there and change_since(evidence, identity_of(Folder(Path(evidence["folder"]), ""))):
            return True
    return False


def _outdated(what: str, change: str, again: str) -> Note:
    text = f"The saved {what} no longer counts, since {change} changed after it. Run `rbln-quant {again} --save` again."
    return Note("outdated_result", text)


def read_saved(folder: Folder, manifest: Manifest) -> Saved:
    saved = Saved(notes=[] if manifest["checksums"] else [_NO_CHECKSUMS])
    if damaged := damaged_weights(folder, manifest):
        saved.damage = f"{some(damaged)} changed or got damaged after rbln-quant wrote the folder"
        return saved
    if verification := read_verification(folder):
        if change := change_in(verification, folder.path / VERIFICATION, folder, manifest):
            saved.notes.append(_outdated("verification", change, "verify"))
        else:
            saved.verification = verification
    evaluation = read_evaluation(folder)
    if evaluation and (change := change_in(evaluation, folder.path / EVALUATION, folder, manifest)):
        saved.notes.append(_outdated("evaluation", change, "evaluate"))
        if not _is_of_these_weights(evaluation, folder, manifest):
            saved.damage = f"the weights are not those that {EVALUATION} is about"
        return saved
    saved.evaluation = evaluation
    if folder.exists(COMPARISON):
        comparison = read_comparison(folder, COMPARISON)
        if has_changed_candidate(comparison, own_candidate(comparison, folder, manifest)):
            saved.notes.append(_outdated("comparison", "another candidate", "compare"))
        elif evaluation:
            saved.comparison = comparison
    return saved


def _is_of_these_weights(evaluation: Evaluation, folder: Folder, manifest: Manifest) -> bool:
    if "compiled" in manifest:  # whose own files have been checked
        return True
    if evidence := evaluation["evidence"]:
        return evidence["weights"] == identity_of(folder)["weights"]
    return evaluation["quantization"] == manifest["quantization"]
