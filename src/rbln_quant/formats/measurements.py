"""Read a saved evaluation or comparison."""

import math
from typing import cast

from ..errors import RblnQuantError
from ..results import Comparison, Evaluation, Verified
from ..targets.scheme import QuantizationConfig
from .manifest import EVALUATION, VERIFICATION, validation_error
from .repository import Folder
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
    unknown = [name for name in (*named, comparison["best"], *better) if name not in (None, *names)]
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
