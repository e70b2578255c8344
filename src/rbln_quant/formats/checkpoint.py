"""A checkpoint as its files present it: a config and a table of tensors."""

import codecs
import re
import shutil
import struct
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import RblnQuantError, some
from ..options.groups import AdapterOptions, HubOptions, PathLike
from ..targets import COMPILED_MARKER
from .adapter import ADAPTER_WEIGHTS, MERGE_WITH_PEFT, Adapter, Finder, has_adapter
from .companions import Overlay, SentenceModules, companions_in, read_sentence_modules
from .files import local_path
from .header import FLOAT_DTYPES, TensorInfo, read_header
from .repository import LFS_POINTER, PICKLES, Folder, HubRepository, is_inside, lfs_error

# From torch.compile, DistributedDataParallel, FSDP, activation checkpointing and peft. They can be at any depth.
_WRAPPERS = ("_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "base_layer", "token_adapter")
_PEFT_PREFIX = "base_model.model."


def unwrapped(name: str) -> str:
    *path, last = name.split(".")
    name = ".".join([*(part for part in path if part not in _WRAPPERS), last])
    while name.startswith(_PEFT_PREFIX):
        name = name.removeprefix(_PEFT_PREFIX)
    return name


def two_names(first: str, second: str) -> RblnQuantError:
    return RblnQuantError(
        f"{first} and {second} are two names for the same tensor, so it is unclear which one counts. "
        "Remove one, or save the model again."
    )


def without_wrappers(tensors: dict[str, TensorInfo]) -> dict[str, TensorInfo]:
    stored_as: dict[str, str] = {}
    for stored in tensors:
        name = unwrapped(stored)
        if name in stored_as:
            raise two_names(stored_as[name], stored)
        stored_as[name] = stored
    return {name: replace(tensors[stored], name=name) for name, stored in stored_as.items()}


MANIFEST = "rbln_quant.json"
CONFIG, INDEX, SINGLE_FILE, CARD = "config.json", "model.safetensors.index.json", "model.safetensors", "README.md"
_CARD_BYTES = 1 << 20


def _front_matter(folder: Folder) -> dict[str, Any]:
    """Of the model card."""
    import yaml

    text = folder.read(CARD, 0, _CARD_BYTES).decode("utf-8-sig", "replace") if folder.exists(CARD) else ""
    match = re.match(r"\s*---\s*\n(.*?)\n---", text, re.DOTALL)
    try:
        front = yaml.load(match[1], yaml.BaseLoader) if match else None  # all text: a bad date is no error
    except (yaml.YAMLError, RecursionError):
        front = None
    return front if isinstance(front, dict) else {}


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder
    config: dict[str, Any]
    tensors: dict[str, TensorInfo]
    unindexed: tuple[str, ...] = ()  # in a shard, but not named by the index
    wrapped: tuple[str, ...] = ()  # stored names that had a training wrapper in them; `tensors` is without
    stale_index: bool = False  # an index is there, but the single file beside it is read
    adapter: Adapter | None = None  # to be merged; its tensors are not among `tensors`

    @property
    def local(self) -> bool:
        base = self.folder.base if isinstance(self.folder, Overlay) else self.folder
        return not isinstance(base, HubRepository)

    @property
    def shards(self) -> list[str]:
        return sorted({tensor.file for tensor in self.tensors.values()})

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    @cached_property
    def sentence_modules(self) -> SentenceModules:
        return read_sentence_modules(self.folder)

    @cached_property
    def card(self) -> dict[str, Any]:
        return _front_matter(self.folder)

    @cached_property
    def declares_embeddings(self) -> bool:
        """By sentence-transformers' files, an adapter, a card, or our own manifest."""
        if self.sentence_modules.files or self.folder.exists("1_Pooling/config.json"):
            return True
        if self.adapter and self.adapter.is_for_embeddings:
            return True
        if not self.tensors:  # only its config was asked for
            return False
        tasks = [self.card.get("pipeline_tag"), self.folder.exists(MANIFEST) and self.folder.json(MANIFEST).get("task")]
        tasks.append(self.adapter and _front_matter(self.adapter.folder).get("pipeline_tag"))
        return any(task in ("feature-extraction", "sentence-similarity") for task in tasks)

    @property
    def companions(self) -> list[str]:
        """Tokenizer, chat template, generation config, sentence-transformers and licence files."""
        return [*companions_in(self.folder), *self.sentence_modules.files]

    def check_companions(self) -> None:
        """They are copied last, so one that is a dead link or an LFS pointer has to be found first."""
        for file in self.companions:
            if not self.folder.exists(file):
                raise RblnQuantError(
                    f"{self.folder.where(file)} is a link to nothing. Download it again, or remove it."
                )
            if self.folder.read(file, 0, len(LFS_POINTER)) == LFS_POINTER:
                raise lfs_error(self.folder.where(file))

    def copy_companions(self, folder: Path) -> None:
        for file in self.companions:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            path = Path(self.folder.where(file))
            if file.endswith(".json"):  # transformers cannot read JSON that has a BOM
                (folder / file).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
            else:
                shutil.copyfile(path, folder / file)

    def download(self, settings_files: tuple[str, ...] = ()) -> "Checkpoint":
        """The same checkpoint on the local disk, with only the files that are used."""
        optional = [file for file in (INDEX, CARD, MANIFEST, *settings_files) if self.folder.exists(file)]
        return replace(self, folder=self.folder.download([CONFIG, *optional, *self.companions, *self.shards]))

    def numbers(self, tensor: TensorInfo) -> list[float]:
        """The values of a small float tensor."""
        if tensor.dtype not in FLOAT_DTYPES:
            raise RblnQuantError(f"{tensor} should hold floats. Export the checkpoint again.")
        data = self.folder.read(tensor.file, tensor.offset, tensor.size)
        if tensor.dtype == "BF16":  # the upper half of a float32
            data = struct.pack(f"<{tensor.count}I", *(bits << 16 for bits in struct.unpack(f"<{tensor.count}H", data)))
        letter = {"F16": "e", "F64": "d"}.get(tensor.dtype, "f")
        return list(struct.unpack(f"<{tensor.count}{letter}", data))


def open_checkpoint(
    source: str | Path,
    *,
    revision: str | None = None,
    cache_dir: str | Path | None = None,
    local_files_only: bool = False,
    adapter: str | Path | None = None,
    adapter_revision: str | None = None,
) -> Checkpoint:
    """Read the config and the headers, with the adapter that is given, is beside the weights, or is the source."""
    finder = Finder(cache_dir, local_files_only)
    folder, path = finder.folder(source, revision), local_path(source)
    file = path.name if path.is_file() and path.name != ADAPTER_WEIGHTS else None
    given = None if adapter is None else finder.named_adapter(adapter, adapter_revision)
    if not has_adapter(folder):
        return _with_adapter(_open_base(folder, file), given)

    if given and not given.is_in(folder):
        raise _two_adapters(folder, given)
    own = given or finder.adapter(folder)
    if file or _has_base_weights(folder):
        return _with_adapter(_open_base(folder, file), own)
    base = finder.base_of(own)
    if has_adapter(base):
        raise _two_adapters(base, own)
    return _with_adapter(_open_base(base, None), own)


def _has_base_weights(folder: Folder) -> bool:
    """Trainers also leave a config.json, and pickles such as training_args.bin, beside an adapter."""
    files = [file for file in folder.files if file != ADAPTER_WEIGHTS and not file.startswith(".")]
    has_weights = any(file.endswith((".safetensors", INDEX)) or file.startswith("pytorch_model") for file in files)
    return has_weights and folder.exists(CONFIG)


def _two_adapters(folder: Folder, adapter: Adapter) -> RblnQuantError:
    return RblnQuantError(
        f"{folder.name} holds an adapter of its own, and {adapter.folder.name} would be a second. For the second "
        "alone, give a folder with only the base model as the source, with --adapter. For both, start with the first: "
        + MERGE_WITH_PEFT
    )


def _with_adapter(base: Checkpoint, adapter: Adapter | None) -> Checkpoint:
    if adapter is None:
        return base
    settings = base.config.get("quantization_config")
    is_packed = any(tensor.dtype not in FLOAT_DTYPES for tensor in base.tensors.values())
    if isinstance(settings, dict) and settings.get("quant_method") == "bitsandbytes" and is_packed:
        raise RblnQuantError(
            f"The adapter's base, {base.folder.name}, is a bitsandbytes checkpoint, which cannot be read. Give the "
            f"16-bit model that it was made from as the source, with --adapter {adapter.folder.name}."
        )
    if base.folder.exists(MANIFEST):
        raise RblnQuantError(
            f"rbln-quant wrote {base.folder.name}, whose weights may be rotated or rescaled, so the adapter "
            f"{adapter.folder.name} may not fit. Give the model that it was trained on as the source, with --adapter."
        )
    folder = base.folder if adapter.is_in(base.folder) else Overlay(base.folder, adapter.folder)
    return replace(base, folder=folder, adapter=adapter)


def _open_base(folder: Folder, file: str | None) -> Checkpoint:
    if folder.exists(COMPILED_MARKER):
        raise RblnQuantError(
            f"{folder.name} is already compiled (it has {COMPILED_MARKER}) and is ready to load with optimum-rbln or "
            "vllm-rbln. To change, check or verify it, start from the checkpoint that it was compiled from."
        )
    if not folder.exists(CONFIG):
        raise RblnQuantError(f"{folder.where(CONFIG)} is missing. Put the model's config beside its weights.")
    config = folder.json(CONFIG)

    if file and file.endswith(PICKLES):
        raise _pickle_error(file)
    if file or not folder.exists(INDEX):
        stored = Checkpoint(folder, config, read_header(folder, file or _only_file(folder)))
    else:
        stored = _single_beside_index(folder, config) or _indexed(folder, config)
    wrapped = tuple(name for name in stored.tensors if unwrapped(name) != name)
    return replace(stored, tensors=without_wrappers(stored.tensors), wrapped=wrapped)


def _single_beside_index(folder: Folder, config: dict[str, Any]) -> Checkpoint | None:
    """transformers prefers the single file: saving over a sharded model leaves the old index behind."""
    if not folder.exists(SINGLE_FILE) or folder.exists(MANIFEST):
        return None
    try:
        places = folder.json(INDEX).get("weight_map")
    except RblnQuantError:
        places = None
    tensors = read_header(folder, SINGLE_FILE)
    if isinstance(places, dict) and SINGLE_FILE in places.values():
        elsewhere = [name for name, file in places.items() if file != SINGLE_FILE and name not in tensors]
        if elsewhere:  # it is one shard of several
            return None
    return Checkpoint(folder, config, tensors, stale_index=places != dict.fromkeys(tensors, SINGLE_FILE))


def _pickle_error(file: str) -> RblnQuantError:
    return RblnQuantError(
        f"{file} is a pickle, which can run code and is never loaded. If you trust it, load it with transformers "
        "and call save_pretrained to get safetensors."
    )


def _only_file(folder: Folder) -> str:
    files = [file for file in folder.files if file.endswith(".safetensors") and not file.startswith(".")]
    files = [file for file in files if file != ADAPTER_WEIGHTS]
    if SINGLE_FILE in files:
        return SINGLE_FILE
    if len(files) == 1 and not re.search(r"-of-0*([2-9]|[1-9]\d)", files[0]):
        return files[0]
    if files:
        raise RblnQuantError(
            f"{folder.name} has {some(files)} but no {INDEX} to say what belongs to the model. "
            "Restore the index, or name the one file to read."
        )
    if pickles := [file for file in folder.files if file.endswith(PICKLES)]:
        raise _pickle_error(folder.where(pickles[0]))
    raise RblnQuantError(f"{folder.name} has no .safetensors file. Download the model's weights.")


def _indexed(folder: Folder, config: dict[str, Any]) -> Checkpoint:
    index, places = folder.where(INDEX), folder.json(INDEX).get("weight_map")
    if not isinstance(places, dict) or not places or not all(isinstance(file, str) for file in places.values()):
        raise RblnQuantError(f"{index} has no weight_map from tensor names to files. Download it again.")
    files = sorted(set(places.values()))
    for file in files:
        if not is_inside(file):
            raise RblnQuantError(f"{index} names {file}, which is outside the folder. Restore the model's own index.")
        if not folder.exists(file):
            raise RblnQuantError(f"{index} names {file}, which is missing. Download that file.")
    headers = {file: read_header(folder, file) for file in files}
    for name, file in places.items():
        if name not in headers[file]:
            raise RblnQuantError(f"{index} puts {name} in {file}, which does not hold it. Download both again.")
    unindexed = tuple(sorted({name for header in headers.values() for name in header} - places.keys()))
    return Checkpoint(folder, config, {name: headers[file][name] for name, file in places.items()}, unindexed)


def open_model(name: PathLike, hub: HubOptions) -> Checkpoint:
    """With the adapter that the options name, if they have one. `options.part(HubOptions)` leaves it out."""
    given = hub.part(AdapterOptions)
    return open_checkpoint(
        name,
        revision=hub.revision,
        cache_dir=hub.cache_dir,
        adapter=given.adapter,
        adapter_revision=given.adapter_revision,
        local_files_only=hub.local_files_only,
    )
