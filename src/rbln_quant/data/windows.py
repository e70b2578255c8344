"""Records as token sequences of bounded length, each opening with one BOS if the model uses one."""

import hashlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..errors import RblnQuantError
from ..formats.describe import Source
from ..options.groups import DEFAULT_SAMPLES, DEFAULT_SEQ_LEN, CalibrationOptions
from ..results import DataRecord
from .records import SUFFIXES, Record, read_records, read_text
from .tokenizer import load_tokenizer

T = TypeVar("T")

BATCH_TOKENS = 2048
_FEWEST_TOKENS = 32
_CHARACTERS_PER_TOKEN = 64  # of the budget: larger corpora are thinned to this before they are tokenized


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

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))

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
            records.append(Record("messages", messages, "the built-in text"))
        else:
            records.append(Record("text", section, "the built-in text"))
    return records


def _rendered(record: Record, tokenizer: Any) -> str:
    if not tokenizer.chat_template:
        raise RblnQuantError(f"{record.where} holds chat messages, but the model has no chat template. Give it text.")
    try:
        return tokenizer.apply_chat_template(record.value, tokenize=False)
    except Exception as error:  # a template may raise anything
        raise RblnQuantError(f"The model's chat template rejects {record.where}: {error}") from None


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


def token_ids(record: Record, tokenizer: Any) -> list[int]:
    """With no special tokens but those that the record itself spells."""
    if record.kind == "input_ids":
        return record.value
    text = record.value if record.kind == "text" else _rendered(record, tokenizer)
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids


def _sequences(records: list[Record], tokenizer: Any, length: int, samples: int) -> list[list[int]]:
    """Plain texts are joined and then cut. A conversation or a list of ids is cut by itself."""
    bos = tokenizer.bos_token_id if tokenizer is not None else None
    if bos is not None and tokenizer("a").input_ids[:1] != [bos]:
        bos = None
    text, step = (
        "\n\n".join(record.value for record in records if record.kind == "text"),
        length * _CHARACTERS_PER_TOKEN,
    )
    text = "".join(text[start : start + step] for start in spread(range(0, len(text), step), samples))
    sequences = cut(token_ids(Record("text", text, ""), tokenizer), length, bos) if text else []
    if len(sequences) > samples:
        sequences.pop()  # the ragged one
    for record in spread([record for record in records if record.kind != "text"], samples * length // 8 + 1):
        sequences += cut(token_ids(record, tokenizer), length, bos)
    return sequences


def load_samples(source: Source, options: CalibrationOptions, effort: str) -> Samples:
    """Evenly spaced sequences, up to a budget of samples x seq-len tokens."""
    checkpoint, architecture = source.checkpoint, source.architecture
    length = options.seq_len or min(DEFAULT_SEQ_LEN, architecture.context)
    count, origin = options.samples or DEFAULT_SAMPLES[effort], str(options.data or "built-in")
    records = read_records(origin, options.data_column) if options.data else None
    try:
        tokenizer = load_tokenizer(source, ", give --data with input_ids, or quantize weights with --effort fast")
    except RblnQuantError:
        if records is None or any(record.kind != "input_ids" for record in records):
            raise
        tokenizer = None
    records = _builtin_records(tokenizer) if records is None else records
    for record in records:
        if record.kind == "input_ids" and not all(0 <= token < architecture.vocabulary for token in record.value):
            raise RblnQuantError(
                f"{record.where} has token ids outside the model's {architecture.vocabulary}. Tokenize it again."
            )

    found = Samples(origin, _sequences(records, tokenizer, length, count))
    if found.tokens < min(length, _FEWEST_TOKENS) or len(found.sequences) < (options.samples or 1):
        raise RblnQuantError(
            f"The calibration data ({origin}) is too little text: {found.tokens} tokens in {len(found.sequences)} "
            f"sequences, for {count} samples of {length}. Give more with --data, or lower --samples or --seq-len."
        )
    if max(map(max, found.sequences)) >= architecture.vocabulary:
        raise RblnQuantError(
            f"The tokenizer of {checkpoint.folder.name} has ids beyond vocab_size. Use the model's own."
        )
    return Samples(origin, spread(found.sequences, max(count, count * length * len(found.sequences) // found.tokens)))


def scoring_windows(data: str, tokenizer: Any, *, length: int, count: int) -> list[list[int]]:
    """The text's tokens, with no special ones added, cut into whole windows, of which `count` are used."""
    path = Path(data).expanduser()
    plain = path.is_file() and path.suffix.lower() not in SUFFIXES[2:]
    records = [Record("text", read_text(path), data)] if plain else read_records(data)
    ids = [token for record in records for token in token_ids(record, tokenizer)]
    if len(ids) < length:
        raise RblnQuantError(f"{data} is too little text: {len(ids)} tokens, for windows of {length}. Lower --seq-len.")
    return [ids[start : start + length] for start in spread(range(0, len(ids) - length + 1, length), count)]
