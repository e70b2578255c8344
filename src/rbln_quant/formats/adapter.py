"""A peft 0.22 adapter's files. Each setting is implemented, harmless or refused."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import RblnQuantError
from .companions import companions_in, read_sentence_modules
from .files import local_path
from .header import TensorInfo, read_header
from .repository import Folder, open_repository

MERGE_WITH_PEFT = (
    "Merge it with peft (PeftModel.from_pretrained, merge_and_unload, then save_pretrained into a new folder) and "
    "give that folder instead."
)
_IMPLEMENTED = (
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("ensure_weight_tying", "target_parameters", "trainable_token_indices"),
)
# They concern training, or go with a setting that is checked. peft turns fan_in_fan_out off for a torch Linear.
_WITHOUT_EFFECT = (
    *("auto_mapping", "peft_version", "inference_mode", "lora_dropout", "runtime_config", "fan_in_fan_out"),
    *("megatron_core", "qalora_group_size", "eva_config", "loftq_config", "corda_config", "lora_ga_config"),
    "astra_config",
)
# The others, such as PiSSA, OLoRA and LoftQ, change the base weights as well.
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_TASKS = (None, "CAUSAL_LM", "FEATURE_EXTRACTION")
_WITHOUT_MERGE = "It cannot be merged into weights: train a plain LoRA adapter, or serve this one with peft."
_DEFAULT_RANK = _DEFAULT_ALPHA = 8


@dataclass(frozen=True)
class AdapterConfig:
    """A module is given by the names that peft may have seen it under in the base model."""

    settings: dict[str, Any]
    where: str

    def check(self) -> None:
        settings = self.settings
        if settings.get("peft_type") != "LORA":
            prompts = "num_virtual_tokens" in settings
            raise self._refusal("peft_type", _WITHOUT_MERGE if prompts else MERGE_WITH_PEFT)
        if settings.get("task_type") not in _TASKS:
            raise self._refusal("task_type", "Give an adapter for text generation or for embeddings.")
        if settings.get("init_lora_weights") not in _PLAIN_INITS:
            raise self._refusal("init_lora_weights", f"That method changes the base weights too. {MERGE_WITH_PEFT}")
        for key, value in settings.items():
            if value and key not in (*_IMPLEMENTED, *_WITHOUT_EFFECT):
                unmergeable = key in ("alora_invocation_tokens", "arrow_config")
                raise self._refusal(key, _WITHOUT_MERGE if unmergeable else MERGE_WITH_PEFT)

    def _refusal(self, key: str, way_out: str) -> RblnQuantError:
        return RblnQuantError(f"{self.where} has {key} {self.settings.get(key)!r}, which is not supported. {way_out}")

    @contextmanager
    def malformed(self) -> Iterator[None]:
        """A value of the wrong type surfaces as one of these."""
        try:
            yield
        except (AttributeError, TypeError, ValueError, re.error) as error:
            raise RblnQuantError(
                f"{self.where} is malformed ({type(error).__name__}: {error}). Restore the file that peft saved."
            ) from error

    def _patterned(self, key: str, module: Sequence[str], default: Any) -> Any:
        """The first pattern that matches the end of the name counts."""
        for pattern, value in (self.settings.get(key) or {}).items():
            if any(re.fullmatch(rf"(?:.*\.)?(?:{pattern})", name) for name in module):
                return value
        return default

    def rank(self, module: Sequence[str]) -> int:
        rank = self._patterned("rank_pattern", module, self.settings.get("r", _DEFAULT_RANK))
        if type(rank) is not int or rank < 1:
            raise ValueError(f"the rank r must be a whole number above zero, not {rank!r}")
        return rank

    def scaling(self, module: Sequence[str]) -> float:
        alpha = self._patterned("alpha_pattern", module, self.settings.get("lora_alpha", _DEFAULT_ALPHA))
        if type(alpha) not in (int, float) or not math.isfinite(alpha):
            raise ValueError(f"lora_alpha must be a finite number, not {alpha!r}")
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def targets(self, module: Sequence[str]) -> bool:
        """Whether peft would load a LoRA into this module. Without target_modules it has a default for each family."""
        excluded = any(_names(self.settings.get("exclude_modules") or [], name) for name in module)
        return not excluded and any(map(self._is_target, module))

    def targets_parameter(self, name: str) -> bool:
        return _names(self.settings.get("target_parameters") or [], name)

    def trained_tokens(self, module: str) -> tuple[int, ...]:
        tokens = self.settings.get("trainable_token_indices") or ()
        if isinstance(tokens, dict):
            tokens = next((each for name, each in tokens.items() if _names([name], module)), ())
        return tuple(map(int, tokens))

    def _is_target(self, module: str) -> bool:
        wanted, layers = self.settings.get("target_modules"), self.settings.get("layers_to_transform")
        if wanted in (None, "all-linear"):
            return True
        if isinstance(wanted, str) or module in wanted or layers in (None, []):
            return _names(wanted, module)
        index = next((int(part) for part in module.split(".") if part.isdigit()), None)
        return _names(wanted, module) and index in (layers if isinstance(layers, list) else [layers])

    def copies(self, module: str) -> bool:
        """Whether peft trained a copy of this module, which shares its weight with no other."""
        return any(module.endswith(name) for name in self.settings.get("modules_to_save") or [])


def _names(rule: str | list[str], module: str) -> bool:
    if isinstance(rule, str):
        return bool(re.fullmatch(rule, module))
    return any(f".{module}".endswith(f".{name}") for name in rule)


ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PICKLE = "adapter_model.bin"


@dataclass(frozen=True)
class Adapter:
    folder: Folder  # on the local disk
    config: AdapterConfig
    tensors: dict[str, TensorInfo]  # each `file` is an absolute path, so it can be read through the base's folder

    @property
    def record(self) -> dict[str, str | None]:
        """For the manifest."""
        return {"name": self.folder.name, "revision": self.folder.revision}

    @property
    def is_for_embeddings(self) -> bool:
        """By its task, or else by having been trained on a model without a head, whose names lack `model.`."""
        if task := self.config.settings.get("task_type"):
            return task == "FEATURE_EXTRACTION"
        return any(re.match(r"base_model\.model\.(decoder\.|language_model\.)?layers\.", name) for name in self.tensors)

    def is_in(self, folder: Folder) -> bool:
        if folder.revision:
            return (folder.name, folder.revision) == (self.folder.name, self.folder.revision)
        return folder.path.samefile(self.folder.path)


@dataclass(frozen=True)
class Finder:
    """Opens folders and Hub ids, of models and of adapters."""

    cache_dir: str | Path | None = None
    local_files_only: bool = False

    def folder(self, name: str | Path, revision: str | None) -> Folder:
        try:
            return open_repository(
                name, revision=revision, cache_dir=self.cache_dir, local_files_only=self.local_files_only
            )
        except RblnQuantError:
            if cached := self._cached_adapter(str(name), revision):
                return cached
            raise

    def _cached_adapter(self, name: str, revision: str | None) -> Folder | None:
        """Models are found in the cache by their config.json, which an adapter lacks."""
        from huggingface_hub import constants, try_to_load_from_cache
        from huggingface_hub.errors import HFValidationError

        if not (self.local_files_only or constants.HF_HUB_OFFLINE):
            return None
        try:
            config = try_to_load_from_cache(name, ADAPTER_CONFIG, cache_dir=self.cache_dir, revision=revision)
        except HFValidationError:
            return None
        return Folder(Path(config).parent, name, Path(config).parent.name) if isinstance(config, str) else None

    def named_adapter(self, name: str | Path, revision: str | None) -> Adapter:
        path = local_path(name)
        if path.is_file() and path.name not in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
            raise RblnQuantError(
                f"{name} is a file. Give the folder that holds the adapter as {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}."
            )
        return self.adapter(self.folder(name, revision))

    def adapter(self, folder: Folder) -> Adapter:
        if not folder.exists(ADAPTER_CONFIG):
            raise RblnQuantError(
                f"{folder.where(ADAPTER_CONFIG)} is missing, and an adapter cannot be merged without it. Restore it, "
                f"give the folder that peft saved, or remove {ADAPTER_WEIGHTS} if the model is already merged."
            )
        config = AdapterConfig(folder.json(ADAPTER_CONFIG), folder.where(ADAPTER_CONFIG))
        config.check()
        _check_weights_exist(folder)
        folder = folder.download(
            [ADAPTER_CONFIG, ADAPTER_WEIGHTS, *companions_in(folder), *read_sentence_modules(folder).files]
        )
        file = str((folder.path / ADAPTER_WEIGHTS).absolute())
        tensors = {name: replace(tensor, file=file) for name, tensor in read_header(folder, ADAPTER_WEIGHTS).items()}
        if not tensors:
            raise RblnQuantError(
                f"{folder.where(ADAPTER_WEIGHTS)} holds no tensors, as happens when sharded training saves without "
                "gathering them. Save the adapter again."
            )
        return Adapter(folder, config, tensors)

    def base_of(self, adapter: Adapter) -> Folder:
        """A relative path starts from the working directory, as in peft, or else from the adapter's folder."""
        name, revision = (adapter.config.settings.get(key) for key in ("base_model_name_or_path", "revision"))
        way_out = f"Give the base model as the source, with --adapter {adapter.folder.name}."
        if not name or not isinstance(name, str) or not isinstance(revision, str | None):
            raise RblnQuantError(f"{adapter.config.where} has no valid base_model_name_or_path and revision. {way_out}")
        if not local_path(name).exists() and (adapter.folder.path / name).is_dir():
            name = str(adapter.folder.path / name)
        try:
            base = self.folder(name, revision)
        except RblnQuantError as error:
            raise RblnQuantError(
                f"{adapter.config.where} names the base model {name}, which cannot be opened. {way_out} ({error})"
            ) from error
        if adapter.is_in(base):
            raise RblnQuantError(f"{adapter.config.where} names its own folder, which has no base model. {way_out}")
        return base


def has_adapter(folder: Folder) -> bool:
    return any(file in folder.files for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS, _PICKLE))


def _check_weights_exist(folder: Folder) -> None:
    if folder.exists(ADAPTER_WEIGHTS):
        return
    if folder.exists(_PICKLE):
        raise RblnQuantError(
            f"{folder.where(_PICKLE)} is a pickle, which can run code and is never loaded. If you trust it, load it "
            f"with peft and call save_pretrained to get {ADAPTER_WEIGHTS}."
        )
    raise RblnQuantError(
        f"{folder.where(ADAPTER_WEIGHTS)} is missing. Download it, or remove {ADAPTER_CONFIG} if the model beside it "
        "is already merged."
    )
