"""Records as token sequences of bounded length, each opening with one BOS if the model uses one."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..errors import RblnQuantError
from ..formats.describe import Source
from ..options.groups import DEFAULT_SAMPLES, DEFAULT_SEQ_LEN, CalibrationOptions, HubOptions
from ..results import DataRecord
from .chats import Chat
from .columns import Record
from .encoding import Encoder
from .locating import Located, locate
from .records import held_records, runs
from .tokenizer import load_tokenizer
from .variety import check_variety

T = TypeVar("T")

BATCH_TOKENS = 2048
_FEWEST_TOKENS = 32
_CHARACTERS_PER_TOKEN = 64  # of the budget: larger corpora are thinned to this before they are tokenized
_RUN_CHARACTERS_PER_TOKEN = 16  # of one window: what is read at each place in large data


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
    pictured: tuple[Any, ...] = ()

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))

    def batches(self, rank: int = 0, ranks: int = 1) -> list[dict[str, Tensor]]:
        """A rank's share, as arguments for the model: text first, then each sequence with images by itself."""
        text = [{"input_ids": ids} for ids in batched(self.sequences[rank::ranks])]
        first = (rank - len(self.sequences)) % ranks
        return text + [{"input_ids": each.ids, **each.image} for each in self.pictured[first::ranks]]

    def summary(self) -> DataRecord:
        digest = hashlib.sha256(json.dumps(self.sequences).encode()).hexdigest()
        return DataRecord(data=self.origin, sequences=len(self.sequences), tokens=self.tokens, sha256=digest)


def _builtin_records(tokenizer: Any) -> list[Record]:
    """Sections of builtin.txt. One whose paragraphs open with `User:` and `Assistant:` is a conversation."""
    text, records = (resources.files(__package__) / "builtin.txt").read_text("utf-8"), []
    for section in text.strip().split("\n=====\n"):
        if section.startswith("User: ") and tokenizer.chat_template:
            turns = (turn.split("\nAssistant: ") for turn in f"\n{section}".split("\nUser: ")[1:])
            pairs = (zip(("user", "assistant"), turn, strict=True) for turn in turns)
            messages = [{"role": role, "content": content} for pair in pairs for role, content in pair]
            records.append(Record("messages", Chat(messages), "the built-in text"))
        else:
            records.append(Record("text", section, "the built-in text"))
    return records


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


def _bos(tokenizer: Any) -> int | None:
    bos = tokenizer.bos_token_id if tokenizer is not None else None
    return bos if bos is not None and tokenizer("a").input_ids[:1] == [bos] else None


def _joined_text(records: list[Record]) -> str:
    return "\n\n".join(record.value for record in records if record.kind == "text")


