"""The files that go with a model's weights, and which of them count when an adapter has some too."""

import re
from collections.abc import Iterable
from fnmatch import fnmatch
from typing import Any

from .files import Stamp
from .repository import PICKLES, Folder
from .sentence_modules import read_sentence_modules

# Copied to the output byte for byte. Patterns are matched in lower case.
_VOCABULARIES = (
    *("tokenizer.json", "tokenizer.model", "tokenizer.model.v*", "*.tiktoken", "spiece.model", "tekken.json"),
    *("vocab.json", "vocab.txt"),
)
_TOKENIZER_CONFIG = "tokenizer_config.json"
_TOKENIZER = (
    *_VOCABULARIES,
    *(_TOKENIZER_CONFIG, "merges.txt", "added_tokens.json", "special_tokens_map.json", "normalizer.json"),
)
_TEMPLATE_FOLDER = "additional_chat_templates"
_TEMPLATES = ("chat_template.jinja", "chat_template.json", f"{_TEMPLATE_FOLDER}/*")
_SETTINGS = ("generation_config.json", "*preprocessor_config.json", "processor_config.json")
# LICENSE, LICENSE-MIT, LICENSE_MODEL.txt, NOTICE.md; not licensed_customers.csv or notice_to_staff.txt.
_LICENCE = re.compile(
    r"(licen[sc]es?|notices?|copying|use_policy)"
    r"([-_. ](mit|apache|bsd|a?l?gpl|lesser|cc|by|nc|sa|model|code|weights|agreement|en|v?\d+))*"
    r"(\.(txt|md|rst|pdf|html))?"
)
_NEVER_COPIED = (*PICKLES, ".py", ".safetensors")


def _matching(files: Iterable[str], *patterns: str) -> list[str]:
    return [file for file in files if any(fnmatch(file.lower(), pattern) for pattern in patterns)]


def is_licence(file: str) -> bool:
    return bool(_LICENCE.fullmatch(file.lower()))


def companions_in(folder: Folder) -> list[str]:
    """Tokenizer, processor, chat template, generation config and licence files."""
    files = [
        file for file in folder.files if is_licence(file) or _matching([file], *_TOKENIZER, *_TEMPLATES, *_SETTINGS)
    ]
    templates = [file for file in folder.below(_TEMPLATE_FOLDER) if file.endswith(".jinja")]
    return [*(file for file in files if not file.endswith(_NEVER_COPIED)), *templates]


def has_tokenizer(folder: Folder) -> bool:
    return bool(_matching(folder.files, *_VOCABULARIES))


def has_chat_template(folder: Folder) -> bool:
    return bool(_matching(folder.files, *_TEMPLATES)) or bool(template_setting(folder))


class Overlay(Folder):
    """A base model's folder, with an adapter's companions in place of its own. Only the base's licence stays."""

    def __init__(self, base: Folder, adapter: Folder) -> None:
        self.base, self._adapter = base, adapter
        self.name, self.revision = base.name, base.revision
        if hasattr(base, "path"):  # not before a download
            self.path = base.path
        ours, theirs = companions_in(adapter), companions_in(base)
        licences = list(filter(is_licence, theirs))
        self.taken = [file for file in (*ours, *read_sentence_modules(adapter).files) if file not in licences]

        # Files of two tokenizers must not mix, and a template file would beat a template in tokenizer_config.json.
        self._hidden: list[str] = []
        if _matching(ours, *_VOCABULARIES):
            self._hidden += _matching(theirs, *_TOKENIZER)
        if _matching(ours, *_TEMPLATES):
            self._hidden += _matching(theirs, *_TEMPLATES)
        elif has_chat_template(adapter):  # which is the tokenizer's, so the processor keeps its own
            self._hidden += [file for file in _matching(theirs, *_TEMPLATES) if file != "chat_template.json"]
        self.files = [file for file in self._with_ours(base.files) if "/" not in file]

    def _with_ours(self, files: list[str]) -> list[str]:
        return sorted({*self.taken, *(file for file in files if file not in self._hidden)})

    def _holder(self, file: str) -> Folder:
        return self._adapter if file in self.taken else self.base

    def stamp(self, file: str) -> Stamp | None:
        return self._holder(file).stamp(file)

    def first_stamp(self, file: str) -> Stamp | None:
        return self._holder(file).first_stamp(file)

    def where(self, file: str) -> str:
        return self._holder(file).where(file)

    def exists(self, file: str) -> bool:
        return (file in self.taken or file not in self._hidden) and self._holder(file).exists(file)

    def below(self, subfolder: str) -> list[str]:
        return [file for file in self._with_ours(self.base.below(subfolder)) if file.startswith(f"{subfolder}/")]

    def size(self, file: str) -> int:
        return self._holder(file).size(file)

    def read(self, file: str, start: int, length: int) -> bytes:
        return self._holder(file).read(file, start, length)

    def download(self, files: Iterable[str]) -> Folder:
        return Overlay(self.base.download([file for file in files if file not in self.taken]), self._adapter)


def template_setting(folder: Folder) -> Any:
    return folder.json(_TOKENIZER_CONFIG).get("chat_template") if folder.exists(_TOKENIZER_CONFIG) else None
