"""The files that go with a model's weights: tokenizer, processor, configs, and sentence-transformers' modules."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Any

from ..errors import RblnQuantError
from .files import Stamp
from .repository import PICKLES, Folder, is_inside

_MODULES = "modules.json"
_SENTENCE_SETTINGS = ("config_sentence_transformers.json", "sentence_bert_config.json")
# Older releases have a switch for each mode, where newer ones have `pooling_mode`.
_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class SentenceModules:
    files: tuple[str, ...] = ()
    kinds: tuple[str, ...] = ()  # each module's class
    pooling: tuple[str, ...] = ()  # the modes whose results are joined


def read_sentence_modules(folder: Folder) -> SentenceModules:
    files = [file for file in (_MODULES, *_SENTENCE_SETTINGS) if folder.exists(file)]
    if _MODULES not in files:
        return SentenceModules(tuple(files))
    kinds, pooling = [], tuple[str, ...]()
    for module in folder.json_list(_MODULES):
        match module:
            case {"type": str(kind), "path": str(path)} if is_inside(path):
                kinds.append(kind.rpartition(".")[2])
            case _:
                raise RblnQuantError(
                    f"{folder.where(_MODULES)} has an entry without a type and a path inside the folder. "
                    "Restore the model's own file."
                )
        if path.strip("./"):
            files += _module_files(folder, path.rstrip("/"))
        if kinds[-1] == "Pooling":
            pooling = _pooling_modes(folder, f"{path.rstrip('/')}/config.json")
    return SentenceModules(tuple(files), tuple(kinds), pooling)


def _module_files(folder: Folder, path: str) -> list[str]:
    files = folder.below(path)
    pickles = [file for file in files if file.endswith(PICKLES)]
    if pickles and not any(file.endswith(".safetensors") for file in files):
        raise RblnQuantError(
            f"{folder.where(pickles[0])} is a pickle, which can run code and is never copied. If you trust it, load "
            "the model with sentence-transformers and call save_pretrained to get safetensors."
        )
    return [file for file in files if not file.endswith((*PICKLES, ".py"))]


def _pooling_modes(folder: Folder, file: str) -> tuple[str, ...]:
    if not folder.exists(file):
        raise RblnQuantError(f"{folder.where(file)} is missing, but {_MODULES} names its folder. Download that file.")
    settings: dict[str, Any] = folder.json(file)
    modes = settings.get("pooling_mode") or [mode for key, mode in _SWITCHES.items() if settings.get(key)] or "mean"
    if not isinstance(modes, list):
        modes = [modes]
    if unknown := [mode for mode in modes if mode not in _SWITCHES.values()]:
        raise RblnQuantError(f"{folder.where(file)} has the unknown pooling mode {unknown[0]!r}. Restore that file.")
    return tuple(modes)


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
