"""Which bytes a result belongs to, and whether they are still there, during a run and after it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..errors import RblnQuantError, some
from ..formats.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from ..formats.checkpoint import CONFIG, INDEX, MANIFEST, Checkpoint
from ..formats.companions import companions_in, is_licence, read_sentence_modules
from ..formats.files import Stamp
from ..formats.producers import SETTINGS_FILES
from ..formats.repository import Folder, is_inside
from ..options.data import SUFFIXES
from ..results import Evidence, Identity, Manifest
from .checksums import digest, file_checksum
from .manifest import read_manifest

_WEIGHT_FILES = (".safetensors", ".rbln")


def _weight_checksums(folder: Folder, manifest: Manifest | None) -> dict[str, str]:
    recorded = manifest["checksums"] if manifest else {}
    files = [file for file in recorded or folder.files if file.endswith(_WEIGHT_FILES) and is_inside(file)]
    return {file: file_checksum(folder.path / file, recorded.get(file, "")) for file in files}


def damaged_weights(folder: Folder, manifest: Manifest) -> list[str]:
    """The files that are not as they were written."""
    if not manifest["checksums"]:
        return []
    return [file for file, found in _weight_checksums(folder, manifest).items() if found != manifest["checksums"][file]]


def identity_of(folder: Folder) -> Identity:
    manifest = read_manifest(folder)
    settings = {file: file_checksum(Path(folder.where(file))) for file in settings_files(folder)}
    scheme = manifest and manifest["quantization"]
    return Identity(weights=digest(_weight_checksums(folder, manifest)), settings=digest([settings, scheme]))


def settings_files(folder: Folder) -> list[str]:
    """Those beside the weights that decide what a model computes."""
    files = [
        CONFIG,
        INDEX,
        ADAPTER_CONFIG,
        *SETTINGS_FILES,
        *companions_in(folder),
        *read_sentence_modules(folder).files,
    ]
    return [file for file in files if folder.exists(file) and not is_licence(file)]


def _weight_paths(checkpoint: Checkpoint) -> list[Path]:
    adapter = [checkpoint.adapter.folder.path / ADAPTER_WEIGHTS] if checkpoint.adapter else []
    return [*(checkpoint.folder.path / file for file in checkpoint.shards), *adapter]


def has_same_weights(first: Checkpoint, second: Checkpoint) -> bool:
    paths = _weight_paths(first), _weight_paths(second)
    first_sizes, second_sizes = ([path.stat().st_size for path in each] for each in paths)
    return first_sizes == second_sizes and all(
        file_checksum(a) == file_checksum(b) for a, b in zip(*paths, strict=True)
    )


def _checksum(path: Path) -> str:
    """A folder's is of the names of its data files."""
    if not path.is_dir():
        return file_checksum(path)
    names = (file.relative_to(path) for file in path.rglob("*") if file.suffix.lower() in SUFFIXES)
    return digest(sorted(name.as_posix() for name in names if not any(part[0] == "." for part in name.parts)))


def checksums_of(paths: Iterable[Path]) -> dict[str, str]:
    return {str(path.absolute()): _checksum(path) for path in paths}


def evidence_for(checkpoint: Checkpoint, reference: Checkpoint | None = None) -> Evidence:
    """Take it before the work. Whoever reads the data adds its files."""
    files: dict[str, str] = {}
    if reference:
        paths = [Path(reference.folder.where(file)) for file in (*settings_files(reference.folder), ADAPTER_WEIGHTS)]
        if reference.adapter:
            paths.append(reference.adapter.folder.path / ADAPTER_CONFIG)
        files = checksums_of([*paths, *_weight_paths(reference)])
    return Evidence(
        **identity_of(checkpoint.folder),
        folder=str(checkpoint.folder.path.absolute()),
        reference=digest(list(files.values())) if reference else None,
        files=files,
    )


def change_since(evidence: Evidence, now: Identity) -> str | None:
    """What has changed. A reference or data that is not on this machine cannot have."""
    if evidence["weights"] != now["weights"]:
        return "the weights"
    if evidence["settings"] != now["settings"]:
        return "the config, tokenizer, template or processor"
    for file, recorded in evidence["files"].items():
        if _checksum(Path(file)) not in ("", recorded):
            return "the reference or the data"
    return None


def watched_files(checkpoint: Checkpoint) -> list[tuple[Folder, str]]:
    """Every file that the output depends on, including those whose absence it depends on."""
    files = [CONFIG, INDEX, MANIFEST, *SETTINGS_FILES, *checkpoint.shards, *checkpoint.companions]
    watched = [(checkpoint.folder, file) for file in files]
    if checkpoint.adapter:
        watched += [(checkpoint.adapter.folder, file) for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
    return watched


class SourceWatch:
    """Compares each file with what it was when it was first read, which for a shard is when its header was."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._first = {(folder, file): folder.first_stamp(file) for folder, file in watched_files(checkpoint)}
        self._companions = {(checkpoint.folder, file) for file in checkpoint.companions}

    def stamps(self, *, companions: bool) -> list[Stamp | None]:
        return [stamp for key, stamp in self._first.items() if companions or key not in self._companions]

    def check(self) -> None:
        changed = [(folder, file) for (folder, file), stamp in self._first.items() if folder.stamp(file) != stamp]
        if changed:
            raise RblnQuantError(
                f"{some(folder.where(file) for folder, file in changed)} changed during the run, so the result could "
                "mix two models and was not published. Run the same command again once nothing writes there."
            )

    @contextmanager
    def explaining_changes(self) -> Iterator[None]:
        """A file that is swapped under a reader can cause any error, so report the swap instead."""
        try:
            yield
        except Exception:
            self.check()
            raise


@contextmanager
def watching(*checkpoints: Checkpoint) -> Iterator[None]:
    """Refuse what was computed meanwhile if any of their files changed."""
    with ExitStack() as stack:
        for watch in map(SourceWatch, checkpoints):
            stack.enter_context(watch.explaining_changes())
            stack.callback(watch.check)
        yield
