"""Records as token sequences of bounded length, each opening with one BOS."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..errors import RblnQuantError
from ..formats.describe import Source
from ..notes import Note
from ..results import DataRecord
from .chats import UnusableChat, rendered
from .columns import Record
from .images import image_parts, placed
from .overlap import sketch
from .processor import ImageEncoder, ImageSample, placeholder_ids
from .tokenizer import opened


class Encoder:
    """Counts the chats that it has to skip."""

    def __init__(self, tokenizer: Any, origin: str, source: Source | None = None) -> None:
        self.tokenizer, self.origin, self.source = tokenizer, origin, source
        self.sees = source is not None and source.architecture.sees_images
        self.placeholders = placeholder_ids(source) if source else frozenset()
        self.chats, self.skipped, self.first_skipped = 0, 0, ""
        self.first_unseen = ""  # a record whose image column goes unused

    def ids(self, record: Record, limit: int | None = None) -> list[int]:
        """Of the first `limit` characters or ids, with no special tokens but those that the record itself spells."""
        if record.kind == "input_ids":
            ids = record.value[:limit]
        else:
            text = record.value if record.kind == "text" else self._chat_text(record)
            ids = self.tokenizer(text[:limit], add_special_tokens=False, verbose=False).input_ids if text else []
        return [token for token in ids if token not in self.placeholders] if self.placeholders else ids

    def separated(self, records: list[Record]) -> tuple[list[Record], list[Record]]:
        """The records for `ids`, and the chats for `pictured`, with each image in its place and none yet decoded."""
        texts, pictured = [], []
        for record in records:
            if self.sees and record.kind == "messages" and (record.images or image_parts(record.value)):
                self.chats += 1
                try:
                    pictured.append(replace(record, value=placed(record.value, record.images, record.folder)))
                except UnusableChat as error:
                    self._skip(record, error)
            else:
                texts.append(record)
                if record.images:
                    self.first_unseen = self.first_unseen or record.where
        return texts, pictured

    def pictured(self, records: list[Record], length: int) -> tuple[ImageSample, ...]:
        if not records or self.source is None:
            return ()
        encoder, found = ImageEncoder(self.source), []
        for tried, record in enumerate(records, 1):
            try:
                found.append(encoder.chat(record.value, record.where, length))
            except UnusableChat as error:
                self._skip(record, error)
                if 2 * (tried - len(found)) > len(records):
                    raise RblnQuantError(
                        f"Most of the chats with images in {self.origin} cannot be used. One is {record.where}: "
                        f"{error}. Fix them, or check the model's processor files."
                    ) from None
        return tuple(found)

    def _skip(self, record: Record, error: UnusableChat) -> None:
        self.skipped += 1
        self.first_skipped = self.first_skipped or f"The first is {record.where}: {error}."

    def _chat_text(self, record: Record) -> str:
        if not self.tokenizer.chat_template:
            raise RblnQuantError(
                f"{record.where} holds chat messages, but the model has no chat template. "
                "Give it text, or name a column of text with --data-column."
            )
        self.chats += 1
        try:
            return rendered(record.value, self.tokenizer)
        except UnusableChat as error:
            self._skip(record, error)
            return ""

    def notes(self) -> tuple[Note, ...]:
        """Refuses the data if most of its chats were skipped."""
        notes = []
        if self.skipped:
            count = f"{self.skipped} of {self.chats} chats read from {self.origin}"
            if 2 * self.skipped > self.chats:
                raise RblnQuantError(
                    f"{count} cannot be used. {self.first_skipped} Fix them, or give --data plain text."
                )
            notes.append(
                Note(
                    "chats_skipped",
                    f"Skipped {count}. {self.first_skipped}",
                    shared=f"Skipped {self.skipped} of {self.chats} chats.",
                )
            )
        if self.first_unseen:
            cause = "only a chat has a place for an image" if self.sees else "the model cannot see images"
            notes.append(
                Note(
                    "images_unused",
                    f"Images beside the text, as in {self.first_unseen}, were left out: {cause}.",
                    shared=f"Images beside the text were left out: {cause}.",
                )
            )
        return tuple(notes)


T = TypeVar("T")
S = TypeVar("S", bound=Sequence[Any])

BATCH_TOKENS = 2048
UNCOUNTED = -1  # in place of the id of a token that is not scored


def spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` items, evenly spaced."""
    return list(items) if count >= len(items) else [items[i * len(items) // count] for i in range(count)]


def batched(sequences: Sequence[Sequence[int]]) -> list[Tensor]:
    """Batches [sequences, length] of equal-length sequences, so that nothing is ever padded."""
    batches: list[Tensor] = []
    for length, group in itertools.groupby(sorted(sequences, key=len), key=len):
        batches += torch.tensor(list(group)).split(max(1, BATCH_TOKENS // length))
    return batches


@dataclass(frozen=True)
class Samples:
    origin: str
    sequences: list[list[int]]
    exhausted: bool = False  # all the data was used, so more --samples would give no more
    notes: tuple[Note, ...] = ()
    pictured: tuple[ImageSample, ...] = ()
    sources: tuple[str, ...] = ()  # if `origin` joins several
    kind: str = ""  # under which it is scored
    targets: list[list[int]] = field(
        default_factory=list
    )  # for scoring: the sequences, less the tokens that do not count

    @property
    def count(self) -> int:
        return len(self.sequences) + len(self.pictured)

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences)) + sum(sequence.ids.numel() for sequence in self.pictured)

    @property
    def token_ids(self) -> list[list[int]]:
        return [*self.sequences, *(sequence.ids[0].tolist() for sequence in self.pictured)]

    @property
    def pixels(self) -> int:
        """In bytes."""
        return sum(values.nbytes for sequence in self.pictured for values in sequence.image.values())

    def batches(self, rank: int = 0, ranks: int = 1) -> list[dict[str, Tensor]]:
        """A rank's share, as arguments for the model: text first, then each sequence with images by itself."""
        text = [{"input_ids": ids} for ids in batched(self.sequences[rank::ranks])]
        first = (rank - len(self.sequences)) % ranks
        return text + [{"input_ids": each.ids, **each.image} for each in self.pictured[first::ranks]]

    def summary(self) -> DataRecord:
        digest = hashlib.sha256(json.dumps(self.sequences).encode())
        for sequence in self.pictured:
            digest.update(sequence.digest())
        record = DataRecord(
            data=self.origin,
            sources=list(self.sources or [self.origin]),
            sequences=self.count,
            tokens=self.tokens,
            sha256=digest.hexdigest(),
        )
        record["sketch"] = sketch(self.token_ids)
        if self.pictured:
            record["images"] = sum(sequence.images for sequence in self.pictured)
        return record


def window_places(ids: list[int], length: int, start: list[int]) -> Iterator[slice]:
    """What follows `start` in each window of at most `length` tokens; only the last may be shorter."""
    place, step = 0, max(1, length - len(start))
    while True:
        while start and ids[place : place + len(start)] == start:
            place += len(start)
        if place >= len(ids):
            return
        yield slice(place, place + step)
        place += step


def cut(ids: list[int], length: int, start: list[int]) -> list[list[int]]:
    return [opened(ids[place], start) for place in window_places(ids, length, start)]


def within_budget(sequences: list[S], *, length: int, count: int) -> list[S]:
    """Evenly spaced ones, of about as many tokens as `count` whole windows."""
    return spread(sequences, max(count, count * length * len(sequences) // max(1, sum(map(len, sequences)))))
