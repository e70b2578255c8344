"""What an output needs so that transformers 5 tokenizes as the source's tokenizer.json does.

transformers 5 rebuilds a tokenizer from the rules of the class that tokenizer_config.json names, unless it knows the
model_type for a wrong label. Only its generic class takes tokenizer.json as it is.
"""

import json
from pathlib import Path

from ..families.dense import SENTENCEPIECE_TOKENIZER
from ..results import Settings
from .checkpoint import Checkpoint
from .companions import Overlay, has_chat_template, template_setting
from .files import write_json
from .repository import Folder

TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
GENERIC_CLASS = "PreTrainedTokenizerFast"  # its name in transformers 4, which 5 still knows


def _is_byte_level(tokenizer: Settings) -> bool:
    return '"ByteLevel"' in json.dumps([tokenizer.get("pre_tokenizer"), tokenizer.get("decoder")])


def splits_otherwise(checkpoint: Checkpoint, pattern: str) -> bool:
    """Whether a byte-level tokenizer that splits text by this pattern, after NFC, would give other ids."""
    if not checkpoint.folder.exists(TOKENIZER):
        return False
    tokenizer = checkpoint.folder.json(TOKENIZER)
    if not _is_byte_level(tokenizer):
        return True
    same_split = json.dumps(pattern) in json.dumps(tokenizer.get("pre_tokenizer"))
    same_rules = same_split and tokenizer.get("normalizer") == {"type": "NFC"}
    return bool(tokenizer["model"].get("merges")) and not same_rules


def corrected_settings(checkpoint: Checkpoint, *, relabelled: bool) -> Settings | None:
    """The output's tokenizer_config.json, where the source's own would not do."""
    folder = checkpoint.folder
    if not folder.exists(TOKENIZER):
        return None
    settings = folder.json(TOKENIZER_CONFIG) if folder.exists(TOKENIZER_CONFIG) else {}
    label = str(settings.get("tokenizer_class") or checkpoint.config.get("tokenizer_class") or GENERIC_CLASS)
    if label in (GENERIC_CLASS, "TokenizersBackend") and "auto_map" not in settings:
        return None
    mislabelled = label.startswith(SENTENCEPIECE_TOKENIZER) and _is_byte_level(folder.json(TOKENIZER))
    if not (relabelled or mislabelled or "auto_map" in settings):  # a checkpoint's own class is never copied
        return None
    settings.pop("auto_map", None)
    return settings | {"tokenizer_class": GENERIC_CLASS}


def write_companions(checkpoint: Checkpoint, folder: Path, *, relabelled: bool) -> None:
    checkpoint.copy_companions(folder)
    if settings := corrected_settings(checkpoint, relabelled=relabelled):
        write_json(folder / TOKENIZER_CONFIG, settings)
    source, written = checkpoint.folder, Folder(folder, str(folder))
    if isinstance(source, Overlay) and not has_chat_template(written) and (template := template_setting(source.base)):
        settings = written.json(TOKENIZER_CONFIG) if written.exists(TOKENIZER_CONFIG) else {}
        write_json(folder / TOKENIZER_CONFIG, settings | {"chat_template": template})
