"""Record a result in a folder. One with no gate never takes back what a gate has found."""

from contextlib import suppress
from pathlib import Path

from ..errors import RblnQuantError
from ..formats.checkpoint import CARD
from ..formats.files import write_json
from ..formats.repository import Folder
from ..output.manifest import COMPARISON, EVALUATION, local_manifest
from ..output.saved import read_saved
from ..progress import log
from ..reporting.card import has_our_card, write_card
from ..reporting.public import comparison_without_own_text, without_own_text
from ..results import GATES, Comparison, Evaluation


def _standing(folder: Path) -> Evaluation | None:
    with suppress(RblnQuantError):  # a malformed result is mended by saving another
        if manifest := local_manifest(folder):
            return read_saved(Folder(folder, str(folder)), manifest).evaluation
    return None


def _has_limit(evaluation: Evaluation) -> bool:
    return any(evaluation.get(name) is not None for name in GATES)


def check_keeps_failure(folder: Path) -> None:
    if (earlier := _standing(folder)) and not earlier["passed"]:
        raise RblnQuantError(
            f"{folder} has a failed gate saved, which a result with no gate must not replace. Give a gate that you "
            "accept, or drop --save."
        )


def _stays(earlier: Evaluation, evaluation: Evaluation, *, is_compared: bool, is_judged: bool) -> bool:
    if _has_limit(evaluation) or not evaluation["passed"]:
        return False
    if earlier["passed"]:
        return is_compared and _has_limit(earlier)
    return not is_judged


def save_result(folder: Path, evaluation: Evaluation, comparison: Comparison | None = None, *, is_judged: bool) -> None:
    """`is_judged` if any gate applied to it. A comparison that was saved earlier goes."""
    earlier, is_card_ours = _standing(folder), has_our_card(folder)
    (folder / COMPARISON).unlink(missing_ok=True)
    if earlier and _stays(earlier, evaluation, is_compared=bool(comparison), is_judged=is_judged):
        log.info("%s keeps the verdict of its saved gate.", folder)
    else:
        write_json(folder / EVALUATION, without_own_text(evaluation))
    if comparison:
        write_json(folder / COMPARISON, comparison_without_own_text(comparison))
    if is_card_ours:
        write_card(folder)
    else:
        log.warning("%s was edited, so it is left as it is. Remove it to get a card with this result.", folder / CARD)
