"""A checkpoint's tokenizer."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers

from ..errors import RblnQuantError
from ..formats.checkpoint import CONFIG
from ..formats.describe import Source
from ..formats.manifest import write_json
from ..formats.output import float_config
from ..formats.tokenizer_files import write_companions


@contextmanager
def output_files(source: Source) -> Iterator[Path]:
    """A folder with the output's small files, and so with none of the checkpoint's code."""
    with tempfile.TemporaryDirectory() as name:
        copy = Path(name)
        write_companions(source.checkpoint, copy, relabelled=bool(source.architecture.relabelling))
        write_json(copy / CONFIG, float_config(source))
        yield copy


def load_tokenizer(source: Source, way_out: str = "") -> Any:
    """As transformers will load it from the output folder, with the processor's chat template if there is one."""
    folder, cause = source.checkpoint.folder, "it has no tokenizer files"
    if any(file.startswith(("tokenizer.", "vocab.", "spiece.", "tekken.")) for file in folder.files):
        with output_files(source) as copy:
            try:
                tokenizer = transformers.AutoTokenizer.from_pretrained(copy, trust_remote_code=False)
                if source.architecture.sees_images:
                    settings, _ = transformers.ProcessorMixin.get_processor_dict(copy)
                    tokenizer.chat_template = settings.get("chat_template") or tokenizer.chat_template
                return tokenizer
            except Exception as error:  # tokenizers raises bare Exceptions
                cause = f"its tokenizer does not load ({error})"
    raise RblnQuantError(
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
