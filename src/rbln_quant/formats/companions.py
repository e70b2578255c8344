"""The files that go with a model's weights, and which of them count when an adapter has some too."""

from collections.abc import Iterable
from fnmatch import fnmatch

from .repository import PICKLES, Folder, Stamp
from .sentence_modules import read_sentence_modules

# Copied to the output byte for byte. Patterns are matched in lower case.
_VOCABULARIES = (
    *("tokenizer.json", "tokenizer.model*", "*.tiktoken", "spiece.model", "tekken.json"),
    *("vocab.json", "vocab.txt"),
)
_TOKENIZER_CONFIG = "tokenizer_config.json"
_TOKENIZER = (
    *_VOCABULARIES,
    *(_TOKENIZER_CONFIG, "merges.txt", "added_tokens.json", "special_tokens_map.json", "normalizer.json"),
)
_TEMPLATE_FOLDER = "additional_chat_templates"
_TEMPLATES = ("chat_template.*", f"{_TEMPLATE_FOLDER}/*")
_SETTINGS = ("generation_config.json", "*preprocessor_config.json", "processor_config.json")
_LICENCES = ("licen[sc]e*", "notice*", "copying*", "use_policy*")
_NEVER_COPIED = (*PICKLES, ".py", ".safetensors")


def _matching(files: Iterable[str], *patterns: str) -> list[str]:
    return [file for file in files if any(fnmatch(file.lower(), pattern) for pattern in patterns)]


def companions_in(folder: Folder) -> list[str]:
    """Tokenizer, processor, chat template, generation config and licence files."""
    files = _matching(folder.files, *_TOKENIZER, *_TEMPLATES, *_SETTINGS, *_LICENCES)
    templates = [file for file in folder.below(_TEMPLATE_FOLDER) if file.endswith(".jinja")]
    return [*(file for file in files if not file.endswith(_NEVER_COPIED)), *templates]


def has_tokenizer(folder: Folder) -> bool:
    return bool(_matching(folder.files, *_VOCABULARIES))


def has_chat_template(folder: Folder) -> bool:
    return bool(_matching(folder.files, *_TEMPLATES)) or _has_template_setting(folder)


class Overlay(Folder):
    """A base model's folder, with an adapter's companions in place of its own. Only the base's licence stays."""

    def __init__(self, base: Folder, adapter: Folder) -> None:
        self.base, self._adapter = base, adapter
        self.name, self.revision = base.name, base.revision
        if hasattr(base, "path"):  # not before a download
            self.path = base.path
        ours, theirs = companions_in(adapter), companions_in(base)
        licences = _matching(theirs, *_LICENCES)
        self.taken = [file for file in (*ours, *read_sentence_modules(adapter).files) if file not in licences]

        # Files of two tokenizers must not mix, and a template file would beat a template in tokenizer_config.json.
        self._hidden: list[str] = []
        if _matching(ours, *_VOCABULARIES):
            self._hidden = _matching(theirs, *_TOKENIZER, *_TEMPLATES)
        elif has_chat_template(adapter):
            self._hidden = _matching(theirs, *_TEMPLATES)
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


def _has_template_setting(folder: Folder) -> bool:
    return folder.exists(_TOKENIZER_CONFIG) and bool(folder.json(_TOKENIZER_CONFIG).get("chat_template"))
