"""The files of a model, in a local folder or a Hub repository."""

import errno
import glob
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from ..errors import RblnQuantError
from ..progress import log
from ..sizes import format_size
from .files import Stamp, local_path, stamp

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo


# Kimi-K2's index, among the largest published, is about 12 MB.
MAX_JSON_BYTES = 100_000_000
_DEEPEST = 64
LFS_POINTER = b"version https://git-lfs"
_MORE_SPACE = "Free some space, or give --cache-dir a folder on another disk."
_RETRIES = 3  # which take seven seconds
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


def is_inside(file: str) -> bool:
    """Judged by name, since the files of a Hub snapshot are links that lead out of the folder."""
    path = PurePosixPath(file)
    return not (path.is_absolute() or ".." in path.parts or "\\" in file or "\0" in file)


def is_hub_id(name: str) -> bool:
    has_form = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII)
    return bool(has_form) and not name.endswith(".safetensors") and not local_path(name).exists()


def parse_json(data: bytes, where: str, kind: type = dict) -> Any:
    if data.startswith(LFS_POINTER):
        raise lfs_error(where)
    try:
        value = json.loads(data)  # given bytes, json finds the encoding and skips a BOM
    except (ValueError, RecursionError) as error:
        raise RblnQuantError(f"{where} is not valid JSON ({error}). Fix it or download it again.") from None
    if not isinstance(value, kind):
        expected = "object" if kind is dict else "list"
        raise RblnQuantError(f"{where} must hold a JSON {expected}. Fix it or download it again.")
    return value


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_DEEPEST):
        inside = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        level = [item for item in inside if isinstance(item, dict | list)]
    return bool(level)


def lfs_error(where: str) -> RblnQuantError:
    return RblnQuantError(f"{where} is a Git LFS pointer, not the file itself. Run `git lfs pull` in that folder.")


class Folder:
    """A local folder. `name` is what the user called it: a path, or the Hub id it was downloaded from."""

    def __init__(self, path: Path, name: str, revision: str | None = None) -> None:
        self.path, self.name, self.revision = path, name, revision
        self.files = [entry.name for entry in sorted(path.iterdir()) if not entry.is_dir()]
        self._stamps: dict[str, Stamp | None] = {}

    def stamp(self, file: str) -> Stamp | None:
        return stamp(self.path / file)

    def first_stamp(self, file: str) -> Stamp | None:
        """The file's stamp when it was first looked at."""
        if file not in self._stamps:
            self._stamps[file] = self.stamp(file)
        return self._stamps[file]

    def where(self, file: str) -> str:
        return str(self.path / file)

    def exists(self, file: str) -> bool:
        return (self.path / file).is_file()

    def below(self, subfolder: str) -> list[str]:
        paths = (self.path / subfolder).rglob("*")
        return sorted(path.relative_to(self.path).as_posix() for path in paths if not path.is_dir())

    def size(self, file: str) -> int:
        self.first_stamp(file)
        return (self.path / file).stat().st_size

    def read(self, file: str, start: int, length: int) -> bytes:
        self.first_stamp(file)
        with (self.path / file).open("rb") as handle:
            return os.pread(handle.fileno(), length, start)

    def json(self, file: str) -> dict[str, Any]:
        return self._json(file, dict)

    def json_list(self, file: str) -> list[object]:
        return self._json(file, list)

    def _json(self, file: str, kind: type) -> Any:
        size = self.size(file)
        if size > MAX_JSON_BYTES:
            raise RblnQuantError(
                f"{self.where(file)} is {size} bytes, over the limit of {MAX_JSON_BYTES} for JSON. Download it again."
            )
        value = parse_json(self.read(file, 0, size), self.where(file), kind)
        if _is_too_deep(value):
            raise RblnQuantError(
                f"{self.where(file)} is nested more than {_DEEPEST} deep, which is the limit. Restore it."
            )
        return value

    def download(self, files: Iterable[str]) -> "Folder":
        return self


