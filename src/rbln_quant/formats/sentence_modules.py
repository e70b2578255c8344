"""What sentence-transformers keeps beside a model: modules.json, and a folder for each module after the model."""

from dataclasses import dataclass
from typing import Any

from ..errors import RblnQuantError
from .repository import PICKLES, Folder, is_inside

_MODULES = "modules.json"
_SETTINGS = ("config_sentence_transformers.json", "sentence_bert_config.json")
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
    files = [file for file in (_MODULES, *_SETTINGS) if folder.exists(file)]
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
