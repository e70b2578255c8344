"""Upload an output folder to the Hub."""

import re
import shlex
import shutil
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ..errors import RblnQuantError, UsageError, some
from ..formats.checkpoint import CARD, MANIFEST
from ..formats.files import write_json
from ..formats.producers import SETTINGS_FILES
from ..formats.repository import PICKLES, Folder, hub_errors, model_info
from ..options.data import SUFFIXES
from ..results import Manifest
from .checksums import file_checksum
from .evidence import damaged_weights

_WEIGHTS = (".safetensors", ".rbln", ".gguf", ".ggml", ".onnx*", ".h5", ".msgpack", ".npz", ".tflite", *PICKLES)
# What a loader could take for part of the new model. Anything else in a repository is left alone.
_MODEL_FILES = (
    *(f"*{suffix}" for suffix in _WEIGHTS),
    *("*config.json", "*.index.json", "rbln_quant*.json", "recipe.yaml", "modules.json", "config_sentence_*.json"),
    *("*chat_template*", "tokenizer.*", "*.tiktoken", "spiece.model", "tekken.json", "vocab.*", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", "normalizer.json"),
    *(file for file in SETTINGS_FILES if not file.endswith("config.json")),
)


def check_push(repo: str | None, *, public: bool, overwrite: bool) -> None:
    """Refuse, before the long work, a push that would fail, expose a model or replace one."""
    if repo is None:
        if public:
            raise UsageError("--public applies to --push-to-hub: add that, or drop it.")
        return
    from huggingface_hub import HfApi, get_token
    from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise UsageError(f"--push-to-hub needs OWNER/NAME: {error}") from None
    if not get_token():
        raise RblnQuantError("--push-to-hub needs a token that can write. Run `hf auth login`, or set HF_TOKEN.")
    with hub_errors(repo):
        owner = HfApi().whoami()["name"]  # which also tries the token
        try:
            info = model_info(repo if "/" in repo else f"{owner}/{repo}")
        except RepositoryNotFoundError:
            return
    if not info.private and not public:
        raise RblnQuantError(f"{repo} exists and is public. Pass --public to publish there, or name a new repository.")
    files = [entry.rfilename for entry in info.siblings or []]
    held = [file for file in files if any(fnmatchcase(file, pattern) for pattern in _MODEL_FILES)]
    if held and not overwrite:
        raise RblnQuantError(
            f"{repo} already holds a model ({some(held)}). Pass --overwrite to replace it, or name a new repository."
        )


def _upload_command(folder: Path, repo: str, *, public: bool) -> str:
    words = ["hf", "upload", repo, str(folder.absolute()), "."]
    if not public:
        words.append("--private")
    return shlex.join(words + [f"--delete={pattern}" for pattern in _MODEL_FILES])


def _without_paths(settings: Any) -> Any:
    """transformers and trainers note where they loaded things from."""
    if isinstance(settings, list):
        return list(map(_without_paths, settings))
    if not isinstance(settings, dict):
        return settings
    return {key: _without_paths(value) for key, value in settings.items() if not _is_local_path(key, value)}


def _is_local_path(key: str, value: object) -> bool:
    if isinstance(value, list):
        return any(_is_local_path(key, each) for each in value)
    if not isinstance(value, str) or key == "content" or key.endswith(("template", "token", "tokens")):
        return False
    is_data = value.lower().endswith(SUFFIXES) and "tokenizer" not in key
    is_path = bool(re.match(r"(~|\.\.?|/[\w.-]+)/[\w.-]", value))
    return is_data or is_path or key.endswith(("name_or_path", "_file", "_dir"))


def _public_copy(folder: Path, copy: Path, manifest: Manifest) -> None:
    """Links to the files that we wrote, and none of the user's."""
    checksums = dict(manifest["checksums"])
    for file in (*checksums, CARD):
        (copy / file).parent.mkdir(parents=True, exist_ok=True)
        is_config = file.endswith(("config.json", "config_sentence_transformers.json"))
        settings = Folder(folder, str(folder)).json(file) if is_config else None
        if settings == _without_paths(settings):
            (copy / file).symlink_to(folder.absolute() / file)
        else:
            write_json(copy / file, _without_paths(settings))
            checksums[file] = file_checksum(copy / file)
    write_json(copy / MANIFEST, {**manifest, "checksums": checksums})


def push(folder: Path, repo: str, *, manifest: Manifest, public: bool, overwrite: bool) -> str:
    """`manifest` is the one to show. Returns the repository's address; its old model goes in the same commit."""
    from huggingface_hub import HfApi

    if damaged := damaged_weights(Folder(folder, str(folder)), manifest):
        raise RblnQuantError(f"{some(damaged)} in {folder} changed after it was written, so nothing was uploaded.")
    copy = Path(tempfile.mkdtemp(prefix="rbln-quant-upload-"))
    _public_copy(folder, copy, manifest)
    try:
        check_push(repo, public=public, overwrite=overwrite)  # again, since the work may have taken hours
        with hub_errors(repo):
            address = HfApi().create_repo(repo, private=not public, exist_ok=True)
            HfApi().upload_folder(
                repo_id=address.repo_id,
                folder_path=copy,
                delete_patterns=list(_MODEL_FILES),
                commit_message="Upload a model quantized with rbln-quant",
            )
    except (RblnQuantError, ValueError) as error:
        caveat = "An existing private repository stays private until you change its settings. " if public else ""
        raise RblnQuantError(
            f"{folder} is complete, but the upload failed: {error} {caveat}"
            f"To retry, replacing any model that is there: {_upload_command(copy, repo, public=public)}"
        ) from None
    shutil.rmtree(copy)
    if public:
        _make_public(address.repo_id, str(address))
    return str(address)


def _make_public(repo: str, address: str) -> None:
    """Only after the upload, so that a failure does not expose the model that was there before."""
    from huggingface_hub import HfApi

    try:
        with hub_errors(repo):
            if model_info(repo).private:
                HfApi().update_repo_settings(repo, private=False)
    except (RblnQuantError, ValueError) as error:
        raise RblnQuantError(
            f"The model is uploaded, but {repo} could not be made public: {error} "
            f"Change its visibility at {address}/settings."
        ) from None
