"""A peft adapter's files. They are small beside a model's, so those on the Hub are downloaded when opened."""

from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import RblnQuantError
from .adapter_config import AdapterConfig
from .companions import companions_in
from .files import local_path
from .header import TensorInfo, read_header
from .repository import Folder, open_repository
from .sentence_modules import read_sentence_modules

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