@contextmanager
def hub_errors(repo: str) -> Iterator[None]:
    """Turn the Hub client's exceptions into advice."""
    import httpx
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise RblnQuantError(
            f"{repo} is gated. Accept its terms on the Hub, then run `hf auth login` or set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise RblnQuantError(f"{repo} has no such revision on the Hub. Check --revision.") from None
    except errors.RepositoryNotFoundError:
        raise RblnQuantError(
            f"{repo} is neither a local path nor a Hub repository that you can see. Check the spelling; "
            "for a private repository, run `hf auth login` or set HF_TOKEN."
        ) from None
    except errors.HfHubHTTPError as error:
        raise RblnQuantError(
            f"The Hub answered {error.response.status_code} for {repo}, which is no local path either. "
            "Check the name and your token (HF_TOKEN), or try again later."
        ) from None
    except (httpx.HTTPError, errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        raise RblnQuantError(
            f"The Hub is unreachable for {repo} ({type(error).__name__}). Check the network and HF_ENDPOINT, "
            "or use a local folder, or a cached copy with --local-files-only."
        ) from None
    except (OSError, RuntimeError) as error:  # the Xet client passes on only the message
        if os.strerror(errno.ENOSPC) not in str(error) and os.strerror(errno.EDQUOT) not in str(error):
            raise
        raise RblnQuantError(f"The disk filled up while {repo} was downloaded. {_MORE_SPACE}") from None


def model_info(repo: str, revision: str | None = None) -> "ModelInfo":
    """`HfApi.model_info` with file sizes, but waiting and trying again when the Hub is busy."""
    from huggingface_hub import ModelInfo, constants
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff, validate_repo_id

    validate_repo_id(repo)
    url = f"{constants.ENDPOINT}/api/models/{repo}"
    if revision is not None:
        url += f"/revision/{quote(revision, safe='')}"
    response = http_backoff(
        "GET", url, params={"blobs": True}, headers=build_hf_headers(), timeout=30, max_retries=_RETRIES
    )
    hf_raise_for_status(response)
    return ModelInfo(**response.json())


class HubRepository(Folder):
    """One commit of a Hub repository. Reads are range requests until `download` is called."""

    def __init__(self, repo: str, revision: str | None, cache_dir: str | Path | None) -> None:
        with hub_errors(repo):
            info = model_info(repo, revision)
        self.name, self.revision = repo, info.sha
        self._asked, self._cache_dir = revision, cache_dir
        self._takes_ranges = False
        self._sizes = {entry.rfilename: entry.size for entry in info.siblings or []}
        self.files = sorted(file for file in self._sizes if "/" not in file)

    def where(self, file: str) -> str:
        return f"{self.name}/{file}"

    def exists(self, file: str) -> bool:
        return file in self._sizes

    def below(self, subfolder: str) -> list[str]:
        return sorted(file for file in self._sizes if PurePosixPath(subfolder) in PurePosixPath(file).parents)

    def _url(self, file: str) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self.name, file, revision=self.revision)

    def size(self, file: str) -> int:
        from huggingface_hub import get_hf_file_metadata

        if self._sizes[file] is None:
            with hub_errors(self.name):
                self._sizes[file] = get_hf_file_metadata(self._url(file), retry_on_errors=True).size
        return self._sizes[file] or 0

    def _request(self, file: str, start: int, length: int) -> dict[str, Any]:
        from huggingface_hub.utils import build_hf_headers

        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + length - 1}"}
        return {
            "method": "GET",
            "url": self._url(file),
            "headers": headers,
            "follow_redirects": True,
            "timeout": 60,
            "max_retries": _RETRIES,
        }

    def read(self, file: str, start: int, length: int) -> bytes:
        """A mirror may ignore ranges, so a large file is read as a stream until the server has shown otherwise."""
        from huggingface_hub.utils import hf_raise_for_status, http_backoff, http_stream_backoff

        if not length:
            return b""
        request = self._request(file, start, length)
        with hub_errors(self.name), ExitStack() as stack:
            if self._takes_ranges or self.size(file) <= MAX_JSON_BYTES:
                response = http_backoff(**request)  # which also retries a connection that drops in the middle
            else:
                response = stack.enter_context(http_stream_backoff(**request))
            hf_raise_for_status(response)
            self._takes_ranges = response.status_code == 206
            skip, data = 0 if self._takes_ranges else start, bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= skip + length:
                    break
        return bytes(data[skip : skip + length])

    def _check_space(self, files: Iterable[str]) -> None:
        from huggingface_hub import constants, try_to_load_from_cache

        cache = local_path(self._cache_dir or constants.HF_HUB_CACHE)
        cache.mkdir(parents=True, exist_ok=True)
        missing = [file for file in files if not try_to_load_from_cache(self.name, file, cache, self.revision)]
        needed, free = sum(map(self.size, missing)), shutil.disk_usage(cache).free
        if needed > free:
            raise RblnQuantError(
                f"{self.name} needs {format_size(needed)} in {cache}, where {format_size(free)} is free. {_MORE_SPACE}"
            )

    def download(self, files: Iterable[str]) -> Folder:
        from huggingface_hub import hf_hub_download, snapshot_download

        wanted = list(dict.fromkeys(files))
        self._check_space(wanted)
        with hub_errors(self.name):
            # Fetching one file by the name the user gave records which commit that name means, for offline use.
            hf_hub_download(self.name, wanted[0], revision=self._asked, cache_dir=self._cache_dir)
            patterns = list(map(glob.escape, wanted))
            path = snapshot_download(
                self.name, revision=self.revision, cache_dir=self._cache_dir, allow_patterns=patterns
            )
        return Folder(Path(path), self.name, self.revision)


def open_repository(
    source: str | Path,
    *,
    revision: str | None = None,
    cache_dir: str | Path | None = None,
    local_files_only: bool = False,
) -> Folder:
    """A folder, the folder around a file, or else a Hub id."""
    name, path = str(source), local_path(source)
    if path.exists():
        if revision:
            log.warning("The revision %s is not used: %s is a local path.", revision, name)
        return Folder(path if path.is_dir() else path.parent, name)
    if path.is_symlink():
        raise RblnQuantError(f"{name} is a link to nothing, or a loop of links. Give the folder's real path.")
    if not is_hub_id(name):
        raise RblnQuantError(f"{name} does not exist. Give a folder, a .safetensors file or a Hub id (owner/name).")

    from huggingface_hub import constants, try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        if not (local_files_only or constants.HF_HUB_OFFLINE):
            return HubRepository(name, revision, cache_dir)
        config = try_to_load_from_cache(name, "config.json", cache_dir=cache_dir, revision=revision)
    except HFValidationError as error:
        raise RblnQuantError(f"{name} is neither a local path nor a Hub id: {error}") from None
    if not isinstance(config, str):
        raise RblnQuantError(
            f"{name} is neither a local path nor in the Hub cache. Run once online, without --local-files-only."
        )
    return Folder(Path(config).parent, name, Path(config).parent.name)
