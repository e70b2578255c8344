"""The windows and chats that are scored."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from ..data.builtin import prompt_records
from ..data.chats import UnusableChat, rendered
from ..data.prompts import thinking_settings
from ..data.scoring_set import builtin_windows, scoring_windows
from ..data.sources import DataSource, locate
from ..data.tokenizer import UnreadableTokenizer, added_tokens, load_tokenizer
from ..data.windows import UNCOUNTED, Samples, batched
from ..errors import RblnQuantError
from ..formats.companions import companions_in, is_licence
from ..formats.describe import Source
from ..formats.repository import Folder
from ..notes import Note
from ..options.data import data_sources
from ..options.groups import DEFAULT_SEQ_LEN, HubOptions
from ..options.scoring import ScoringOptions
from ..output.checksums import file_checksum
from ..output.evidence import checksums_of
from ..output.turn_ends import GENERATION_CONFIG
from ..runtime.runner import Inputs

_PASS_TOKENS = 8192  # that go through the blocks together, however many are scored


@dataclass(frozen=True)
class Batch:
    inputs: Inputs
    targets: Tensor  # the ids, less those that are not scored
    has_images: bool
    kind: str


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
        self._options, hub = options, options.part(HubOptions)
        self.located = [
            locate(name, options.data_column, hub, scoring=True) if name else None
            for name in data_sources(options.data)
        ]
        self.files = checksums_of(file for located in self.located if located for file in located.files)
        self.files |= checksums_of(located.folder for located in self.located if located and located.folder)
        tokenizers = (pair for pair in zip(models, map(_tokenizer, models), strict=True) if pair[1] is not None)
        self.tokenizer: Any
        self._reader, self.tokenizer = next(tokenizers, (models[-1], None))
        self._load = partial(_load_scored, models=models, options=options, embeds=embeds)
        self.kinds = self._load(self.located, self._reader, self.tokenizer)
        self.files |= checksums_of(file for samples in self.kinds for each in samples.pictured for file in each.files)

    def _tokens(self, data: Sequence[DataSource | None], model: Source, tokenizer: Any) -> object:
        try:
            return [samples.summary() for samples in self._load(data, model, tokenizer)]
        except RblnQuantError:
            return None

    def _writes_otherwise(self, tokenizer: Any) -> bool:
        """Whether this chat template changes the prompts, or the user's own chats."""
        own, reader = list(filter(None, self.located)), copy.deepcopy(self.tokenizer)
        reader.chat_template = tokenizer.chat_template
        if self._prompts(reader) != self._prompts(self.tokenizer):
            return True
        return self._tokens(own, self._reader, reader) != self._tokens(own, self._reader, self.tokenizer)

    def _tokens_differ(self, model: Source, tokenizer: Any) -> bool:
        if tokenizer is not None and self.tokenizer.get_vocab() != tokenizer.get_vocab():
            return True
        return self._tokens(self.located, model, tokenizer) != [samples.summary() for samples in self.kinds]

    def _prompts(self, tokenizer: Any) -> list[str]:
        """Some of each kind, if the models are asked anything through the template."""
        if not (self._options.answers or self._options.chat):
            return []
        prompts = []
        for record in prompt_records():
            chat = replace(record.value, settings=record.value.settings | thinking_settings(self._options))
            with suppress(UnusableChat):
                prompts.append(rendered(chat, tokenizer, prompting=True) if tokenizer.chat_template else "")
        return prompts

    def reading_notes(self, model: Source) -> Iterator[Note]:
        """Whether the model, in service, would be given what it was scored on."""
        if self.tokenizer is None or model is self._reader or _reads_alike(model, self._reader):
            return
        tokenizer = _tokenizer(model)
        unlike = "as the reference's does, so these figures are not those of the model in service."
        if tokenizer is not None and tokenizer.chat_template != self.tokenizer.chat_template:
            if self._writes_otherwise(tokenizer):
                yield Note("other_template", f"Its chat template does not write chats {unlike}", severity="warning")
            else:
                text = "Its chat template is not the reference's, with which any built-in chats were scored."
                is_tried = self._options.answers or self._options.chat
                yield Note("own_template", text, severity="info" if is_tried else "warning")
            tokenizer.chat_template = self.tokenizer.chat_template
        if self._tokens_differ(model, tokenizer):
            text = f"Its tokenizer or processor does not read the data {unlike}"
            yield Note("other_tokenizer", text, severity="warning")


def _load_scored(
    data: Sequence[DataSource | None],
    reader: Source,
    tokenizer: Any,
    *,
    models: Sequence[Source],
    options: ScoringOptions,
    embeds: bool,
) -> list[Samples]:
    """An embedding model may pool the end token that its tokenizer adds, so its windows have that too."""
    closing = added_tokens(tokenizer)[1] if embeds and tokenizer is not None else []
    length = options.seq_len or min(DEFAULT_SEQ_LEN, *(model.architecture.context for model in models))
    for model in models:
        if length > model.architecture.context and model.architecture.has_position_table:
            raise RblnQuantError(
                f"--seq-len {length} is more than the model's {model.architecture.context} positions: lower it."
            )
    length, count, kinds = max(1, length - len(closing)), options.samples, []
    for located in data:
        if located:
            kinds.append(scoring_windows(located, tokenizer, length=length, count=count, source=reader))
        else:
            with_recall = not any(model.embeds for model in models)
            kinds += builtin_windows(tokenizer, length=length, count=count, source=reader, with_recall=with_recall)
    for samples in kinds:
        _check_readable(samples, models)
    return [_answered(_closed(samples, closing)) for samples in kinds]


def _closed(samples: Samples, closing: list[int]) -> Samples:
    sequences, targets = ([window + closing for window in each] for each in (samples.sequences, samples.targets))
    return replace(samples, sequences=sequences, targets=targets)


def _check_readable(samples: Samples, models: Sequence[Source]) -> None:
    vocabulary = models[0].architecture.vocabulary
    if not all(0 <= token < vocabulary for window in samples.sequences for token in window):
        raise RblnQuantError(
            f"{samples.origin} has token ids outside the model's {vocabulary}. Tokenize it for this model."
        )
    for model in models:
        if samples.pictured and not model.architecture.sees_images:
            raise RblnQuantError(
                f"{samples.origin} has images, which {model.checkpoint.folder.name} cannot see. Score text instead."
            )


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
    for ids, targets in zip(batched(samples.sequences), batched(samples.targets), strict=True):
        yield Batch({"input_ids": ids}, targets, has_images=False, kind=samples.kind)
    for each in samples.pictured:
        yield Batch(
            {"input_ids": each.ids, **each.image},
            each.ids.where(each.answers, UNCOUNTED),
            has_images=True,
            kind=samples.kind,
        )
