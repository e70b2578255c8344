"""The sequences that are calibrated on: how many, which of each source, and whether they are varied enough."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..errors import RblnQuantError
from ..formats.describe import Source
from ..notes import Note
from ..options.groups import DEFAULT_SEQ_LEN, CalibrationOptions, HubOptions
from ..results import BUILT_IN, MIXED_WITH
from .builtin import calibration_records, picture_chats
from .chats import UnusableChat
from .columns import Record
from .processor import ImageEncoder, ImageSample
from .readers import SMALL
from .sources import CHARACTERS_PER_TOKEN, DataSource, load_records, locate, text_length
from .tokenizer import load_tokenizer, opening
from .windows import Encoder, Samples, cut, spread, within_budget

_PHRASE = 8  # tokens: long enough that even single bytes seldom repeat by chance
_FEWEST_PHRASES = 48  # fewer say nothing about the text
# With fewer different phrases than the key, the average one may come no more often than the value.
# Text with more than the last key passes, as chats that share a long system prompt do.
_MOST_REPEATS = {400: 5, 2048: 20}
_FEW_TOKENS, _THEIR_SHARE = 3, 0.9


def _sameness(sequences: list[list[int]]) -> str | None:
    phrases, total = set[tuple[int, ...]](), 0
    for ids in sequences:
        for start in range(len(ids) - _PHRASE + 1):
            total += 1
            if len(phrases) < max(_MOST_REPEATS):
                phrases.add(tuple(ids[start : start + _PHRASE]))
    needed = max(min(enough, total / repeats) for enough, repeats in _MOST_REPEATS.items())
    if total >= _FEWEST_PHRASES and len(phrases) < needed:
        return f"of its {total} runs of {_PHRASE} tokens, only {len(phrases)} differ"
    counts = Counter(token for ids in sequences for token in ids[1:])  # without any BOS
    commonest = counts.most_common(_FEW_TOKENS)
    share = sum(count for _, count in commonest) / max(1, counts.total())
    if counts.total() >= _FEWEST_PHRASES // 2 and share > _THEIR_SHARE:
        return f"{share:.0%} of it is made of no more than {_FEW_TOKENS} different tokens"
    return None


def _repetition(pictured: Sequence[ImageSample]) -> str | None:
    """The same question about many images is varied enough."""
    different = len({sequence.digest() for sequence in pictured})
    if len(pictured) > min(_MOST_REPEATS.values()) * different:
        return f"of its {len(pictured)} chats with images, only {different} differ"
    return None


def check_variety(sequences: list[list[int]], origin: str, pictured: Sequence[ImageSample] = ()) -> None:
    """Weights fitted to repeated text reproduce that text, and so report a small error, while they ruin all else."""
    if cause := _sameness(sequences) or _repetition(pictured):
        raise RblnQuantError(
            f"The calibration data ({origin}) is too uniform: {cause}. A model calibrated on it would fail on other "
            "text. Give varied text with --data, or leave --data out to use the built-in text."
        )


BUILTIN_PICTURES = 16  # for a model that sees images, beside the built-in text
# By effort: tokens for each input of the widest linear, and the fewest and most samples.
_BUDGETS = {"fast": (0, 32, 32), "balanced": (16, 32, 128), "best": (64, 128, 512)}
_FEWEST_TOKENS = 32
_USUAL_CHARACTERS_PER_TOKEN = 4


def default_samples(widest: int, effort: str) -> int:
    per_input, fewest, most = _BUDGETS[effort]
    return min(most, max(fewest, math.ceil(per_input * widest / DEFAULT_SEQ_LEN)))


def _with_builtin_pictures(samples: Samples, source: Source, *, length: int, count: int) -> Samples:
    """The text alone will do, where the pictures cannot be had."""
    try:
        encoder = ImageEncoder(source, cheap=True)
        pictured = [encoder.chat(chat, "a built-in picture", length) for chat in picture_chats()[:count]]
    except RblnQuantError as error:
        cause = str(error)
    except UnusableChat as error:
        cause = f"The first cannot be used: {error}."
    else:
        return replace(samples, pictured=(*samples.pictured, *pictured))
    shared = "Calibrated without the built-in pictures."
    return replace(samples, notes=(*samples.notes, Note("no_pictures", f"{shared} {cause}", shared=shared)))


def _joined_text(records: list[Record]) -> str:
    return "\n\n".join(record.value for record in records if record.kind == "text")


def _sequences(records: list[Record], encoder: Encoder, *, length: int, count: int) -> tuple[list[list[int]], bool]:
    """Plain texts are joined and then cut; a chat or a list of ids is cut by itself. Also whether that took all."""
    bos, whole, step = opening(encoder.tokenizer), _joined_text(records), length * CHARACTERS_PER_TOKEN
    text = "".join(whole[start : start + step] for start in spread(range(0, len(whole), step), count))
    sequences = cut(encoder.ids(Record("text", text, "")), length, bos)
    complete = len(text) == len(whole) and len(sequences) <= count
    if len(sequences) > count:
        sequences.pop()  # the ragged one
    others = [record for record in records if record.kind != "text"]
    chosen = spread(others, count * length // 8 + 1)
    for record in chosen:
        sequences += cut(encoder.ids(record, SMALL), length, bos)
    return sequences, complete and len(chosen) == len(others)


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


def _image_share(chats: int, text_windows: float, count: int) -> int:
    """How many samples go to chats with images: their share of the data, but some to each kind that it has."""
    if not chats or not text_windows:
        return min(chats, count)
    share = max(round(count * chats / (chats + text_windows)), count - math.ceil(text_windows))
    return min(chats, max(1, min(share, count - 1)))


def _candidates(source: Source, located: DataSource | None, *, length: int, count: int) -> Samples:
    """The text sequences to choose from, and the chosen chats with images."""
    origin = located.name if located else BUILT_IN
    held = load_records(located, length=length, count=count) if located else None
    encoder = Encoder(_calibration_tokenizer(source, held.records if held else None), origin, source)
    records = held.records if held else calibration_records(encoder.tokenizer)
    _check_ids(records, source.architecture.vocabulary)
    texts, chats = encoder.separated(records)
    sequences, exhausted = _sequences(texts, encoder, length=length, count=count)
    characters, exhausted = sum(map(text_length, texts)), exhausted and (not held or held.complete)
    text_windows = characters / (length * _USUAL_CHARACTERS_PER_TOKEN) if sequences else 0
    chosen = spread(chats, _image_share(len(chats), text_windows, count))
    encoded = encoder.pictured(chosen, length)
    notes = (located.notes if located else ()) + encoder.notes()
    return Samples(origin, sequences, exhausted=exhausted and len(chosen) == len(chats), notes=notes, pictured=encoded)


def _too_little(found: Samples, *, length: int, count: int, way_out: str) -> RblnQuantError:
    return RblnQuantError(
        f"The calibration data ({found.origin}) is too little text: {found.tokens} tokens in {found.count} "
        f"sequences, for {count} samples of {length}. Give more with --data, or {way_out}."
    )


def _chosen(source: Source, located: DataSource | None, *, length: int, count: int) -> Samples:
    """Evenly spaced sequences, up to a budget of count x length tokens. A chat with images takes one sample."""
    found = _candidates(source, located, length=length, count=count)
    if found.tokens < min(length, _FEWEST_TOKENS):
        raise _too_little(found, length=length, count=count, way_out="leave --data out")
    if max(map(max, found.sequences), default=0) >= source.architecture.vocabulary:
        raise RblnQuantError(
            f"The tokenizer of {source.checkpoint.folder.name} has ids beyond vocab_size. Use the model's own."
        )
    chosen = within_budget(found.sequences, length=length, count=count - len(found.pictured))
    if located:
        check_variety(chosen, found.origin, found.pictured)
    return replace(found, sequences=chosen, exhausted=found.exhausted and len(chosen) == len(found.sequences))


def _shares(count: int, among: int) -> list[int]:
    return [count // among + (number < count % among) for number in range(among)]


def _mixed(source: Source, data: list[DataSource | None], *, length: int, count: int) -> Samples:
    """Equal shares of the budget. What a short source leaves of its own goes to the others."""
    shares = _shares(count, len(data))
    parts = [_chosen(source, each, length=length, count=share) for each, share in zip(data, shares, strict=True)]
    longer = [number for number, part in enumerate(parts) if not part.exhausted]
    left = (
        share - math.ceil(part.tokens / length) for part, share in zip(parts, shares, strict=True) if part.exhausted
    )
    for number, more in zip(longer, _shares(sum(max(0, each) for each in left), len(longer)), strict=True):
        if more:
            parts[number] = _chosen(source, data[number], length=length, count=shares[number] + more)
    return Samples(
        MIXED_WITH.join(part.origin for part in parts),
        [ids for part in parts for ids in part.sequences],
        sources=tuple(part.origin for part in parts),
        exhausted=all(part.exhausted for part in parts),
        notes=tuple(note for part in parts for note in part.notes),
        pictured=tuple(each for part in parts for each in part.pictured),
    )


def load_samples(source: Source, options: CalibrationOptions, effort: str, *, hub: HubOptions | None = None) -> Samples:
    length = options.seq_len or min(DEFAULT_SEQ_LEN, source.architecture.context)
    count = options.samples or default_samples(source.widest, effort)
    data = [locate(name, options.data_column, hub or HubOptions()) if name else None for name in options.data_sources]
    if count < len(data):
        raise RblnQuantError(f"--samples {count} is fewer than the {len(data)} sources of --data: raise it.")
    samples = _mixed(source, data, length=length, count=count)
    more_chats = samples.pictured and not samples.exhausted  # so only skipped ones, which have a note, are missing
    if samples.count < (options.samples or 1) and not more_chats:
        raise _too_little(samples, length=length, count=count, way_out=f"lower --samples to {samples.count}")
    if None in data and source.architecture.sees_images and BUILTIN_PICTURES:
        return _with_builtin_pictures(samples, source, length=length, count=min(count, BUILTIN_PICTURES))
    return samples
