"""The functions that score checkpoints against a reference."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..data.locating import check_data
from ..errors import RblnQuantError
from ..formats.checkpoint import Checkpoint
from ..formats.describe import describe
from ..formats.manifest import COMPARISON, EVALUATION, read_manifest, target_of, write_json
from ..formats.producers import SETTINGS_FILES
from ..options.choosing import DEFAULT_LENGTH
from ..options.groups import GraphOptions, HubOptions
from ..options.scoring import CompareOptions, EvaluateOptions, ScoringOptions
from ..reporting.card import write_card
from ..reporting.comparing import best_of, gate_failures, verdict
from ..reporting.usage import npu_of
from ..results import Candidate, Comparison, Evaluation, Manifest, Scores
from ..sizing.memory import fewest_devices, memory
from ..sizing.serving import fewest_serving
from ..targets import ATOM, REBEL, npu_for, npu_named
from .command import command, open_model

if TYPE_CHECKING:
    from ..evaluation.scores import Observed
    from ..runtime.loading import Runnable


@dataclass(frozen=True)
class _Opened:
    name: str
    checkpoint: Checkpoint
    manifest: Manifest | None

    @property
    def is_ours(self) -> bool:
        """A local folder that rbln-quant wrote."""
        return self.manifest is not None and not self.checkpoint.folder.revision


@dataclass(frozen=True)
class _Scored:
    model: "Runnable"
    evaluation: Evaluation
    observed: "Observed"


def _open(name: str, options: ScoringOptions) -> _Opened:
    checkpoint = open_model(name, options.part(HubOptions))  # --adapter is for the reference
    return _Opened(name, checkpoint, read_manifest(checkpoint.folder))


def _open_reference(options: ScoringOptions, manifests: Sequence[Manifest]) -> Checkpoint | None:
    """By default, a Hub source is taken at the commit that the first checkpoint to name it was made from."""
    if options.reference is None:
        return None
    origins = [run["source"] for manifest in manifests for run in (manifest, *manifest.get("history", []))]
    used: list[tuple[str | None, str | None]] = [(origin.get("name"), origin.get("revision")) for origin in origins]
    used += [(merged["name"], merged["revision"]) for origin in origins if (merged := origin.get("adapter"))]
    commits = dict(reversed(used))
    revision = options.reference_revision or commits.get(str(options.reference))
    adapter_revision = options.adapter_revision or commits.get(str(options.adapter))
    hub = replace(options.part(ScoringOptions), revision=revision, adapter_revision=adapter_revision)
    reference = open_model(options.reference, hub)
    describe(reference)  # whatever the headers show is refused before a download
    return reference


def _passes(scores: Scores, options: ScoringOptions) -> bool:
    kls = [measures["kl"] or 0 for measures in (scores, scores["images"]) if measures]
    if options.max_kl is not None and max(kls) > options.max_kl:
        return False
    return options.min_cosine is None or scores["cosine"] is None or scores["cosine"] >= options.min_cosine


def _score(opened: Sequence[_Opened], options: ScoringOptions) -> list[_Scored]:
    reference = _open_reference(options, [each.manifest for each in opened if each.manifest])
    if options.data is not None:
        check_data(str(options.data), options.data_column, options, scoring=True)

    from ..evaluation.scores import score
    from ..runtime.device import resolve_device
    from ..runtime.loading import Runnable

    resolve_device(options.device)
    models, scored = [Runnable.as_stored(each.checkpoint) for each in opened], []
    results = score(models, describe(reference.download(SETTINGS_FILES)) if reference else None, options)
    for each, model, (scores, observed) in zip(opened, models, results, strict=True):
        manifest = each.manifest
        evaluation: Evaluation = {
            "checkpoint": each.name,
            "reference": str(options.reference) if reference else None,
            "data": "built-in" if options.data is None else str(options.data),
            "quantization": model.scheme.to_dict() if model.scheme else None,
            "npu": npu_of(manifest) if manifest and not target_of(manifest).compile_obstacle else None,
            "max_kl": options.max_kl,
            "min_cosine": options.min_cosine,
            "passed": _passes(scores, options),
            "saved": options.save and each.is_ours,
            **scores,
        }
        scored.append(_Scored(model, evaluation, observed))
    return scored


def _save(opened: _Opened, evaluation: Evaluation, comparison: Comparison | None) -> None:
    """A comparison that was saved earlier would not be of this evaluation."""
    assert opened.manifest
    folder = opened.checkpoint.folder.path
    (folder / COMPARISON).unlink(missing_ok=True)
    write_json(folder / EVALUATION, evaluation)
    if comparison:
        write_json(folder / COMPARISON, comparison)
    write_card(folder, opened.manifest, evaluation)


def _check_saving(opened: Sequence[_Opened], options: ScoringOptions) -> None:
    if options.save and not any(each.is_ours for each in opened):
        names = " or ".join(each.name for each in opened)
        raise RblnQuantError(f"--save writes only into a local folder that rbln-quant wrote, which {names} is not.")


@command(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> Evaluation:
    """Perplexity, KL with its interval, top-1 agreement and tasks, or the embeddings' cosine, as the NPU would round.

    `passed` is false if KL exceeds `max_kl`, or the cosine is below `min_cosine`.
    """
    opened = _open(str(options.checkpoint), options)
    _check_saving([opened], options)
    (scored,) = _score([opened], options)
    if options.save:
        _save(opened, scored.evaluation, None)
    return scored.evaluation


def _candidate(scored: _Scored, graph: GraphOptions) -> Candidate:
    model, scheme = scored.model, scored.model.scheme
    architecture, target = model.source.architecture, model.target
    runs = not (scheme and npu_for(scheme).fp8) or npu_named(graph.npu).fp8
    try:
        target.check_model(architecture, graph.npu)
    except RblnQuantError:
        runs = False
    devices = fewest_devices(graph, architecture, scheme, target)
    if model.contents:
        devices = None if target.npu_obstacle(model.contents) else fewest_serving(graph, model.contents, target)
    return {
        **scored.evaluation,
        "npu": graph.npu,
        "size": model.source.checkpoint.size,
        "weights": memory(graph, architecture, scheme, target)["weights"],
        "num_devices": devices if runs else None,
    }


def _graph(scored: Sequence[_Scored], options: CompareOptions) -> GraphOptions:
    models = [each.model for each in scored]
    needs_rebel = any(model.target.compile_obstacle or (model.scheme and npu_for(model.scheme).fp8) for model in models)
    length = options.max_seq_len or min(DEFAULT_LENGTH, *(model.source.architecture.context for model in models))
    npu = options.npu or (REBEL if needs_rebel else ATOM).example
    return GraphOptions(npu=npu, max_seq_len=length, batch_size=options.batch_size)


def _comparison_notes(opened: Sequence[_Opened], scored: Sequence[_Scored]) -> list[str]:
    """A note that is not true of every candidate says whose it is."""
    by_name = {each.evaluation["checkpoint"]: each.evaluation["notes"] for each in scored}
    shared = [note for note in scored[0].evaluation["notes"] if all(note in notes for notes in by_name.values())]
    own = [f"{name}: {note}" for name, notes in by_name.items() for note in notes if note not in shared]
    for each, result in zip(opened, scored, strict=True):
        if each.manifest is None and result.model.scheme:
            own.append(f"{each.name} is scored as `rbln-quant convert` would write it: {result.model.scheme}.")
    return shared + own


@command(CompareOptions)
def compare(options: CompareOptions) -> Comparison:
    """Score several checkpoints against one reference, which runs once, and say which of them can be told apart.

    `passed` is false if any fails `max_kl` or `min_cosine`, or with `no_worse` if another beats the first.
    """
    opened = [_open(name, options) for name in options.names]
    _check_saving(opened, options)
    scored = _score(opened, options)

    from ..evaluation.pairing import pairs

    graph = _graph(scored, options)
    candidates = [_candidate(result, graph) for result in scored]
    paired = pairs({name: result.observed for name, result in zip(options.names, scored, strict=True)})
    failures = gate_failures(candidates, paired, no_worse=options.no_worse)
    comparison = Comparison(
        reference=str(options.reference),
        data=candidates[0]["data"],
        max_seq_len=graph.max_seq_len,
        batch_size=options.batch_size,
        candidates=candidates,
        pairs=paired,
        best=best_of(options.names, paired),
        verdict=verdict(candidates, paired),
        failures=failures,
        passed=not failures,
        notes=_comparison_notes(opened, scored),
    )
    for each, result in zip(opened, scored, strict=True):
        if result.evaluation["saved"]:
            _save(each, result.evaluation, comparison)
    return comparison
