"""Records as token sequences of bounded length, each opening with one BOS."""

import hashlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..errors import RblnQuantError
from ..formats.describe import Source
from ..notes import Note
from ..results import BUILT_IN, DataRecord
from .builtin import scoring_records
from .chats import UnusableChat, rendered
from .columns import Record
from .images import image_parts, placed
from .overlap import sketch
from .processor import ImageEncoder, ImageSample, placeholder_ids
from .readers import SMALL
from .sources import CHARACTERS_PER_TOKEN, DataSource, LoadedRecords, load_records, text_length
from .tokenizer import load_tokenizer, opened, opening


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

BATCH_TOKENS = 2048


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


def cut(ids: list[int], length: int, start: list[int]) -> list[list[int]]:
    """Windows of at most `length` tokens that each open with `start`; only the last may be shorter."""
    windows, place, step = list[list[int]](), 0, max(1, length - len(start))
    while True:
        while start and ids[place : place + len(start)] == start:
            place += len(start)
        if place >= len(ids):
            return windows
        windows.append(opened(ids[place : place + step], start))
        place += step


def within_budget(sequences: list[list[int]], *, length: int, count: int) -> list[list[int]]:
    """Evenly spaced ones, of about as many tokens as `count` whole windows."""
    return spread(sequences, max(count, count * length * len(sequences) // max(1, sum(map(len, sequences)))))


def _windows_of(records: list[Record], encoder: Encoder, length: int, limit: int | None) -> tuple[list[list[int]], int]:
    """Texts are joined and cut into whole windows, and a chat stands by itself. Also returns the tokens left over."""
    start = opening(encoder.tokenizer)
    joined = [token for record in records if record.kind != "messages" for token in encoder.ids(record, limit)]
    windows = cut(joined, length, start)
    left_over = len(windows.pop()) if windows and len(windows[-1]) < length else 0
    for record in records:
        if record.kind == "messages":
            windows += [window for window in cut(encoder.ids(record, limit), length, start) if len(window) > 1]
    return windows, left_over


def scoring_windows(
    located: DataSource | None, tokenizer: Any, *, length: int, count: int, source: Source | None = None
) -> Samples:
    """`count` windows' worth of the data, and up to `count` chats with images. None stands for the built-in text."""
    name = located.name if located else BUILT_IN
    held = load_records(located, length=length, count=count) if located else LoadedRecords(scoring_records(tokenizer))
    if tokenizer is None and source and any(record.kind != "input_ids" for record in held.records):
        load_tokenizer(source, ", or give --data with input_ids")  # which says what is wrong
    encoder = Encoder(tokenizer, name, source)
    texts, chats = encoder.separated(held.records)
    is_large = not held.complete or sum(map(text_length, texts)) > SMALL
    windows, tokens = _windows_of(texts, encoder, length, limit=length * CHARACTERS_PER_TOKEN if is_large else None)
    pictured = encoder.pictured(spread(chats, count), length)
    notes = (located.notes if located else ()) + encoder.notes()
    if tokens and (pictured or windows) and all(len(window) < length for window in windows):
        notes += (Note("short_text", f"The {tokens} tokens of plain text were not scored: a window takes {length}."),)
    if not windows and not pictured:
        way_out = f", or lower --seq-len to {tokens}" if 2 <= tokens < length else ""
        raise RblnQuantError(
            f"{name} is too little text: {tokens} tokens, for windows of {length}. Give more with --data{way_out}."
        )
    chosen = within_budget(windows, length=length, count=count)
    exhausted = held.complete and len(chosen) == len(windows) and len(chats) <= count
    return Samples(name, chosen, exhausted=exhausted, notes=notes, pictured=pictured)
