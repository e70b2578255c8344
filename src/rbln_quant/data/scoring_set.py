"""The windows that are scored, of each kind of text, and which of their tokens count."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ..errors import RblnQuantError
from ..formats.describe import Source
from ..notes import Note
from ..results import BUILT_IN, BUILT_IN_KINDS, TEXT_KINDS
from .builtin import scoring_records
from .chats import UnusableChat, answer_spans, rendered, shared_length, usual_role
from .columns import Record
from .readers import SMALL
from .recall import recall_windows
from .sources import CHARACTERS_PER_TOKEN, DataSource, LoadedRecords, load_records, text_length
from .tokenizer import load_tokenizer, opening
from .windows import UNCOUNTED, Encoder, Samples, cut, spread, window_places, within_budget

Window = list[tuple[int, int]]  # each token, and itself again or UNCOUNTED


def _chat_targets(record: Record, encoder: Encoder, ids: list[int], limit: int | None) -> list[int]:
    """The assistant's tokens, and the one that ends each of its turns. A chat with no answer counts whole."""
    render = partial(rendered, tokenizer=encoder.tokenizer)
    text, targets = render(record.value)[:limit], [UNCOUNTED] * len(ids)
    if not any(usual_role(message) == "assistant" for message in record.value.messages):
        return ids
    for span in answer_spans(record.value, render):
        if span[0] >= len(text):
            break
        start, end = (shared_length(ids, encoder.ids(Record("text", text[:place], record.where))) for place in span)
        targets[start : end + 1] = ids[start : end + 1]
    return targets


def _chat_windows(record: Record, encoder: Encoder, length: int, limit: int | None) -> list[Window]:
    """`limit` counts from the first answer."""
    if limit and encoder.tokenizer.chat_template:
        with suppress(UnusableChat):  # which the encoder counts
            spans = answer_spans(record.value, partial(rendered, tokenizer=encoder.tokenizer))
            limit += next((start for start, _ in spans), 0)
    ids, start = encoder.ids(record, limit), opening(encoder.tokenizer)
    if not ids:
        return []
    tokens = list(zip(ids, _chat_targets(record, encoder, ids, limit), strict=True))
    windows = ([(token, UNCOUNTED) for token in start] + tokens[place] for place in window_places(ids, length, start))
    return [window for window in windows if any(target != UNCOUNTED for _, target in window[1:])]


def _samples(
    held: LoadedRecords, encoder: Encoder, *, length: int, count: int, takes_short_text: bool = False
) -> tuple[Samples, int]:
    """Texts are joined and cut into whole windows, and a chat stands by itself. Also returns the tokens left over."""
    records, with_images = encoder.separated(held.records)
    is_large = not held.complete or sum(map(text_length, records)) > SMALL
    limit = length * CHARACTERS_PER_TOKEN if is_large else None
    joined = [token for record in records if record.kind != "messages" for token in encoder.ids(record, limit)]
    windows = [list(zip(ids, ids, strict=True)) for ids in cut(joined, length, opening(encoder.tokenizer))]
    left_over = 0
    if windows and len(windows[-1]) < length and not (takes_short_text and len(windows) == 1):
        left_over = len(windows.pop())
    for record in records:
        if record.kind == "messages":
            windows += _chat_windows(record, encoder, length, limit)
    chosen = within_budget(windows, length=length, count=count)
    samples = Samples(
        encoder.origin,
        [[token for token, _ in window] for window in chosen],
        targets=[[target for _, target in window] for window in chosen],
        exhausted=held.complete and len(chosen) == len(windows) and len(with_images) <= count,
        pictured=encoder.pictured(spread(with_images, count), length),
    )
    return replace(samples, notes=encoder.notes()), left_over


def _need_tokenizer(tokenizer: Any, source: Source | None) -> None:
    if tokenizer is None and source:
        load_tokenizer(source, ", or give --data with input_ids")  # which says what is wrong


def scoring_windows(
    located: DataSource, tokenizer: Any, *, length: int, count: int, source: Source | None = None
) -> Samples:
    """`count` windows' worth of the data, and up to `count` chats with images."""
    name, held = located.name, load_records(located, length=length, count=count)
    if any(record.kind != "input_ids" for record in held.records):
        _need_tokenizer(tokenizer, source)
    samples, tokens = _samples(held, Encoder(tokenizer, name, source), length=length, count=count)
    if not samples.count:
        way_out = f", or lower --seq-len to {tokens}" if 2 <= tokens < length else ""
        raise RblnQuantError(
            f"{name} is too little text: {tokens} tokens, for windows of {length}. Give more with --data{way_out}."
        )
    notes = located.notes + samples.notes
    if tokens and all(len(window) < length for window in samples.sequences):
        notes += (Note("short_text", f"The {tokens} tokens of plain text were not scored: a window takes {length}."),)
    return replace(samples, notes=notes, kind=f"./{name}" if name in BUILT_IN_KINDS else name)


def builtin_windows(tokenizer: Any, *, length: int, count: int, source: Source, with_recall: bool) -> list[Samples]:
    """Each kind gets a quarter of `count`, and at least the two windows that an interval needs."""
    _need_tokenizer(tokenizer, source)
    count, kinds = max(2, math.ceil(count / 4)), []
    for kind in TEXT_KINDS:
        held, encoder = LoadedRecords(scoring_records(kind, tokenizer)), Encoder(tokenizer, BUILT_IN, source)
        samples, _ = _samples(held, encoder, length=length, count=count, takes_short_text=True)
        if samples.count == 1:  # the window is too long for this text
            samples, _ = _samples(held, encoder, length=max(2, samples.tokens // 2), count=count, takes_short_text=True)
        kinds.append(replace(samples, kind=kind))
    if with_recall:
        kinds.append(recall_windows(Encoder(tokenizer, BUILT_IN, source), length=length, count=count))
    return kinds
