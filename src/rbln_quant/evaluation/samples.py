"""The windows and chats that are scored."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from ..data.sources import DataSource, locate
from ..data.tokenizer import UnreadableTokenizer, added_tokens, load_tokenizer
from ..data.windows import Samples, scoring_windows
from ..errors import RblnQuantError
from ..formats.companions import companions_in, is_licence
from ..formats.describe import Source
from ..formats.repository import Folder
from ..notes import Note
from ..options.groups import DEFAULT_SEQ_LEN, HubOptions, data_sources
from ..options.scoring import ScoringOptions
from ..output.checksums import file_checksum
from ..output.evidence import checksums_of
from ..output.turn_ends import GENERATION_CONFIG
from ..runtime.runner import Inputs
from .metrics import UNCOUNTED

_PASS_TOKENS = 8192  # that go through the blocks together, however many are scored


@dataclass(frozen=True)
class Batch:
    inputs: Inputs
    targets: Tensor  # the ids, less those that are not scored
    has_images: bool
    kind: str  # the source of its data


def _tokenizer(source: Source) -> Any:
    """None if it has none, which token ids do not need."""
    try:
        return load_tokenizer(source)
    except UnreadableTokenizer:
        return None


def _reads_alike(first: Source, second: Source) -> bool:
    """Whether their tokenizers, templates and processors are the same files."""

    def checksums(folder: Folder) -> dict[str, str]:
        files = [file for file in companions_in(folder) if file != GENERATION_CONFIG and not is_licence(file)]
        return {file: file_checksum(Path(folder.where(file))) for file in files}

    return checksums(first.checkpoint.folder) == checksums(second.checkpoint.folder)


class ScoredData:
    """Every model is given the same tokens: the reference's, or else those of the first that has a tokenizer."""

    def __init__(self, models: Sequence[Source], options: ScoringOptions, *, embeds: bool) -> None:
        """The reference, if there is one, is the first of `models`."""
        hub = options.part(HubOptions)
        self._data = [
            name and locate(name, options.data_column, hub, scoring=True) for name in data_sources(options.data)
        ]
        self.files = checksums_of(file for located in self._data if located for file in located.files)
        tokenizers = (pair for pair in zip(models, map(_tokenizer, models), strict=True) if pair[1] is not None)
        self.tokenizer: Any
        self._reader, self.tokenizer = next(tokenizers, (models[-1], None))
        self._load = partial(_load_scored, models=models, options=options, embeds=embeds)
        self.kinds = [self._load(located or None, self._reader, self.tokenizer) for located in self._data]
        self.files |= checksums_of(file for samples in self.kinds for each in samples.pictured for file in each.files)

    def _tokens_differ(self, model: Source, tokenizer: Any) -> bool:
        if tokenizer is not None and self.tokenizer.get_vocab() != tokenizer.get_vocab():
            return True
        try:
            own = [self._load(located or None, model, tokenizer).summary() for located in self._data]
        except RblnQuantError:
            return True
        return own != [samples.summary() for samples in self.kinds]

    def reading_notes(self, model: Source) -> Iterator[Note]:
        """Whether the model, in service, would be given what it was scored on."""
        if self.tokenizer is None or model is self._reader or _reads_alike(model, self._reader):
            return
        tokenizer = _tokenizer(model)
        if tokenizer is not None and tokenizer.chat_template != self.tokenizer.chat_template:
            yield Note(
                "other_template", "Its chat template is not the one that chats were scored with, the reference's."
            )
            tokenizer.chat_template = self.tokenizer.chat_template
        if self._tokens_differ(model, tokenizer):
            text = "Its tokenizer or processor does not read the data as the reference's does"
            yield Note(
                "other_tokenizer",
                f"{text}, so these figures are not those of the model in service.",
                severity="warning",
            )


def _load_scored(
    located: DataSource | None,
    reader: Source,
    tokenizer: Any,
    *,
    models: Sequence[Source],
    options: ScoringOptions,
    embeds: bool,
) -> Samples:
    """An embedding model may pool the end token that its tokenizer adds, so its windows have that too."""
    architecture = reader.architecture
    closing = added_tokens(tokenizer)[1] if embeds and tokenizer is not None else []
    length = options.seq_len or min(DEFAULT_SEQ_LEN, *(model.architecture.context for model in models))
    length = max(1, length - len(closing))
    samples = scoring_windows(located, tokenizer, length=length, count=options.samples, source=reader)
    if not all(0 <= token < architecture.vocabulary for window in samples.sequences for token in window):
        raise RblnQuantError(
            f"{samples.origin} has token ids outside the model's {architecture.vocabulary}. Tokenize it for this model."
        )
    for model in models:
        if samples.pictured and not model.architecture.sees_images:
            raise RblnQuantError(
                f"{samples.origin} has images, which {model.checkpoint.folder.name} cannot see. Score text instead."
            )
    return _answered(replace(samples, sequences=[window + closing for window in samples.sequences]))


def _answered(samples: Samples) -> Samples:
    """Of a chat with images only the answers are scored."""
    answered = tuple(each for each in samples.pictured if each.answers[1:].any())
    if len(answered) == len(samples.pictured):
        return samples
    if not answered and not samples.sequences:
        raise RblnQuantError(f"No chat in {samples.origin} has an answer to score. Add the assistant's messages.")
    note = f"{len(samples.pictured) - len(answered)} chats with images were not scored, as they have no answer."
    return replace(samples, pictured=answered, notes=(*samples.notes, Note("no_answer", note)))


def passes(kinds: Sequence[Samples]) -> list[list[Batch]]:
    found: list[list[Batch]] = []
    room = 0
    for batch in itertools.chain.from_iterable(map(_batches, kinds)):
        if batch.targets.numel() > room:
            found.append([])
            room = _PASS_TOKENS
        found[-1].append(batch)
        room -= batch.targets.numel()
    return found


def _batches(samples: Samples) -> Iterator[Batch]:
    for inputs in replace(samples, pictured=()).batches():
        yield Batch(inputs, inputs["input_ids"], has_images=False, kind=samples.origin)
    for each in samples.pictured:
        yield Batch(
            {"input_ids": each.ids, **each.image},
            each.ids.where(each.answers, UNCOUNTED),
            has_images=True,
            kind=samples.origin,
        )
