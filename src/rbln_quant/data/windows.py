"""Records as token sequences of bounded length, each opening with one BOS if the model uses one."""

import hashlib
import itertools
import json
import math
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
from .chats import Chat, UnusableChat
from .columns import Record
from .encoding import Encoder
from .locating import Located, locate
from .overlap import BUILT_IN, sketch
from .pictured import Pictured
from .processor import ImageEncoder
from .records import Held, held_records, runs, text_length
from .tokenizer import load_tokenizer
from .variety import check_variety

T = TypeVar("T")

BATCH_TOKENS = 2048
BUILTIN_PICTURES = 16  # drawn for a model that sees images, beside the built-in text
_FEWEST_TOKENS = 32
_CHARACTERS_PER_TOKEN = 64  # of the budget: larger corpora are thinned to this before they are tokenized
_USUAL_CHARACTERS_PER_TOKEN = 4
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
    pictured: tuple[Pictured, ...] = ()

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
        count = len(self.sequences) + len(self.pictured)
        record = DataRecord(data=self.origin, sequences=count, tokens=self.tokens, sha256=digest.hexdigest())
        record["sketch"] = sketch(self.token_ids)
        if self.pictured:
            record["images"] = sum(sequence.images for sequence in self.pictured)
        return record


def _with_drawn_pictures(samples: Samples, source: Source, *, length: int, count: int) -> Samples:
    """The text alone will do, where the pictures cannot be had."""
    try:
        encoder = ImageEncoder(source, cheap=True)
        from .drawing import drawn_chats  # which imports Pillow

        pictured = []
        for image, question, answer in drawn_chats(count, seed=0):
            asked = {"role": "user", "content": [{"type": "image", "image": image}, question]}
            chat = Chat([asked, {"role": "assistant", "content": answer}])
            pictured.append(encoder.chat(chat, "a built-in picture", length))
    except RblnQuantError as error:
        cause = str(error)
    except UnusableChat as error:
        cause = f"The first cannot be used: {error}."
    else:
        return replace(samples, pictured=tuple(pictured))
    return replace(samples, notes=(*samples.notes, f"Calibrated on text alone, without the built-in pictures. {cause}"))


def _builtin_records(tokenizer: Any, file: str = "builtin.txt") -> list[Record]:
    """The file's sections. One whose paragraphs open with `User:` and `Assistant:` is a conversation."""
    text, records = (resources.files(__package__) / file).read_text("utf-8"), []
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


def _pictured_share(chats: int, text_windows: float, count: int) -> int:
    """How many samples go to chats with images: their share of the data, but some to each kind that it has."""
    if not chats or not text_windows:
        return min(chats, count)
    share = max(round(count * chats / (chats + text_windows)), count - math.ceil(text_windows))
    return min(chats, max(1, min(share, count - 1)))


def _candidates(source: Source, located: Located | None, *, length: int, count: int) -> Samples:
    """The text sequences to choose from, and the chosen chats with images."""
    origin = located.name if located else BUILT_IN
    held = held_records(located) if located else None
    encoder = Encoder(None, origin, source)
    if located and not held:
        sequences, chats, found, characters = list[list[int]](), list[Record](), 0, 0
        for run in runs(located, count=count, characters=length * _RUN_CHARACTERS_PER_TOKEN):
            if encoder.tokenizer is None and (not sequences or any(record.kind != "input_ids" for record in run)):
                encoder.tokenizer = _calibration_tokenizer(source, run)
            _check_ids(run, source.architecture.vocabulary)
            texts, pictured = encoder.separated(run)
            sequences += _run_sequences(texts, encoder, length)
            chats += pictured
            characters += sum(map(text_length, texts))
            found += 1
        exhausted = found < count
    else:
        records = held.records if held else None
        encoder.tokenizer = _calibration_tokenizer(source, records)
        records = _builtin_records(encoder.tokenizer) if records is None else records
        _check_ids(records, source.architecture.vocabulary)
        texts, chats = encoder.separated(records)
        sequences, exhausted = _sequences(texts, encoder, length=length, count=count)
        characters = sum(map(text_length, texts))
        exhausted = exhausted and (not held or held.complete)
    text_windows = characters / (length * _USUAL_CHARACTERS_PER_TOKEN) if sequences else 0
    chosen = spread(chats, _pictured_share(len(chats), text_windows, count))
    encoded = encoder.pictured(chosen, length)
    notes = (located.notes if located else ()) + encoder.notes()
    return Samples(origin, sequences, exhausted=exhausted and len(chosen) == len(chats), notes=notes, pictured=encoded)


def load_samples(source: Source, options: CalibrationOptions, effort: str, *, hub: HubOptions | None = None) -> Samples:
    """Evenly spaced sequences, up to a budget of samples x seq-len tokens. A chat with images takes one sample."""
    checkpoint, architecture = source.checkpoint, source.architecture
    length = options.seq_len or min(DEFAULT_SEQ_LEN, architecture.context)
    count = options.samples or DEFAULT_SAMPLES[effort]
    located = locate(str(options.data), options.data_column, hub or HubOptions()) if options.data else None
    found = _candidates(source, located, length=length, count=count)
    available = len(found.sequences) + len(found.pictured)
    too_few_tokens = found.tokens < min(length, _FEWEST_TOKENS)
    more_chats = found.pictured and not found.exhausted  # so only skipped ones, which have a note, are missing
    if too_few_tokens or (available < (options.samples or 1) and not more_chats):
        way_out = "leave --data out" if too_few_tokens else f"lower --samples to {available}"
        raise RblnQuantError(
            f"The calibration data ({found.origin}) is too little text: {found.tokens} tokens in "
            f"{available} sequences, for {count} samples of {length}. Give more with --data, or {way_out}."
        )
    if max(map(max, found.sequences), default=0) >= architecture.vocabulary:
        raise RblnQuantError(
            f"The tokenizer of {checkpoint.folder.name} has ids beyond vocab_size. Use the model's own."
        )
    left, text_tokens = count - len(found.pictured), max(1, sum(map(len, found.sequences)))
    chosen = spread(found.sequences, max(left, left * length * len(found.sequences) // text_tokens))
    samples = replace(found, sequences=chosen, exhausted=found.exhausted and len(chosen) == len(found.sequences))
    if located:
        check_variety(chosen, found.origin, found.pictured)
    elif architecture.sees_images and BUILTIN_PICTURES:
        return _with_drawn_pictures(samples, source, length=length, count=min(count, BUILTIN_PICTURES))
    return samples


def _builtin_scoring_text(tokenizer: Any) -> Held:
    records = _builtin_records(tokenizer, "scoring.txt")
    return Held([replace(each, value=f"{each.value}\n\n") if each.kind == "text" else each for each in records])


def scoring_windows(
    located: Located | None, tokenizer: Any, *, length: int, count: int, source: Source | None = None
) -> Samples:
    """The text's tokens, with no special ones added, cut into whole windows, of which `count` are used.

    If `source` sees images, so are up to `count` of the chats that have some. None stands for the built-in text.
    """
    name, held = (located.name, held_records(located)) if located else (BUILT_IN, _builtin_scoring_text(tokenizer))
    encoder = Encoder(tokenizer, name, source)
    groups: Iterable[list[Record]]
    if held is None:
        assert located
        groups = runs(located, count=count, characters=length * _RUN_CHARACTERS_PER_TOKEN)
        limit = length * _CHARACTERS_PER_TOKEN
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
