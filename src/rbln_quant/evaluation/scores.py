"""From a checkpoint, its reference and a text to the scores that suit the model: logits', embeddings', or both."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ..data.locating import locate
from ..data.tokenizer import added_tokens, load_tokenizer
from ..data.windows import Samples, batched, scoring_windows
from ..errors import RblnQuantError, some
from ..formats.describe import Source
from ..formats.plausibility import check_plausible
from ..options.commands import EvaluateOptions
from ..options.groups import DEFAULT_SEQ_LEN, HubOptions
from ..results import Measures, Scores
from ..runtime.device import resolve_device
from ..runtime.loading import Runnable
from ..runtime.states import Store
from .embeddings import cosines
from .logits import REFERENCE, token_means
from .streams import Streams, added, run_streams

_KEEP_THE_COSINE = ("Transformer", "Pooling", "Normalize")  # sentence-transformers' modules that are accounted for


def _check_comparable(models: list[Source], options: EvaluateOptions) -> None:
    ours, theirs = models[0].architecture, models[-1].architecture
    embeds = any(model.embeds for model in models)
    if theirs.vocabulary != ours.vocabulary or (embeds and theirs.hidden != ours.hidden):
        raise RblnQuantError(
            f"The reference has {theirs.vocabulary} tokens and {theirs.hidden} channels, and the checkpoint "
            f"{ours.vocabulary} and {ours.hidden}, so they are different models. "
            "Give the checkpoint's own source as --reference."
        )
    if ours.headless and len(models) == 1:
        raise RblnQuantError(
            f"{options.checkpoint} is a {ours.class_name}, which has no logits and so no perplexity. "
            "Give its source as --reference, to compare their embeddings."
        )
    if options.max_kl is not None and (ours.headless or theirs.headless):
        raise RblnQuantError("An embedding model has no logits to measure KL on: use --min-cosine, not --max-kl.")
    if options.min_cosine is not None and not embeds:
        raise RblnQuantError(f"{options.checkpoint} is not an embedding model: use --max-kl, not --min-cosine.")


def _samples(models: list[Source], options: EvaluateOptions, *, with_special_tokens: bool) -> Samples:
    """An embedding model may pool the end token that its tokenizer adds, so its windows have the special tokens."""
    architecture, data = models[0].architecture, str(options.data)
    try:
        tokenizer = load_tokenizer(models[0])
    except RblnQuantError:
        tokenizer = load_tokenizer(models[-1])
    opening, closing = added_tokens(tokenizer) if with_special_tokens else ([], [])
    length = options.seq_len or min(DEFAULT_SEQ_LEN, architecture.context)
    length = max(1, length - len(opening) - len(closing))
    located = locate(data, options.data_column, options.part(HubOptions), scoring=True)
    samples = scoring_windows(located, tokenizer, length=length, count=options.samples, source=models[0])
    windows = samples.sequences
    if not all(0 <= token < architecture.vocabulary for window in windows for token in window):
        raise RblnQuantError(
            f"{data} has token ids outside the model's {architecture.vocabulary}. Tokenize it for this model."
        )
    return _answered(replace(samples, sequences=[opening + window + closing for window in windows]))


def _answered(samples: Samples) -> Samples:
    """Of a chat with images only the answers are scored."""
    answered = tuple(each for each in samples.pictured if each.answers[1:].any())
    if len(answered) == len(samples.pictured):
        return samples
    if not answered and not samples.sequences:
        raise RblnQuantError(f"No chat in {samples.origin} has an answer to score. Add the assistant's messages.")
    note = f"{len(samples.pictured) - len(answered)} chats with images were not scored, as they have no answer."
    return replace(samples, pictured=answered, notes=(*samples.notes, note))


def _not_finite(what: str) -> RblnQuantError:
    return RblnQuantError(f"The {what} are not finite on this text. Check the checkpoint's scales and the reference.")


def _measures(streams: Streams, targets: dict[int, Tensor]) -> Measures:
    means = token_means(streams, targets)
    if not all(math.isfinite(mean.loss + mean.kl) for mean in means.values()):
        raise _not_finite("logits")
    perplexities = {name: float(torch.tensor(mean.loss, dtype=torch.float64).exp()) for name, mean in means.items()}
    whole, compared = list(streams.parts)[-1], streams.reference is not None
    return Measures(
        tokens=sum(int((ids >= 0).sum()) for ids in targets.values()),
        perplexity=perplexities[whole],
        reference_perplexity=perplexities.get(REFERENCE),
        kl=max(0.0, means[whole].kl) if compared else None,
        top1=means[whole].top1 if compared else None,
        kl_by_source=added({part: means[part].kl for part in streams.parts}) if compared else None,
    )


def _score_logits(scores: Scores, streams: Streams, samples: Samples) -> None:
    """The main figures are the text's, or the answers' about images if there is nothing else."""
    text = dict(enumerate(batched(samples.sequences)))
    answers = {len(text) + n: each.ids.where(each.answers, -1) for n, each in enumerate(samples.pictured)}
    if answers:
        scores["images"] = images = _measures(streams, answers)
        scores.update(images)
    if text:
        scores.update(_measures(streams, text))


def _score_embeddings(scores: Scores, streams: Streams, models: list[Source]) -> None:
    assert streams.reference
    modules = models[0].checkpoint.sentence_modules
    if not modules.pooling:
        modules = models[-1].checkpoint.sentence_modules
    if not modules.pooling:
        scores["notes"].append("No sentence-transformers file says how to pool, so the last token is the embedding.")
    if later := [kind for kind in modules.kinds if kind not in _KEEP_THE_COSINE]:
        scores["notes"].append(f"The cosine is of the pooled embeddings, before these modules: {some(later)}.")
    found = cosines(streams.whole, streams.reference, modules.pooling or ["lasttoken"])
    if not found.isfinite().all():
        raise _not_finite("embeddings")
    scores["cosine"], scores["worst_cosine"] = float(found.mean()), float(found.min())


@torch.no_grad()
def score(model: Runnable, reference: Source | None, options: EvaluateOptions) -> Scores:
    models = [model.source, reference] if reference else [model.source]
    _check_comparable(models, options)
    suspect = check_plausible(reference) if reference else []
    has_logits = not any(source.architecture.headless for source in models)
    samples = _samples(models, options, with_special_tokens=not has_logits)
    batches = samples.batches()
    with tempfile.TemporaryDirectory(prefix="rbln-quant-") as folder:
        store = Store(Path(folder), options.memory, resolve_device(options.device))
        streams = run_streams(model, reference, batches=batches, store=store)
        scores = Scores(
            tokens=samples.tokens,
            perplexity=None,
            reference_perplexity=None,
            kl=None,
            top1=None,
            kl_by_source=None,
            images=None,
            cosine=None,
            worst_cosine=None,
            layers=streams.layers,
            notes=list(samples.notes),
        )
        if has_logits:
            _score_logits(scores, streams, samples)
        if reference and any(source.embeds for source in models):
            _score_embeddings(scores, streams, models)
    scores["notes"] += suspect
    return scores
