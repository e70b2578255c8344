"""Records as token ids."""

from typing import Any

from ..errors import RblnQuantError
from .chats import UnusableChat, rendered
from .columns import Record


class Encoder:
    """Counts the chats that it has to skip."""

    def __init__(self, tokenizer: Any, origin: str) -> None:
        self.tokenizer, self.origin = tokenizer, origin
        self.chats, self.skipped, self.first_skipped = 0, 0, ""

    def ids(self, record: Record, limit: int | None = None) -> list[int]:
        """Of the first `limit` characters or ids, with no special tokens but those that the record itself spells."""
        if record.kind == "input_ids":
            return record.value[:limit]
        text = record.value if record.kind == "text" else self._chat_text(record)
        return self.tokenizer(text[:limit], add_special_tokens=False, verbose=False).input_ids if text else []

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
            self.skipped += 1
            self.first_skipped = self.first_skipped or f"The first is {record.where}: {error}."
            return ""

    def notes(self) -> tuple[str, ...]:
        """Refuses the data if most of its chats were skipped."""
        if not self.skipped:
            return ()
        count = f"{self.skipped} of {self.chats} chats read from {self.origin}"
        if 2 * self.skipped > self.chats:
            raise RblnQuantError(f"{count} cannot be used. {self.first_skipped} Fix them, or give --data plain text.")
        return (f"Skipped {count}. {self.first_skipped}",)
