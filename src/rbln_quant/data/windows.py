"""Records as token sequences of bounded length, each opening with one BOS if the model uses one."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..errors import RblnQuantError
from ..formats.describe import Source
from ..results import DataRecord
from .builtin import scoring_records
from .columns import Record
from .encoding import Encoder
from .locating import Located
from .overlap import BUILT_IN, sketch
from .pictured import Pictured
from .records import Held, held_records, runs

T = TypeVar("T")

BATCH_TOKENS = 2048
CHARACTERS_PER_TOKEN = 64  # of the budget: larger corpora are thinned to this before they are tokenized
RUN_CHARACTERS_PER_TOKEN = 16  # of one window: what is read at each place in large data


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
    notes: tuple[str, ...] = ()
    pictured: tuple[Pictured, ...] = ()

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
        record = DataRecord(data=self.origin, sequences=self.count, tokens=self.tokens, sha256=digest.hexdigest())
        record["sketch"] = sketch(self.token_ids)
        if self.pictured:
            record["images"] = sum(sequence.images for sequence in self.pictured)
        return record


def cut(ids: list[int], length: int, bos: int | None) -> list[list[int]]:
    """Windows of at most `length` tokens; only the last may be shorter."""
    opening = [] if bos is None else [bos]
    windows, start = list[list[int]](), 0
    while True:
        while start < len(ids) and ids[start] == bos:
            start += 1
        if start >= len(ids):
            return windows
        stop = start + length - len(opening)
        windows.append(opening + ids[start:stop])
        start = stop


def scoring_windows(
    located: Located | None, tokenizer: Any, *, length: int, count: int, source: Source | None = None
) -> Samples:
    """The text's tokens, with no special ones added, cut into whole windows, of which `count` are used.

    If `source` sees images, so are up to `count` of the chats that have some. None stands for the built-in text.
    """
    name, held = (located.name, held_records(located)) if located else (BUILT_IN, Held(scoring_records(tokenizer)))
    encoder = Encoder(tokenizer, name, source)
    groups: Iterable[list[Record]]
    if held is None:
        assert located
        groups = runs(located, count=count, characters=length * RUN_CHARACTERS_PER_TOKEN)
        limit = length * CHARACTERS_PER_TOKEN
    else:
        groups, limit = [held.records], None
    windows, chats, tokens = [], [], 0
    for group in groups:
        texts, with_images = encoder.separated(group)
        chats += with_images
        ids = [token for record in texts for token in encoder.ids(record, limit)]
        starts = range(0, len(ids) - length + 1, length)
        windows += [ids[start : start + length] for start in starts]
        tokens += len(ids)
    pictured = encoder.pictured(spread(chats, count), length)
    notes = (located.notes if located else ()) + encoder.notes()
    if pictured and tokens and not windows:
        notes += (f"The {tokens} tokens of text without images were not scored: a window takes {length}.",)
    if not windows and not pictured:
        way_out = f", or lower --seq-len to {tokens}" if 2 <= tokens < length else ""
        raise RblnQuantError(
            f"{name} is too little text: {tokens} tokens, for windows of {length}. Give more with --data{way_out}."
        )
    exhausted = held is not None and held.complete and max(len(windows), len(chats)) <= count
    return Samples(name, spread(windows, count), exhausted=exhausted, notes=notes, pictured=pictured)
