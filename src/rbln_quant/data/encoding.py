"""Records as token ids."""

from dataclasses import replace
from typing import Any

from ..errors import RblnQuantError
from ..formats.describe import Source
from ..notes import Note
from .chats import UnusableChat, rendered
from .columns import Record
from .image_chats import image_parts, placed
from .pictured import Pictured
from .processor import ImageEncoder, placeholder_ids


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

    def pictured(self, records: list[Record], length: int) -> tuple[Pictured, ...]:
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