def _sequences(records: list[Record], encoder: Encoder, *, length: int, count: int) -> tuple[list[list[int]], bool]:
    """Plain texts are joined and then cut; a chat or a list of ids is cut by itself. Also whether that took all."""
    bos, whole, step = _bos(encoder.tokenizer), _joined_text(records), length * _CHARACTERS_PER_TOKEN
    text = "".join(whole[start : start + step] for start in spread(range(0, len(whole), step), count))
    sequences = cut(encoder.ids(Record("text", text, "")), length, bos)
    complete = len(text) == len(whole) and len(sequences) <= count
    if len(sequences) > count:
        sequences.pop()  # the ragged one
    others = [record for record in records if record.kind != "text"]
    chosen = spread(others, count * length // 8 + 1)
    for record in chosen:
        sequences += cut(encoder.ids(record), length, bos)
    return sequences, complete and len(chosen) == len(others)


def _run_sequences(run: list[Record], encoder: Encoder, length: int) -> list[list[int]]:
    bos, limit = _bos(encoder.tokenizer), length * _CHARACTERS_PER_TOKEN
    sequences = cut(encoder.ids(Record("text", _joined_text(run), ""), limit), length, bos)
    if len(sequences) > 1 and len(sequences[-1]) < length:
        sequences.pop()
    for record in run:
        if record.kind != "text":
            sequences += cut(encoder.ids(record, limit), length, bos)
    return sequences


def _calibration_tokenizer(source: Source, records: list[Record] | None) -> Any:
    """None if there is none, and the records need none."""
    try:
        return load_tokenizer(source, ", give --data with input_ids, or quantize weights with --effort fast")
    except RblnQuantError:
        if records is None or any(record.kind != "input_ids" for record in records):
            raise
        return None


def _check_ids(records: list[Record], vocabulary: int) -> None:
    for record in records:
        if record.kind == "input_ids" and not all(0 <= token < vocabulary for token in record.value):
            raise RblnQuantError(f"{record.where} has token ids outside the model's {vocabulary}. Tokenize it again.")


def _candidates(source: Source, located: Located | None, *, length: int, count: int) -> Samples:
    """The sequences to choose from."""
    origin = located.name if located else "built-in"
    held = held_records(located) if located else None
    if located and not held:
        encoder, sequences, found = Encoder(None, origin), list[list[int]](), 0
        for run in runs(located, count=count, characters=length * _RUN_CHARACTERS_PER_TOKEN):
            if encoder.tokenizer is None and (not sequences or any(record.kind != "input_ids" for record in run)):
                encoder.tokenizer = _calibration_tokenizer(source, run)
            _check_ids(run, source.architecture.vocabulary)
            sequences += _run_sequences(run, encoder, length)
            found += 1
        exhausted = found < count
    else:
        records = held.records if held else None
        encoder = Encoder(_calibration_tokenizer(source, records), origin)
        records = _builtin_records(encoder.tokenizer) if records is None else records
        _check_ids(records, source.architecture.vocabulary)
        sequences, exhausted = _sequences(records, encoder, length=length, count=count)
        exhausted = exhausted and (not held or held.complete)
    notes = located.notes if located else ()
    return Samples(origin, sequences, exhausted=exhausted, notes=notes + encoder.notes())


def load_samples(source: Source, options: CalibrationOptions, effort: str, *, hub: HubOptions | None = None) -> Samples:
    """Evenly spaced sequences, up to a budget of samples x seq-len tokens."""
    checkpoint, architecture = source.checkpoint, source.architecture
    length = options.seq_len or min(DEFAULT_SEQ_LEN, architecture.context)
    count = options.samples or DEFAULT_SAMPLES[effort]
    located = locate(str(options.data), options.data_column, hub or HubOptions()) if options.data else None
    found = _candidates(source, located, length=length, count=count)
    too_few_tokens = found.tokens < min(length, _FEWEST_TOKENS)
    if too_few_tokens or len(found.sequences) < (options.samples or 1):
        way_out = "leave --data out" if too_few_tokens else f"lower --samples to {len(found.sequences)}"
        raise RblnQuantError(
            f"The calibration data ({found.origin}) is too little text: {found.tokens} tokens in "
            f"{len(found.sequences)} sequences, for {count} samples of {length}. Give more with --data, or {way_out}."
        )
    if max(map(max, found.sequences)) >= architecture.vocabulary:
        raise RblnQuantError(
            f"The tokenizer of {checkpoint.folder.name} has ids beyond vocab_size. Use the model's own."
        )
    chosen = spread(found.sequences, max(count, count * length * len(found.sequences) // found.tokens))
    if located:
        check_variety(chosen, found.origin)
    return replace(found, sequences=chosen, exhausted=found.exhausted and len(chosen) == len(found.sequences))


def scoring_windows(located: Located, tokenizer: Any, *, length: int, count: int) -> Samples:
    """The text's tokens, with no special ones added, cut into whole windows, of which `count` are used."""
    encoder, held = Encoder(tokenizer, located.name), held_records(located)
    groups: Iterable[list[Record]]
    if held is None:
        groups = runs(located, count=count, characters=length * _RUN_CHARACTERS_PER_TOKEN)
        limit = length * _CHARACTERS_PER_TOKEN
    else:
        groups, limit = [held.records], None
    windows, tokens = [], 0
    for group in groups:
        ids = [token for record in group for token in encoder.ids(record, limit)]
        starts = range(0, len(ids) - length + 1, length)
        windows += [ids[start : start + length] for start in starts]
        tokens += len(ids)
    notes = located.notes + encoder.notes()
    if not windows:
        way_out = f", or lower --seq-len to {tokens}" if 2 <= tokens < length else ""
        raise RblnQuantError(
            f"{located.name} is too little text: {tokens} tokens, for windows of {length}. Give more{way_out}."
        )
    exhausted = held is not None and held.complete and len(windows) <= count
    return Samples(located.name, spread(windows, count), exhausted=exhausted, notes=notes)
