"""Upload an output folder to the Hub."""

import shlex
from pathlib import Path

from ..errors import RblnQuantError, UsageError
from .repository import hub_errors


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
        owner = HfApi().whoami()["name"]
        try:
            info = HfApi().model_info(repo if "/" in repo else f"{owner}/{repo}", timeout=30)
        except RepositoryNotFoundError:
            return
    if not info.private and not public:
        raise RblnQuantError(f"{repo} exists and is public. Pass --public to publish there, or name a new repository.")
    if not overwrite and any(entry.rfilename.endswith(".safetensors") for entry in info.siblings or []):
        raise RblnQuantError(f"{repo} already holds a model. Pass --overwrite to replace it, or name a new repository.")


def push(folder: Path, repo: str, *, public: bool) -> str:
    """Returns the repository's address. Old shards are deleted, since the vendor's loader reads every one it finds."""
    from huggingface_hub import HfApi

    try:
        with hub_errors(repo):
            address = HfApi().create_repo(repo, private=not public, exist_ok=True)
            HfApi().upload_folder(
                repo_id=address.repo_id,
                folder_path=folder,
                delete_patterns="*.safetensors",
                commit_message="Upload a model quantized with rbln-quant",
            )
    except (RblnQuantError, ValueError) as error:
        again = shlex.join(["hf", "upload", repo, str(folder)])
        if not public:
            again += " --private"
        raise RblnQuantError(f"{folder} is complete, but the upload failed: {error} To retry: {again}") from None
    return str(address)
