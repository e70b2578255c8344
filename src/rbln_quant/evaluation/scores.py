"""From checkpoints, their reference and a text to the scores that suit them: logits', embeddings', and tasks'."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..data.overlap import overlap_warning
from ..data.tokenizer import load_tokenizer
from ..data.windows import Samples
from ..declaration import as_tuple
from ..errors import RblnQuantError, some
from ..formats.companions import SentenceModules
from ..formats.describe import Source
from ..formats.files import local_path
from ..formats.plausibility import check_plausible
from ..notes import Note
from ..options.groups import HubOptions
from ..options.scoring import ScoringOptions
from ..output.evidence import checksums_of
from ..output.manifest import read_manifest
from ..progress import track
from ..results import Scores, TaskScore
from ..runtime.attention import CAPPED
from ..runtime.device import float32_arithmetic, resolve_device
from ..runtime.loading import ModelLoader
from ..runtime.runner import Runner
from ..runtime.states import Store
from .gates import score_difference
from .metrics import MetricAccumulator, Observed, by_token, cosines, no_measures, not_finite
from .samples import Batch, ScoredData, passes
from .streams import ScoredModel, run_streams

if TYPE_CHECKING:
    from .tasks import Outcome

_KEEP_THE_COSINE = ("Transformer", "Pooling", "Normalize")  # sentence-transformers' modules that are accounted for


def _check_comparable(model: Source, reference: Source | None, options: ScoringOptions) -> None:
    name, ours, theirs = model.checkpoint.folder.name, model.architecture, (reference or model).architecture
    embeds = model.embeds or (reference or model).embeds
    if theirs.vocabulary != ours.vocabulary or (embeds and theirs.hidden != ours.hidden):
        raise RblnQuantError(
            f"The reference has {theirs.vocabulary} tokens and {theirs.hidden} channels, and {name} "
            f"{ours.vocabulary} and {ours.hidden}, so they are different models. "
            "Give the checkpoint's own source as --reference."
        )
    if ours.headless and reference is None:
        raise RblnQuantError(
            f"{name} is a {ours.class_name}, which has no logits and so no perplexity. "
            "Give its source as --reference, to compare their embeddings."
        )
    if options.max_kl is not None and (ours.headless or theirs.headless):
        raise RblnQuantError("An embedding model has no logits to measure KL on: use --min-cosine, not --max-kl.")
    if options.tasks and (ours.headless or theirs.headless):
        raise RblnQuantError("An embedding model has no logits to answer questions with: drop --tasks.")
    if options.min_cosine is not None and not embeds:
        raise RblnQuantError(f"{name} is not an embedding model: use --max-kl, not --min-cosine.")


def _pooling(model: Source, reference: Source | None) -> SentenceModules | None:
    if reference is None or not (model.embeds or reference.embeds):
        return None
    own = model.checkpoint.sentence_modules
    return own if own.pooling else reference.checkpoint.sentence_modules


def _pooling_notes(modules: SentenceModules) -> list[Note]:
    notes = []
    if not modules.pooling:
        notes.append(
            Note("pooling", "No sentence-transformers file says how to pool, so the last token is the embedding.")
        )
    if later := [kind for kind in modules.kinds if kind not in _KEEP_THE_COSINE]:
        notes.append(Note("pooling", f"The cosine is of the pooled embeddings, before these modules: {some(later)}."))
    return notes


def _observe(
    observed: list[Observed], reference: Runner | None, batches: list[Batch], *, store: Store, has_logits: bool
) -> None:
    """One pass. A model's head is in memory only while that model is scored."""
    ours, theirs = run_streams([each.subject for each in observed], reference, [b.inputs for b in batches], store)
    for each, parts in zip(observed, ours, strict=True):
        for number, batch in enumerate(track(batches, "Scoring", unit="step") if has_logits else ()):
            found = by_token(parts, theirs, number, batch.targets)
            for tally in [each.images] if batch.has_images else [each.text, each.by_kind[batch.kind]]:
                tally.add(found, batch.targets)
        if each.modules and theirs:
            each.cosines.append(cosines(list(parts.values())[-1], theirs, each.modules.pooling or ["lasttoken"]))
        each.subject.runner.release_head()
        for stream in parts.values():
            stream.states.clear()
    if theirs:
        theirs.runner.release_head()
        theirs.states.clear()


def _dropped(ours: "Outcome", theirs: "Outcome") -> bool:
    marks = {"ours": torch.tensor(ours.by_question), "reference": torch.tensor(theirs.by_question)}
    return score_difference("", marks, are_marks=True)["better"] == "reference"


