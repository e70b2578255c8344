"""A checkpoint as its files present it: a config and a table of tensors."""

import codecs
import re
import shutil
import struct
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import RblnQuantError, some
from ..targets import COMPILED_MARKER
from .header import FLOAT_DTYPES, TensorInfo, read_header
from .manifest import MANIFEST
from .repository import LFS_POINTER, PICKLES, Folder, HubRepository, is_inside, lfs_error, open_repository
from .sentence_modules import SentenceModules, read_sentence_modules

CONFIG, INDEX, SINGLE_FILE, CARD = "config.json", "model.safetensors.index.json", "model.safetensors", "README.md"

# Copied to the output byte for byte. Patterns are matched in lower case.
_COMPANIONS = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model*", "*.tiktoken", "spiece.model", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "added_tokens.json", "special_tokens_map.json", "normalizer.json"),
    *("chat_template.*", "generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("licen[sc]e*", "notice*", "copying*", "use_policy*"),
)
_TEMPLATES = "additional_chat_templates"
_NEVER_COPIED = (*PICKLES, ".py", ".safetensors")


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder
    config: dict[str, Any]
    tensors: dict[str, TensorInfo]
    unindexed: tuple[str, ...] = ()  # in a shard, but not named by the index

    @property
    def local(self) -> bool:
        return not isinstance(self.folder, HubRepository)

    @property
    def shards(self) -> list[str]:
        return sorted({tensor.file for tensor in self.tensors.values()})

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    @cached_property
    def sentence_modules(self) -> SentenceModules:
        return read_sentence_modules(self.folder)

    @property
    def companions(self) -> list[str]:
        """Tokenizer, chat template, generation config, sentence-transformers and licence files."""
        files = [
            file
            for file in self.folder.files
            if any(fnmatch(file.lower(), pattern) for pattern in _COMPANIONS) and not file.endswith(_NEVER_COPIED)
        ]
        templates = [file for file in self.folder.below(_TEMPLATES) if file.endswith(".jinja")]
        return [*files, *templates, *self.sentence_modules.files]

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
            if file.endswith(".json"):  # transformers cannot read JSON that has a BOM
                (folder / file).write_bytes((self.folder.path / file).read_bytes().removeprefix(codecs.BOM_UTF8))
            else:
                shutil.copyfile(self.folder.path / file, folder / file)

    def download(self, settings_files: tuple[str, ...] = ()) -> "Checkpoint":
        """The same checkpoint on the local disk, with only the files that are used."""
        optional = [file for file in (INDEX, CARD, MANIFEST, *settings_files) if self.folder.exists(file)]
        return replace(self, folder=self.folder.download([*optional, *self.companions, *self.shards]))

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
) -> Checkpoint:
    """Read the config and the headers. The index, if there is one, says which tensors count."""
    folder = open_repository(source, revision=revision, cache_dir=cache_dir, local_files_only=local_files_only)
    if folder.exists(COMPILED_MARKER):
        raise RblnQuantError(
            f"{folder.name} is already compiled (it has {COMPILED_MARKER}) and is ready to load with optimum-rbln or "
            "vllm-rbln. To change or check it, start from the checkpoint that it was compiled from."
        )
    if not folder.exists(CONFIG):
        raise RblnQuantError(f"{folder.where(CONFIG)} is missing. Put the model's config beside its weights.")
    config = folder.json(CONFIG)

    path = Path(source).expanduser()
    if path.is_file() and path.suffix in PICKLES:
        raise _pickle_error(path.name)
    if path.is_file():
        return Checkpoint(folder, config, read_header(folder, path.name))
    if folder.exists(INDEX):
        return _indexed(folder, config)
    return Checkpoint(folder, config, read_header(folder, _only_file(folder)))


def _pickle_error(file: str) -> RblnQuantError:
    return RblnQuantError(
        f"{file} is a pickle, which can run code and is never loaded. If you trust it, load it with transformers "
        "and call save_pretrained to get safetensors."
    )


def _only_file(folder: Folder) -> str:
    files = [file for file in folder.files if file.endswith(".safetensors") and not file.startswith(".")]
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
