"""The results that are saved in a folder, as far as they still belong to its bytes."""

from dataclasses import dataclass, field
from pathlib import Path

from ..errors import some
from ..notes import Note
from ..results import Candidate, Comparison, Evaluation, Identity, Manifest, Verified
from .checkpoint import CONFIG
from .checksums import file_checksum
from .evidence import change_since, damaged_weights, identity_of, settings_files
from .files import local_path
from .manifest import COMPARISON, EVALUATION, MANIFEST, VERIFICATION
from .measurements import read_comparison, read_evaluation, read_verification
from .repository import Folder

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
