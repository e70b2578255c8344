"""Read a saved evaluation or comparison."""

from typing import Any, cast

from ..errors import RblnQuantError
from ..results import Comparison, Evaluation, Verified
from ..scheme import QuantizationConfig
from .manifest import EVALUATION, VERIFICATION
from .repository import Folder
from .typed_json import misfit

_ADDED_SINCE_0_1: dict[str, Any] = {
    **dict.fromkeys(("kl_interval", "kl_percentiles", "images", "cosine", "worst_cosine", "min_cosine")),
    "windows": 0,  # not known
    "by_position": [],
    "tasks": {},
    "notes": [],
}


def _interval_fault(interval: list[float] | None) -> str | None:
    if interval is None or (len(interval) == 2 and interval[0] <= interval[1]):
        return None
    return f"{interval} is not an interval from low to high"


def _evaluation_fault(evaluation: Evaluation) -> str | None:
    for measures in filter(None, (evaluation, evaluation["images"])):
        if fault := _interval_fault(measures["kl_interval"]):
            return fault
        if measures["kl"] is not None and measures["top1"] is None:
            return "it has a kl but no top1"
    try:
        if evaluation["quantization"]:
            QuantizationConfig.from_dict(evaluation["quantization"])
    except RblnQuantError as error:
        return str(error).rstrip(".")
    return None


def _comparison_fault(comparison: Comparison) -> str | None:
    names = [candidate["checkpoint"] for candidate in comparison["candidates"]]
    if not names or len(set(names)) < len(names):
        return "it needs candidates, each with a name of its own"
    if not all(pair["differences"] for pair in comparison["pairs"]):
        return "a pair has no differences"
    differences = [each for pair in comparison["pairs"] for each in pair["differences"]]
    named = [name for pair in comparison["pairs"] for name in (pair["first"], pair["second"])]
    for name in [*named, comparison["best"], *(each["better"] for each in differences)]:
        if name is not None and name not in names:
            return f"{name} is not among its candidates"
    faults = [_evaluation_fault(candidate) for candidate in comparison["candidates"]]
    faults += [_interval_fault(each["interval"]) for each in differences]
    return next(filter(None, faults), None)


def read_evaluation(folder: Folder) -> Evaluation | None:
    if not folder.exists(EVALUATION):
        return None
    evaluation = cast(Evaluation, _ADDED_SINCE_0_1 | folder.json(EVALUATION))
    if fault := misfit(evaluation, Evaluation) or _evaluation_fault(evaluation):
        raise RblnQuantError(
            f"{folder.where(EVALUATION)} is not a result of `rbln-quant evaluate`: {fault}. "
            "Run that again with --save, or remove the file."
        )
    return evaluation


def read_comparison(folder: Folder, file: str) -> Comparison:
    comparison = cast(Comparison, folder.json(file))
    if fault := misfit(comparison, Comparison) or _comparison_fault(comparison):
        raise RblnQuantError(
            f"{folder.where(file)} is not a result of `rbln-quant compare`: {fault}. "
            "Run that again, with --save or --json."
        )
    return comparison


def read_verification(folder: Folder) -> Verified | None:
    if not folder.exists(VERIFICATION):
        return None
    verified = cast(Verified, folder.json(VERIFICATION))
    if fault := misfit(verified, Verified):
        raise RblnQuantError(
            f"{folder.where(VERIFICATION)} is not a result of `rbln-quant verify`: {fault}. "
            "Run that again with --save, or remove the file."
        )
    return verified
