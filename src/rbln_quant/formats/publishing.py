"""Upload an output folder to the Hub."""

import shlex
from fnmatch import fnmatchcase
from pathlib import Path

from ..errors import RblnQuantError, UsageError, some
from .producers import SETTINGS_FILES
from .repository import PICKLES, hub_errors, model_info
from .staging import NOT_CONTENT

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


def _upload_command(folder: Path, repo: str, *, public: bool, left_out: list[str]) -> str:
    words = ["hf", "upload", repo, str(folder.absolute()), "."]
    if not public:
        words.append("--private")
    words += [f"--exclude={pattern}" for pattern in left_out]
    words += [f"--delete={pattern}" for pattern in _MODEL_FILES]
    return shlex.join(words)


def push(folder: Path, repo: str, *, public: bool, overwrite: bool) -> str:
    """Returns the repository's address. The old model's files are deleted in the same commit."""
    from huggingface_hub import HfApi

    left_out = [f"{name}/*" for name in NOT_CONTENT if (folder / name).exists()]
    try:
        check_push(repo, public=public, overwrite=overwrite)  # again, since the work may have taken hours
        with hub_errors(repo):
            address = HfApi().create_repo(repo, private=not public, exist_ok=True)
            HfApi().upload_folder(
                repo_id=address.repo_id,
                folder_path=folder,
                ignore_patterns=left_out,
                delete_patterns=list(_MODEL_FILES),
                commit_message="Upload a model quantized with rbln-quant",
            )
    except (RblnQuantError, ValueError) as error:
        again = _upload_command(folder, repo, public=public, left_out=left_out)
        caveat = "An existing private repository stays private until you change its settings. " if public else ""
        raise RblnQuantError(
            f"{folder} is complete, but the upload failed: {error} {caveat}"
            f"To retry, replacing any model that is there: {again}"
        ) from None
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
