"""A checkpoint's tokenizer."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers

from ..errors import RblnQuantError
from ..formats.checkpoint import CONFIG
from ..formats.companions import has_tokenizer
from ..formats.describe import Source
from ..formats.files import write_json
from ..formats.tokenizer_files import TOKENIZER, write_companions
from ..output.layout import float_config
from ..output.turn_ends import end_tokens, stored_generation_settings
from ..results import Settings
from .chats import Chat, UnusableChat, rendered

_ANSWER = "To the north."


@contextmanager
def output_files(source: Source) -> Iterator[Path]:
    """A folder with the output's small files, and so with none of the checkpoint's code."""
    with tempfile.TemporaryDirectory() as name:
        copy = Path(name)
        write_companions(source.checkpoint, copy, relabelled=bool(source.architecture.relabelling))
        write_json(copy / CONFIG, float_config(source))
        yield copy


class UnreadableTokenizer(RblnQuantError):
    """There is none, or transformers cannot load it."""


def load_tokenizer(source: Source, way_out: str = "") -> Any:
    """As transformers will load it from the output folder, with the processor's chat template if there is one."""
    folder, cause = source.checkpoint.folder, "it has no tokenizer files"
    if has_tokenizer(folder):
        with output_files(source) as copy:
            try:
                tokenizer = transformers.AutoTokenizer.from_pretrained(copy, trust_remote_code=False)
                if source.architecture.sees_images:
                    settings, _ = transformers.ProcessorMixin.get_processor_dict(copy)
                    tokenizer.chat_template = settings.get("chat_template") or tokenizer.chat_template
                return tokenizer
            except Exception as error:  # tokenizers raises bare Exceptions
                cause = f"its tokenizer does not load ({error})"
    if folder.exists("tekken.json") and not folder.exists(TOKENIZER):
        raise UnreadableTokenizer(
            f"Text cannot be read for {folder.name}: {cause}. For tekken.json, run `pip install "
            f"mistral-common`{way_out}."
        )
    raise UnreadableTokenizer(
        f"Text cannot be read for {folder.name}: {cause}. Copy the base model's tokenizer files there{way_out}."
    )


def added_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before a text, and after it."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, special = encoded.input_ids, encoded.special_tokens_mask
    own = [position for position, flag in enumerate(special) if not flag]
    if not own:
        return [], []
    return ids[: own[0]], ids[own[-1] + 1 :]


def _rendered_probe(tokenizer: Any) -> str:
    """A short chat that ends in an answer. Empty if there is no template that takes it."""
    turns = [("user", "Which way?"), ("assistant", _ANSWER)]
    try:
        chat = Chat([{"role": role, "content": text} for role, text in turns])
        return rendered(chat, tokenizer) if tokenizer.chat_template else ""
    except UnusableChat:
        return ""


def opening(tokenizer: Any) -> list[int]:
    """What starts every sequence: whatever the tokenizer puts first, or else the BOS that its chat template does.

    Some tokenizers give the name of BOS to the token that opens each turn, which plain text does not start with.
    """
    if tokenizer is None:
        return []
    if added := added_tokens(tokenizer)[0]:
        return added
    bos, text = tokenizer.bos_token, _rendered_probe(tokenizer)
    opens_turns = bos and text.count(bos) > 1 and bos != tokenizer.eos_token
    return [tokenizer.bos_token_id] if bos and text.lstrip().startswith(bos) and not opens_turns else []


def opened(ids: list[int], start: list[int]) -> list[int]:
    """With the tokenizer's `opening` at its start, once."""
    while start and ids[: len(start)] == start:
        ids = ids[len(start) :]
    return start + ids


def _turn_end(tokenizer: Any) -> int | None:
    """The special token that the chat template puts right after an answer."""
    after = _rendered_probe(tokenizer).rpartition(_ANSWER)[2].strip()
    first = tokenizer(after, add_special_tokens=False).input_ids[:1]
    return first[0] if first and first[0] in getattr(tokenizer, "added_tokens_decoder", ()) else None


def generation_settings(source: Source, tokenizer: Any) -> Settings:
    """generation_config.json, with every token that ends an answer."""
    ends = [*end_tokens(source), tokenizer.eos_token_id, _turn_end(tokenizer)]
    known = [token for token in dict.fromkeys(ends) if token is not None and token < source.architecture.vocabulary]
    return stored_generation_settings(source) | {"eos_token_id": known}