def _task_scores(ours: dict[str, "Outcome"], theirs: dict[str, "Outcome"]) -> dict[str, TaskScore]:
    return {
        name: TaskScore(
            metric=outcome.metric,
            samples=len(outcome.by_question),
            accuracy=outcome.accuracy,
            stderr=outcome.stderr,
            reference_accuracy=theirs[name].accuracy if theirs else None,
            reference_stderr=theirs[name].stderr if theirs else None,
            dropped=bool(theirs) and _dropped(outcome, theirs[name]),
        )
        for name, outcome in ours.items()
    }


def _scores(observed: Observed, kinds: list[Samples], reference_tasks: dict[str, "Outcome"]) -> Scores:
    """The main figures are the text's, or the answers' about images if there is nothing else."""
    images = observed.images.measures() if observed.images.tokens else None
    main = observed.text.measures() if observed.text.tokens else images
    scores = Scores(
        **main or no_measures(sum(each.tokens for each in kinds), sum(each.count for each in kinds)),
        by_position=observed.text.by_position(),
        images=images,
        by_kind={kind: tally.measures() for kind, tally in observed.by_kind.items() if tally.tokens},
        tasks=_task_scores(observed.tasks, reference_tasks),
        cosine=None,
        worst_cosine=None,
        layers=observed.subject.layers(),
    )
    if observed.modules:
        found = torch.cat(observed.cosines)
        if not found.isfinite().all():
            raise not_finite("embeddings")
        scores["cosine"], scores["worst_cosine"] = float(found.mean()), float(found.min())
        observed.notes += _pooling_notes(observed.modules)
    return scores


def _overlap_notes(model: Source, kinds: list[Samples]) -> list[Note]:
    manifest = read_manifest(model.checkpoint.folder)
    runs: list[Any] = [manifest, *manifest["history"]] if manifest else []
    calibrations = [run["calibration"] for run in runs if run.get("calibration")]
    found = (overlap_warning(data, each.origin, each.token_ids) for data in calibrations for each in kinds)
    return [note for note in found if note][:1]


def _observer(model: ModelLoader, reference: Source | None, data: ScoredData, device: torch.device) -> Observed:
    subject = ScoredModel(model, reference, device)
    notes = [*data.reading_notes(model.source), *_overlap_notes(model.source, data.kinds)]
    return Observed(
        subject=subject,
        modules=_pooling(model.source, reference),
        text=MetricAccumulator(subject.parts),
        images=MetricAccumulator(subject.parts),
        by_kind={samples.origin: MetricAccumulator(subject.parts) for samples in data.kinds},
        notes=notes + [note for samples in data.kinds for note in samples.notes],
    )


@float32_arithmetic()
def score(
    models: Sequence[ModelLoader], reference: Source | None, options: ScoringOptions
) -> tuple[list[tuple[Scores, Observed]], dict[str, str]]:
    """The reference runs once, in float32 with its weights decoded exactly, and no activation or KV rounding.

    Also returns the checksums of the data's files.
    """
    sources = [model.source for model in models]
    for source in sources:
        _check_comparable(source, reference, options)
    everything, device = [reference, *sources] if reference else sources, resolve_device(options.device)
    has_logits = not any(source.architecture.headless for source in everything)
    data = ScoredData(everything, options, embeds=not has_logits)
    if options.tasks:
        from .tasks import load_tasks, run_tasks

        tokenizer = data.tokenizer or load_tokenizer(sources[0])
        tasks = load_tasks(options, options.part(HubOptions))
        data.files |= checksums_of([*filter(Path.is_file, map(local_path, as_tuple(options.tasks))), *tasks.files])
    suspect = check_plausible(reference) if reference else []

    observed = [_observer(model, reference, data, device) for model in models]
    runner, every_pass = Runner(reference, device, CAPPED) if reference else None, passes(data.kinds)
    with tempfile.TemporaryDirectory(prefix="rbln-quant-") as folder:
        store = Store(Path(folder), options.memory, device)
        for batches in track(every_pass, "Evaluating", unit="step", show=len(every_pass) > 1):
            _observe(observed, runner, batches, store=store, has_logits=has_logits)

    theirs: dict[str, Outcome] = {}
    if options.tasks:
        theirs = run_tasks(tasks, ModelLoader.in_float(reference), tokenizer, device) if reference else {}
        for each, model in zip(observed, models, strict=True):
            each.tasks = run_tasks(tasks, model, tokenizer, device)
    for each in observed:
        each.notes += suspect
    return [(_scores(each, data.kinds, theirs), each) for each in observed], data.files
