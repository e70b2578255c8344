"""From checkpoints, their reference and a text to the scores that suit them: logits', embeddings', and answers'."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..data.overlap import overlap_warning
from ..data.windows import Samples
from ..errors import RblnQuantError, some
from ..formats.companions import SentenceModules
from ..formats.describe import Source
from ..formats.plausibility import check_plausible
from ..notes import Note
from ..options.scoring import ScoringOptions
from ..output.manifest import read_manifest
from ..progress import track
from ..results import RECALL, TEXT_KINDS, Scores, TaskScore
from ..runtime.attention import CAPPED
from ..runtime.device import float32_arithmetic, resolve_device
from ..runtime.loading import ModelLoader
from ..runtime.runner import Runner
from ..runtime.states import Store
from .answers import ComparedAnswers, most_cached_tokens
from .gates import score_difference
from .metrics import MetricAccumulator, Observed, RecallTally, by_token, cosines, no_measures, not_finite
from .passages import Passages
from .questions import Questions
from .samples import Batch, ScoredData, passes
from .streams import ScoredModel, run_streams

if TYPE_CHECKING:
    from .tasks import Outcome

_KEEP_THE_COSINE = ("Transformer", "Pooling", "Normalize")  # sentence-transformers' modules that are accounted for


def _asking(options: ScoringOptions) -> str:
    return "--tasks" if options.tasks else "--answers"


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
    if (options.tasks or options.answers) and (ours.headless or theirs.headless):
        raise RblnQuantError(f"An embedding model has no logits to answer questions with: drop {_asking(options)}.")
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


def _tallies(observed: Observed, batch: Batch) -> list[MetricAccumulator | RecallTally]:
    if batch.has_images:
        return [observed.images]
    if batch.kind == RECALL:
        return [observed.recall]
    both: list[MetricAccumulator | RecallTally] = [observed.text, observed.by_kind[batch.kind]]
    return [*both, observed.built_in] if batch.kind in TEXT_KINDS else both


def _observe(
    observed: list[Observed], reference: Runner | None, batches: list[Batch], *, store: Store, has_logits: bool
) -> None:
    """One pass. A model's head is in memory only while that model is scored."""
    ours, theirs = run_streams([each.subject for each in observed], reference, [b.inputs for b in batches], store)
    for each, parts in zip(observed, ours, strict=True):
        for number, batch in enumerate(track(batches, "Scoring", unit="step") if has_logits else ()):
            found = by_token(parts, theirs, number, batch.targets)
            for tally in _tallies(each, batch):
                tally.add(found, batch.targets)
            if theirs and not batch.has_images:
                whole = each.subject.parts[-1]
                each.passages.see(batch, found[whole], number=number, ours=parts[whole], theirs=theirs)
        if each.modules and theirs:
            each.cosines.append(cosines(list(parts.values())[-1], theirs, each.modules.pooling or ["lasttoken"]))
        each.subject.runner.release_head()
        for stream in parts.values():
            stream.states.clear()
    if theirs:
        theirs.runner.release_head()
        theirs.states.clear()


def _task_score(ours: "Outcome", theirs: "Outcome | None") -> TaskScore:
    drop = None
    if theirs:
        marks = {"reference": torch.tensor(theirs.by_question), "ours": torch.tensor(ours.by_question)}
        drop = score_difference("", marks, are_marks=True)
    return TaskScore(
        metric=ours.metric,
        samples=len(ours.by_question),
        accuracy=ours.accuracy,
        stderr=ours.stderr,
        reference_accuracy=theirs.accuracy if theirs else None,
        reference_stderr=theirs.stderr if theirs else None,
        dropped=bool(drop and drop["better"] == "reference"),
        drop_interval=drop["interval"] if drop else None,
    )


def _scores(observed: Observed, kinds: list[Samples], reference_tasks: dict[str, "Outcome"]) -> Scores:
    """The main figures are the text's, or the answers' about images if there is nothing else."""
    images = observed.images.measures() if observed.images.tokens else None
    main = observed.text.measures() if observed.text.tokens else images
    scores = Scores(
        **main or no_measures(sum(each.tokens for each in kinds), sum(each.count for each in kinds)),
        by_position=observed.text.by_position(),
        images=images,
        by_kind={kind: tally.measures() for kind, tally in observed.by_kind.items() if tally.tokens},
        passages=observed.passages.found(),
        recall=observed.recall.measures(),
        answers=None,
        tasks={name: _task_score(ours, reference_tasks.get(name)) for name, ours in observed.tasks.items()},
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
    by_origin: dict[str, list[list[int]]] = {}
    for each in kinds:
        by_origin.setdefault(each.origin, []).extend(each.token_ids)
    found = (overlap_warning(data, origin, ids) for data in calibrations for origin, ids in by_origin.items())
    return [note for note in found if note][:1]


def _observer(model: ModelLoader, reference: Source | None, data: ScoredData, device: torch.device) -> Observed:
    subject = ScoredModel(model, reference, device)
    notes = [*data.reading_notes(model.source), *_overlap_notes(model.source, data.kinds)]
    by_kind = {samples.kind: MetricAccumulator(subject.parts) for samples in data.kinds}
    return Observed(
        subject=subject,
        modules=_pooling(model.source, reference),
        text=MetricAccumulator(subject.parts),
        images=MetricAccumulator(subject.parts),
        by_kind=by_kind,
        recall=RecallTally(by_kind.get(RECALL) or MetricAccumulator(subject.parts)),
        built_in=MetricAccumulator(subject.parts),
        passages=Passages(data.tokenizer),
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
    in_float = ModelLoader.in_float(reference) if reference else None
    questions = Questions(data, everything, options)
    cached_tokens = most_cached_tokens(questions.prompts, questions.new_tokens)
    for loader in filter(None, [in_float, *models] if options.tasks or options.answers else ()):
        loader.check_whole_fits(device, _asking(options), cached_tokens=cached_tokens)
    for_all = questions.notes + (check_plausible(reference) if reference else [])

    observed = [_observer(model, reference, data, device) for model in models]
    runner, every_pass = Runner(reference, device, CAPPED) if reference else None, passes(data.kinds)
    with tempfile.TemporaryDirectory(prefix="rbln-quant-") as folder:
        store = Store(Path(folder), options.memory, device)
        for batches in track(every_pass, "Evaluating", unit="step", show=len(every_pass) > 1):
            _observe(observed, runner, batches, store=store, has_logits=has_logits)

    their_tasks, their_replies = questions.ask(in_float, device) if in_float else ({}, [])
    if cut_off := [name for name, outcome in their_tasks.items() if outcome.still_thinking > 0.5]:
        text = f"On {some(cut_off)}, the reference mostly ran out of tokens in its thoughts. Raise --max-new-tokens."
        for_all = [*for_all, Note("long_thoughts", text, severity="warning")]
    results = []
    for each, model in zip(observed, models, strict=True):
        each.tasks, replies = questions.ask(model, device)
        each.notes += for_all
        scores = _scores(each, data.kinds, their_tasks)
        if replies:
            each.answers = ComparedAnswers(questions.prompts, replies, their_replies)
            scores["answers"] = each.answers.measures(data.tokenizer, questions.new_tokens)
            each.notes += each.answers.notes()
        results.append((scores, each))
    return results, data.files | questions.files
