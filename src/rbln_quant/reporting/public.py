"""Manifests and results as they may leave the machine: with no local path, no name of a data file, and no data."""

from collections.abc import Sequence
from typing import Any, TypeVar, cast

from ..formats.files import local_path
from ..formats.repository import is_hub_id
from ..notes import noted, shared_notes, texts
from ..results import (
    BUILT_IN,
    BUILT_IN_KINDS,
    MIXED_WITH,
    Candidate,
    Comparison,
    DataRecord,
    Evaluation,
    Manifest,
    Noted,
    Origin,
    Pair,
)
from .comparing import comparison_failures, verdict

E = TypeVar("E", bound=Evaluation)

LOCAL_MODEL, LOCAL_ADAPTER, OWN_DATA = "a local model", "a local adapter", "the user's own data"


def _notes(holder: Noted) -> Noted:
    return noted(shared_notes(holder))


def _data(holder: DataRecord | Evaluation) -> dict[str, Any]:
    kinds = list(dict.fromkeys(name if name == BUILT_IN else OWN_DATA for name in holder["sources"]))
    return {"data": MIXED_WITH.join(kinds), "sources": kinds}


def _origin(origin: Origin) -> Origin:
    public: Origin = {**origin, "name": origin["name"] if origin["revision"] else LOCAL_MODEL}
    if origin["base_model"] and not is_hub_id(origin["base_model"]):
        public["base_model"] = None
    if (adapter := origin.get("adapter")) and not adapter["revision"]:
        public["adapter"] = {"name": LOCAL_ADAPTER, "revision": None}
    return public


def _run(run: Any) -> Any:
    """A manifest, or a run of its history. The sketch of a text would show whether a guessed passage is in it."""
    public = {**run, **_notes(run), "source": _origin(run["source"])}
    public["recipe"] = {key: value for key, value in run["recipe"].items() if key not in ("data", "data_column")}
    if data := run["calibration"]:
        kept = {key: value for key, value in data.items() if key != "sketch" or data["sources"] == [BUILT_IN]}
        public["calibration"] = kept | _data(data)
    return public


def public_manifest(manifest: Manifest) -> Manifest:
    return _run(manifest) | {"history": list(map(_run, manifest["history"]))}


def without_own_text(evaluation: E) -> E:
    """As it is saved: it quotes the user's data only if that was asked for."""
    if evaluation["share_text"]:
        return evaluation
    answers = evaluation["answers"]
    changes = {
        "passages": [passage for passage in evaluation["passages"] if passage["built_in"]],
        "answers": answers and {**answers, "examples": [pair for pair in answers["examples"] if pair["built_in"]]},
    }
    return cast(E, {**evaluation, **changes})


def comparison_without_own_text(comparison: Comparison) -> Comparison:
    return {**comparison, "candidates": list(map(without_own_text, comparison["candidates"]))}


def public_evaluation(evaluation: E) -> E:
    evaluation, reference = without_own_text(evaluation), evaluation["reference"]
    own = [kind for kind in evaluation["by_kind"] if kind not in BUILT_IN_KINDS]
    names = {kind: f"text {number}" for number, kind in enumerate(own, 1)}
    changes = {
        **_notes(evaluation),
        "failures": texts(shared_notes(evaluation), "failure"),
        "reference": reference if evaluation["reference_revision"] else reference and LOCAL_MODEL,
        "adapter": evaluation["adapter"] and "an adapter",
        **_data(evaluation),
        "by_kind": {names.get(kind, kind): measures for kind, measures in evaluation["by_kind"].items()},
        "passages": [{**each, "kind": names.get(each["kind"], each["kind"])} for each in evaluation["passages"]],
        "advice": texts(shared_notes(evaluation), "advice"),
        "evidence": None,
    }
    return cast(E, {**evaluation, **changes})


def short_names(names: Sequence[str]) -> dict[str, str]:
    """What readers tell candidates apart by: the last part of each one's name, and a number if that is not enough."""
    last = [local_path(name).absolute().name for name in names]
    numbered = (short if last.count(short) == 1 else f"{short} ({number})" for number, short in enumerate(last, 1))
    return dict(zip(names, numbered, strict=True))


def public_comparison(comparison: Comparison) -> Comparison:
    names = short_names([each["checkpoint"] for each in comparison["candidates"]])
    candidates: list[Candidate] = [
        {**public_evaluation(each), "checkpoint": names[each["checkpoint"]]} for each in comparison["candidates"]
    ]
    pairs: list[Pair] = [
        {
            **pair,
            "first": names[pair["first"]],
            "second": names[pair["second"]],
            "differences": [{**each, "better": names.get(each["better"] or "")} for each in pair["differences"]],
        }
        for pair in comparison["pairs"]
    ]
    chosen = names.get(comparison["chosen"] or "")
    return {
        **comparison,
        "reference": candidates[0]["reference"] or LOCAL_MODEL,
        "data": candidates[0]["data"],
        "candidates": candidates,
        "pairs": pairs,
        "best": names.get(comparison["best"] or ""),
        "verdict": verdict(candidates, pairs),
        "chosen": chosen,
        "failures": comparison_failures(candidates, choose=comparison["choose"], chosen=chosen),
        "notes": [f"{each['checkpoint']}: {note}" for each in candidates for note in each["notes"]],
    }
