"""The windows and chats that are scored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ..data.locating import locate
from ..data.tokenizer import added_tokens, load_tokenizer
from ..data.windows import Samples, scoring_windows
from ..errors import RblnQuantError
from ..formats.describe import Source
from ..options.groups import DEFAULT_SEQ_LEN, HubOptions
from ..options.scoring import ScoringOptions
from ..runtime.runner import Inputs
from .tally import UNCOUNTED

_PASS_TOKENS = 8192  # that go through the blocks together, however many are scored


@dataclass(frozen=True)
class Batch:
    inputs: Inputs
    targets: Tensor  # the ids, less those that are not scored
    has_images: bool


def shared_tokenizer(models: Sequence[Source]) -> Any:
    """The first model's, or else the last one's, which is the reference."""
    try:
        return load_tokenizer(models[0])
    except RblnQuantError:
        return load_tokenizer(models[-1])


def load_scored(models: Sequence[Source], tokenizer: Any, options: ScoringOptions, *, embeds: bool) -> Samples:
    """An embedding model may pool the end token that its tokenizer adds, so its windows have the special tokens."""
    architecture = models[0].architecture
    opening, closing = added_tokens(tokenizer) if embeds else ([], [])
    length = options.seq_len or min(DEFAULT_SEQ_LEN, *(model.architecture.context for model in models))
    length = max(1, length - len(opening) - len(closing))
    located = None
    if options.data is not None:
        located = locate(str(options.data), options.data_column, options.part(HubOptions), scoring=True)
    samples = scoring_windows(located, tokenizer, length=length, count=options.samples, source=models[0])
    if not all(0 <= token < architecture.vocabulary for window in samples.sequences for token in window):
        raise RblnQuantError(
            f"{samples.origin} has token ids outside the model's {architecture.vocabulary}. Tokenize it for this model."
        )
    for model in models:
        if samples.pictured and not model.architecture.sees_images:
            raise RblnQuantError(
                f"{samples.origin} has images, which {model.checkpoint.folder.name} cannot see. Score text instead."
            )
    return _answered(replace(samples, sequences=[opening + window + closing for window in samples.sequences]))


def _answered(samples: Samples) -> Samples:
    """Of a chat with images only the answers are scored."""
    answered = tuple(each for each in samples.pictured if each.answers[1:].any())
    if len(answered) == len(samples.pictured):
        return samples
    if not answered and not samples.sequences:
        raise RblnQuantError(f"No chat in {samples.origin} has an answer to score. Add the assistant's messages.")
    note = f"{len(samples.pictured) - len(answered)} chats with images were not scored, as they have no answer."
    return replace(samples, pictured=answered, notes=(*samples.notes, note))


def passes(samples: Samples) -> list[list[Batch]]:
    found: list[list[Batch]] = []
    room = 0
    for batch in _batches(samples):
        if batch.targets.numel() > room:
            found.append([])
            room = _PASS_TOKENS
        found[-1].append(batch)
        room -= batch.targets.numel()
    return found


def _batches(samples: Samples) -> Iterator[Batch]:
    for inputs in replace(samples, pictured=()).batches():
        yield Batch(inputs, inputs["input_ids"], has_images=False)
    for each in samples.pictured:
        yield Batch({"input_ids": each.ids, **each.image}, each.ids.where(each.answers, UNCOUNTED), has_images=True)
