"""The rows of Parquet and Arrow files and of Hub data sets, which need the `data` extra."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import RblnQuantError
from ..formats.files import local_path
from ..options.groups import HubOptions
from .streams import Cursor, Rows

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


def _batch_rows(batch: Any, cursor: Cursor, *, span: tuple[float, float], before: int, path: Path) -> Rows:
    """The rows are taken to lie evenly over `span`, in bytes of the file."""
    start, end = span
    for index in range(batch.num_rows):
        if cursor.offset > end:
            return
        if start + (end - start) * (index + 1) / batch.num_rows >= cursor.offset:
            yield f"{path}, row {before + index + 1}", _as_written(batch.slice(index, 1).to_pylist()[0])


def parquet_rows(path: Path, cursor: Cursor) -> Rows:
    pyarrow = _imported("pyarrow", f"{path} is Parquet")
    parquet = _imported("pyarrow.parquet", f"{path} is Parquet")
    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            row_bytes, group_end = path.stat().st_size / max(1, file.metadata.num_rows), 0
            for group in range(file.num_row_groups):
                before = group_end
                group_end += file.metadata.row_group(group).num_rows
                for batch in file.iter_batches(_BATCH_ROWS, row_groups=[group], use_threads=False):
                    if cursor.offset > group_end * row_bytes:
                        break
                    span = (before * row_bytes, (before + batch.num_rows) * row_bytes)
                    yield from _batch_rows(batch, cursor, span=span, before=before, path=path)
                    before += batch.num_rows
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise RblnQuantError(f"{path} is not valid Parquet ({error}). Export it again.") from None


def arrow_rows(path: Path, cursor: Cursor) -> Rows:
    """The stream format, which `save_to_disk` writes."""
    pyarrow = _imported("pyarrow", f"{path} is an Arrow file")
    try:
        with pyarrow.OSFile(str(path)) as file:
            start, before = 0, 0
            for batch in pyarrow.ipc.open_stream(file):
                end = file.tell()
                yield from _batch_rows(batch, cursor, span=(start, end), before=before, path=path)
                start, before = end, before + batch.num_rows
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise RblnQuantError(f"{path} is not a valid Arrow stream ({error}). Save the data set again.") from None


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
