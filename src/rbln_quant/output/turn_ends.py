"""The tokens at which a model's answers end, as its files tell without a tokenizer."""

from typing import Any

from ..formats.companions import has_chat_template, has_tokenizer
from ..formats.describe import Source
from ..formats.repository import Folder
from ..formats.tokenizer_files import TOKENIZER, TOKENIZER_CONFIG
from ..results import Settings

GENERATION_CONFIG = "generation_config.json"


def _settings(folder: Folder, file: str) -> Settings:
    return folder.json(file) if folder.exists(file) else {}


def stored_generation_settings(source: Source) -> Settings:
    return _settings(source.checkpoint.folder, GENERATION_CONFIG)


def end_tokens(source: Source) -> list[int]:
    places = (stored_generation_settings(source), source.architecture.outer, source.architecture.config)
    ends: Any = next((found for place in places if (found := place.get("eos_token_id")) is not None), [])
    return ends if isinstance(ends, list) else [ends]


def may_lack_turn_end(source: Source) -> bool:
    """False where the files plainly agree, which spares the seconds that transformers takes. No template is plain."""
    folder = source.checkpoint.folder
    if not has_tokenizer(folder):
        return False
    if source.checkpoint.adapter or has_chat_template(folder):
        return True
    settings, ends = _settings(folder, TOKENIZER_CONFIG), end_tokens(source)
    added = _settings(folder, TOKENIZER).get("added_tokens") or ()
    return settings.get("eos_token") not in (None, *(each.get("content") for each in added if each.get("id") in ends))
