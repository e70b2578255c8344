"""Records as token sequences of bounded length, each opening with one BOS if the model uses one."""

import hashlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..errors import RblnQuantError
from ..formats.describe import Source
from ..notes import Note
from ..results import BUILT_IN, DataRecord
from .builtin import scoring_records
from .columns import Record
from .encoding import Encoder
from .locating import Located
from .overlap import sketch
from .pictured import Pictured
from .readers import SMALL
from .records import CHARACTERS_PER_TOKEN, Held, held_records, text_length
from .tokenizer import load_tokenizer, opened, opening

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
    pictured: tuple[Pictured, ...] = ()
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
    located: Located | None, tokenizer: Any, *, length: int, count: int, source: Source | None = None
) -> Samples:
    """`count` windows' worth of the data, and up to `count` chats with images. None stands for the built-in text."""
    name = located.name if located else BUILT_IN
    held = held_records(located, length=length, count=count) if located else Held(scoring_records(tokenizer))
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
