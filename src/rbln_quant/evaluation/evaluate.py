"""`evaluate` and `compare`: score checkpoints against a reference, apply the gates and save the results."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..data.sources import check_data
from ..errors import RblnQuantError, some
from ..formats.checkpoint import Checkpoint, open_model
from ..formats.describe import describe
from ..formats.producers import SETTINGS_FILES
from ..notes import Note, noted, texts
from ..options.commands import DEFAULT_LENGTH
from ..options.data import data_sources
from ..options.groups import HubOptions
from ..options.scoring import CompareOptions, EvaluateOptions, ScoringOptions
from ..output.evidence import damaged_weights, evidence_for, has_same_weights, watching
from ..output.manifest import read_manifest, target_of
from ..output.serving import fewest_serving
from ..reporting import history
from ..reporting.comparing import best_of, comparison_failures, smallest_passing, verdict
from ..reporting.usage import npu_of
from ..results import BUILT_IN, MIXED_WITH, Candidate, Comparison, Evaluation, Manifest
from ..targets import ATOM, REBEL, npu_for, npu_named
from ..targets.graph import GraphOptions
from ..targets.memory import fewest_devices, memory
from ..targets.npus import npu_notes
from .saving import check_keeps_failure, save_result

if TYPE_CHECKING:
    from ..runtime.loading import ModelLoader
    from .metrics import Observed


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
    model: "ModelLoader"
    evaluation: Evaluation
    observed: "Observed"


def _open(name: str, options: ScoringOptions) -> _Opened:
    checkpoint = open_model(name, options.part(HubOptions))  # --adapter is for the reference
    return _Opened(name, checkpoint, read_manifest(checkpoint.folder))


def _open_reference(options: ScoringOptions, manifests: Sequence[Manifest]) -> Checkpoint | None:
    """By default, a Hub source is taken at the commit that the first checkpoint to name it was made from."""
    if options.reference is None:
        return None
    origins = [run["source"] for manifest in manifests for run in (manifest, *manifest["history"])]
    used: list[tuple[str | None, str | None]] = [(origin.get("name"), origin.get("revision")) for origin in origins]
    used += [(merged["name"], merged["revision"]) for origin in origins if (merged := origin.get("adapter"))]
    commits = dict(reversed(used))
    revision = options.reference_revision or commits.get(str(options.reference))
    adapter_revision = options.adapter_revision or commits.get(str(options.adapter))
    hub = replace(options.part(ScoringOptions), revision=revision, adapter_revision=adapter_revision)
    reference = open_model(options.reference, hub)
    describe(reference)  # whatever the headers show is refused before a download
    return reference


def _check_whole_loss_counts(manifest: Manifest, reference: Checkpoint) -> None:
    """Against an output that the checkpoint was made from, a gate would not see what that one had lost already."""
    earlier = read_manifest(reference.folder)
    runs = history.runs_of(earlier) if earlier else []
    if any(map(history.rounded, runs)) and manifest["history"][: len(runs)] == runs:
        raise RblnQuantError(
            f"The reference, {reference.folder.name}, is an earlier output that this checkpoint was made from, so a "
            f"gate would miss what that had lost. Give the original, {history.original_of(manifest)['name']}."
        )


def _own_notes(checkpoint: Checkpoint, reference: Checkpoint | None, options: ScoringOptions) -> list[Note]:
    """What the bytes alone say against the figures to come."""
    notes, manifest = [], read_manifest(checkpoint.folder)
    if manifest and (damaged := damaged_weights(checkpoint.folder, manifest)):
        text = f"{some(damaged)} changed or got damaged after rbln-quant wrote the folder. Write it again."
        notes.append(Note("damaged", text, severity="warning"))
    if reference and has_same_weights(checkpoint, reference):
        if options.has_gate or options.save:
            raise RblnQuantError(
                f"{checkpoint.folder.name} has the very weights of the reference, {reference.folder.name}, "
                "so a gate or "
                "a saved result would show nothing. Give the float model that it was made from as the reference."
            )
        text = "The reference has the same weights, so these figures leave out whatever those have lost."
        notes.append(Note("own_reference", text, severity="warning"))
    if manifest and reference and options.has_gate:
        _check_whole_loss_counts(manifest, reference)
    return notes


def _with_notes(evaluation: Evaluation, notes: Iterable[Note]) -> Evaluation:
    listed = list(notes)
    more, failures = noted(listed), evaluation["failures"] + texts(listed, "failure")
    return {
        **evaluation,
        "notes": evaluation["notes"] + more["notes"],
        "note_records": evaluation["note_records"] + more["note_records"],
        "failures": failures,
        "advice": evaluation["advice"] + texts(listed, "advice"),
        "passed": not failures,
    }


def _score(opened: Sequence[_Opened], options: ScoringOptions) -> list[_Scored]:
    reference = _open_reference(options, [each.manifest for each in opened if each.manifest])
    for data in filter(None, data_sources(options.data)):
        check_data(data, options.data_column, options, scoring=True)

    from ..runtime.device import resolve_device
    from ..runtime.loading import ModelLoader
    from .gates import gate_notes
    from .scores import score

    resolve_device(options.device)
    models, scored = [ModelLoader.as_stored(each.checkpoint) for each in opened], list[_Scored]()
    checkpoints = [model.source.checkpoint for model in models]
    reference = reference and reference.download(SETTINGS_FILES)
    with watching(*checkpoints, *filter(None, [reference])):
        own_notes = [_own_notes(checkpoint, reference, options) for checkpoint in checkpoints]
        evidence = [evidence_for(checkpoint, reference) for checkpoint in checkpoints]
        results, data_files = score(models, describe(reference) if reference else None, options)
    sources = [str(name or BUILT_IN) for name in data_sources(options.data)]
    for each, model, notes, found, (scores, observed) in zip(opened, models, own_notes, evidence, results, strict=True):
        manifest, notes = each.manifest, notes + observed.notes
        evaluation: Evaluation = {
            "checkpoint": each.name,
            "reference": str(options.reference) if reference else None,
            "reference_revision": reference.folder.revision if reference else None,
            "adapter": reference.adapter.folder.name if reference and reference.adapter else None,
            "data": MIXED_WITH.join(sources),
            "sources": sources,
            "quantization": model.scheme.to_dict() if model.scheme else None,
            "npu": npu_of(manifest) if manifest and not target_of(manifest).compiles_itself else None,
            "max_kl": options.max_kl,
            "min_cosine": options.min_cosine,
            "max_task_drop": options.max_task_drop,
            "max_answer_drop": options.max_answer_drop,
            "chat": options.chat,
            "share_text": options.share_text,
            "passed": True,
            "failures": [],
            "advice": [],
            "saved": options.save and each.is_ours,
            **scores,
            **noted([]),
            "evidence": {**found, "files": found["files"] | data_files},
        }
        failures = gate_notes(scores, observed, notes, options, is_first=not scored)
        evaluation = _with_notes(evaluation, [*notes, *failures])
        scored.append(_Scored(model, evaluation, observed))
    return scored


_MEASURED = {"max_kl", "min_cosine", "task_drop", "answers", "no_worse"}  # failures that a better model would mend


def _advised(scored: _Scored, manifest: Manifest | None, graph: GraphOptions) -> _Scored:
    from .advice import advice

    codes = {note["code"] for note in scored.evaluation["note_records"] if note["severity"] == "failure"}
    if not codes or not codes <= _MEASURED:
        return scored
    notes = advice(scored.evaluation, scored.model, manifest, graph)
    return replace(scored, evaluation=_with_notes(scored.evaluation, notes))


def _check_saving(opened: Sequence[_Opened], options: ScoringOptions) -> None:
    if options.save and not any(each.is_ours for each in opened):
        names = " or ".join(each.name for each in opened)
        raise RblnQuantError(f"--save writes only into a local folder that rbln-quant wrote, which {names} is not.")
    if options.save and len(opened) == 1 and not options.has_gate:
        check_keeps_failure(opened[0].checkpoint.folder.path)


def evaluate_checkpoint(options: EvaluateOptions) -> Evaluation:
    opened = _open(str(options.checkpoint), options)
    _check_saving([opened], options)
    (scored,) = _score([opened], options)
    scored = _advised(scored, opened.manifest, _graph([scored], npu=scored.evaluation["npu"]))
    if options.save:
        save_result(opened.checkpoint.folder.path, scored.evaluation, is_judged=options.has_gate)
    return scored.evaluation


def _candidate(scored: _Scored, graph: GraphOptions) -> Candidate:
    model, scheme = scored.model, scored.model.scheme
    architecture, target = (model.contents or model.source).architecture, model.target
    runs = not (scheme and npu_for(scheme).fp8) or npu_named(graph.npu).fp8
    try:
        target.check_model(architecture, graph.npu)
    except RblnQuantError:
        runs = False
    devices = fewest_devices(graph, architecture, scheme, target)
    if model.contents:
        devices = None if target.unsupported_on_npu(model.contents) else fewest_serving(graph, model.contents, target)
    return {
        **scored.evaluation,
        "npu": graph.npu,
        "size": model.source.checkpoint.size,
        "weights": memory(graph, architecture, scheme, target)["weights"],
        "num_devices": devices if runs else None,
    }


def _graph(scored: Sequence[_Scored], *, npu: str | None, length: int | None = None, batch: int = 1) -> GraphOptions:
    models = [each.model for each in scored]
    needs_rebel = any(model.target.compiles_itself or (model.scheme and npu_for(model.scheme).fp8) for model in models)
    length = length or min(DEFAULT_LENGTH, *(model.source.architecture.context for model in models))
    npu = npu or (REBEL if needs_rebel else ATOM).example
    return GraphOptions(npu=npu, max_seq_len=length, batch_size=batch)


def _comparison_notes(opened: Sequence[_Opened], scored: Sequence[_Scored]) -> list[str]:
    """A note that is not true of every candidate says whose it is."""
    by_name = {each.evaluation["checkpoint"]: each.evaluation["notes"] for each in scored}
    shared = [note for note in scored[0].evaluation["notes"] if all(note in notes for notes in by_name.values())]
    own = [f"{name}: {note}" for name, notes in by_name.items() for note in notes if note not in shared]
    for each, result in zip(opened, scored, strict=True):
        if each.manifest is None and result.model.scheme:
            own.append(f"{each.name} is scored as `rbln-quant convert` would write it: {result.model.scheme}.")
    return shared + own


def compare_checkpoints(options: CompareOptions) -> Comparison:
    opened = [_open(name, options) for name in options.names]
    _check_saving(opened, options)
    scored = _score(opened, options)

    from .gates import no_worse_failures, pairs

    observed = {name: result.observed for name, result in zip(options.names, scored, strict=True)}
    graph = _graph(scored, npu=options.npu, length=options.max_seq_len, batch=options.batch_size)
    paired = pairs(observed)
    if options.no_worse:
        scored[0] = replace(
            scored[0], evaluation=_with_notes(scored[0].evaluation, no_worse_failures(observed, paired))
        )
    scored = [_advised(result, each.manifest, graph) for result, each in zip(scored, opened, strict=True)]
    candidates = [_candidate(result, graph) for result in scored]
    chosen = smallest_passing(candidates, must_run=options.npu is not None) if options.choose else None
    failures = comparison_failures(candidates, choose=options.choose, chosen=chosen)
    comparison = Comparison(
        reference=str(options.reference),
        data=candidates[0]["data"],
        max_seq_len=graph.max_seq_len,
        batch_size=options.batch_size,
        candidates=candidates,
        pairs=paired,
        best=best_of(options.names, paired),
        choose=options.choose,
        chosen=chosen,
        verdict=verdict(candidates, paired),
        failures=failures,
        passed=not failures,
        notes=_comparison_notes(opened, scored) + list(map(str, npu_notes(options.npu))),
    )
    for each, result in zip(opened, scored, strict=True):
        if result.evaluation["saved"]:
            is_judged = options.judges(is_first=each is opened[0])
            save_result(each.checkpoint.folder.path, result.evaluation, comparison, is_judged=is_judged)
    return comparison
