"""The rows of Parquet and Arrow files and of Hub data sets, which need the `data` extra."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import RblnQuantError
from ..formats.files import local_path
from ..options.groups import HubOptions
from .readers import Rows

HUB_FORM = "The form is hf:OWNER/NAME[:SUBSET[:SPLIT]]."
_BATCH_ROWS = 32
_EXTRA = "Install the extra for it: pip install '.[data]' in a clone of rbln-quant, or pip install pyarrow datasets."


def missing_extra(subject: str) -> RblnQuantError:
    return RblnQuantError(f"{subject}. {_EXTRA}")


def _imported(name: str, subject: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise missing_extra(subject) from None


def _without_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None or key == "content"}
    return value


def _as_written(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each nested object the fields of all the others, as nulls."""
    return {name: _without_nulls(value) for name, value in row.items()}


def arrow_rows(path: Path) -> Rows:
    """Of a Parquet file, or of the Arrow stream that `save_to_disk` writes."""
    kind = "Parquet" if path.suffix.lower() == ".parquet" else "an Arrow stream"
    pyarrow, parquet = (_imported(name, f"{path} is {kind}") for name in ("pyarrow", "pyarrow.parquet"))
    try:
        with pyarrow.OSFile(str(path)) as file:
            if kind == "Parquet":
                batches = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(_BATCH_ROWS)
            else:
                batches = pyarrow.ipc.open_stream(file)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield f"{path}, row {number}", _as_written(row)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise RblnQuantError(f"{path} is not valid as {kind} ({error}). Export it again.") from None


@contextmanager
def _offline(*settings: Any) -> Iterator[None]:
    """`load_dataset` has no argument that stops every request. These modules' switches do."""
    before = [module.HF_HUB_OFFLINE for module in settings]
    for module in settings:
        module.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        for module, value in zip(settings, before, strict=True):
            module.HF_HUB_OFFLINE = value


def _hub_stream(data: str, hub: HubOptions) -> Iterator[dict[str, Any]]:
    import huggingface_hub

    datasets = _imported("datasets", f"{data} is a Hub data set")
    name, subset, split = [*data.split(":")[1:], "", ""][:3]
    cache = str(local_path(hub.cache_dir)) if hub.cache_dir else None

    def load(place: str) -> Any:
        stream = datasets.load_dataset(place, subset or None, split=split or "train", streaming=True, cache_dir=cache)
        return stream.decode(False) if stream.features else stream  # decoding an image may fetch its URL

    if not (hub.local_files_only or huggingface_hub.constants.HF_HUB_OFFLINE):
        yield from load(name)
        return
    with _offline(datasets.config, huggingface_hub.constants):
        stream = None
        with suppress(FileNotFoundError):  # the files are not in the Hub's cache, but `datasets` has its own
            stream = load(
                huggingface_hub.snapshot_download(name, repo_type="dataset", cache_dir=cache, local_files_only=True)
            )
        try:
            stream = load(name) if stream is None else stream
        except ConnectionError:
            option = f" --cache-dir {cache}" if cache else ""
            raise RblnQuantError(
                f"{data} is not in the cache, and --local-files-only or HF_HUB_OFFLINE rules out the network. "
                f"Fetch it first (hf download {name} --repo-type dataset{option}), or give --data a file."
            ) from None
    yield from stream


def hub_rows(data: str, hub: HubOptions) -> Rows:
    try:
        for number, row in enumerate(_hub_stream(data, hub), 1):
            yield f"{data}, row {number}", _as_written(row)
    except RblnQuantError:
        raise
    except Exception as error:  # the library passes on its file systems' and parsers' own exceptions
        raise RblnQuantError(f"{data} cannot be read ({error}). {HUB_FORM}") from None
