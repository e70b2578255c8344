"""What a run has finished, kept so that the same command can continue after a kill.

Below the staging folder, in a folder named by the job's fingerprint:

    output/    finished shards          records/   each shard's checksums and part of the manifest
    states/    calibration state        scratch/   files still being written, and spilled batches
"""

import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import RblnQuantError, ResumableError, some
from ..formats.files import portable_stamp, sync, write_whole
from ..formats.header import read_header
from ..formats.reader import read_tensor
from ..formats.repository import Folder
from ..output.checksums import checksummed_json, digest, is_intact, read_checksummed_json
from ..output.evidence import SourceWatch
from ..output.layout import Output
from ..output.staging import Staging
from ..output.writer import ShardWriter
from ..planning import Plan
from ..progress import log
from ..results import BlockRecord
from ..version import __version__

if TYPE_CHECKING:
    from ..runtime.states import States

_JOB = "job.json"


def fingerprint(plan: Plan, data: object) -> dict[str, str]:
    """Everything that the output's bytes depend on. Weights are known by their files' sizes and times."""
    checkpoint = plan.source.checkpoint
    # A Hub commit names its content, and each machine downloads it at another time.
    files = checkpoint.folder.revision or {
        file: portable_stamp(checkpoint.folder.path / file) for file in checkpoint.shards
    }
    places = [[name, tensor.file, tensor.offset] for name, tensor in checkpoint.tensors.items()]
    source = [files, checkpoint.config, plan.source.producer.settings, places]
    recipe = [plan.recipe(), plan.method.steps()]
    parts = {"source": source, "recipe": recipe, "data": data, "release of rbln-quant": __version__}
    return {name: digest(value) for name, value in parts.items()}


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


class Journal:
    """Shards are synced and recorded on a background thread, while the next one is computed."""

    def __init__(self, staging: Staging, output: Output, *, job: dict[str, str], rank: int, watch: SourceWatch) -> None:
        self._staging = staging
        self._watch = watch
        self._planned = output
        self._job = job
        self._rank = rank
        self.root = staging.root / digest(job)
        self.output, self.states = self.root / "output", self.root / "states"
        self.scratch = self.root / "scratch" / str(rank)
        self._thread = ThreadPoolExecutor(1)
        self._pending: list[Future] = []

    def start(self, ranks: int) -> list[str]:
        """For rank 0: clear away other jobs' work, and any that is damaged. Returns what had changed since them."""
        # Inodes are not in the folder's name, since each machine of a job may have its own copy of the source.
        job = {**self._job, "source": digest([self._job["source"], self._watch.stamps(companions=False)])}
        changed = []
        for other in self._staging.jobs():
            earlier = read_checksummed_json(other / _JOB)
            if earlier == job and other == self.root:
                continue
            if earlier:
                changed += [name for name, value in job.items() if earlier.get(name) != value]
            elif other == self.root:
                log.warning("Redoing damaged work: all of it, since %s is unreadable.", other / _JOB)
            shutil.rmtree(other)
        shutil.rmtree(self.scratch.parent, ignore_errors=True)
        scratches = [self.scratch.parent / str(rank) for rank in range(ranks)]
        for folder in (self.output, self.states, self.root / "records", *scratches):
            folder.mkdir(parents=True, exist_ok=True)
        write_whole(self.root / _JOB, checksummed_json(job))
        self._drop_damaged()
        return changed

    def _drop_damaged(self) -> None:
        """Leave only files that match their records, so that every rank then finds the same work finished."""
        work = {
            self.output / self._planned.file(shard): self._record_path(shard) for shard in range(self._planned.shards)
        }
        for path in self.output.iterdir():
            if path not in work:  # the small files are written afresh
                _remove(path)
        for path in self.states.iterdir():
            work[path.with_suffix("")] = path.with_suffix(".json")
        damaged = []
        for path, record_path in work.items():
            record = read_checksummed_json(record_path)
            if record and is_intact(path, record["receipt"]):
                continue
            if record_path.exists():
                damaged.append(path.name)
            _remove(record_path)
            _remove(path)
        if damaged:
            log.warning("Redoing damaged work: %s.", some(damaged))

    def _record_path(self, shard: int) -> Path:
        return self.root / "records" / f"{shard}.json"

    def has(self, shard: int) -> bool:
        return self._record_path(shard).exists() and (self.output / self._planned.file(shard)).exists()

    def records(self) -> tuple[list[BlockRecord], dict[str, str]]:
        """Every shard's record and checksum. A shard is read back only if it was touched since it was written."""
        records, checksums = [], {}
        for shard in range(self._planned.shards):
            path, record = self.output / self._planned.file(shard), read_checksummed_json(self._record_path(shard))
            if not (record and is_intact(path, record["receipt"], trust_mtime=True)):
                raise ResumableError(f"{path} or its record was damaged during the run. The same command redoes it.")
            records.append(record["block"])
            checksums[path.name] = record["receipt"]["checksum"]
        return records, checksums

    def _commit(self, *moves: tuple[Path, Path]) -> None:
        def move() -> None:
            for written, place in moves:
                sync(written)
                written.replace(place)

        self._watch.check()
        self.flush(leave=2)
        self._pending.append(self._thread.submit(move))

    def flush(self, leave: int = 0) -> None:
        """Wait until no more than `leave` commits are under way."""
        while len(self._pending) > leave:
            self._pending.pop(0).result()

    def close(self) -> None:
        self._thread.shutdown()

    @contextmanager
    def shard(self, shard: int) -> Iterator[tuple[ShardWriter, BlockRecord]]:
        """A writer to fill, and the shard's record."""
        file, record = self._planned.file(shard), BlockRecord(layers={}, kv_cache={})
        writer = ShardWriter(self.scratch / file, self._planned.tensors(shard))
        yield writer, record
        note = self.scratch / f"{shard}.json"
        note.write_text(checksummed_json({"receipt": writer.receipt(), "block": record}))
        self._commit((self.scratch / file, self.output / file), (note, self._record_path(shard)))

    def _state_path(self, layer: int, rank: int) -> Path:
        return self.states / f"after-{layer}-rank-{rank}"

    def layers_calibrated(self, ranks: int) -> int:
        """How many layers are written, with every rank's hidden states saved after the last of them."""
        layers = self._planned.source.architecture.layers
        written = next((layer for layer in range(layers) if not self.has(layer)), layers)
        saved = (n for n in range(written, 0, -1) if all(self._state_path(n - 1, r).exists() for r in range(ranks)))
        return next(saved, 0)

    def save_states(self, layer: int, streams: Mapping[str, "States"]) -> None:
        """Call once every rank has flushed the layer before, whose states are the ones to fall back on."""
        outdated = self._state_path(layer - 2, self._rank)
        outdated.with_suffix(".json").unlink(missing_ok=True)
        self._pending.append(self._thread.submit(outdated.unlink, missing_ok=True))  # freeing blocks waits for the disk
        path = self.scratch / f"states-{layer}"
        shapes = {
            f"{name}.{i}": ("F32", shape) for name, states in streams.items() for i, shape in enumerate(states.shapes)
        }
        writer = ShardWriter(path, shapes, direct=False)  # so that the disk works during the next layer
        for name, states in streams.items():
            for i, batch in enumerate(states):
                try:
                    writer.put(f"{name}.{i}", batch)
                except RblnQuantError:
                    raise RblnQuantError(
                        f"The hidden states after layer {layer} are not finite, so nothing can be calibrated on them. "
                        "Check that layer's weights and scales in the source."
                    ) from None
        note, place = path.with_suffix(".json"), self._state_path(layer, self._rank)
        note.write_text(checksummed_json({"receipt": writer.receipt()}))
        self._commit((path, place), (note, place.with_suffix(".json")))

    def load_states(self, layer: int, streams: Mapping[str, "States"]) -> None:
        tensors = read_header(Folder(self.states, str(self.states)), self._state_path(layer, self._rank).name)
        for name, states in streams.items():
            for i in range(len(tensors) // len(streams)):
                states.append(read_tensor(self.states, tensors[f"{name}.{i}"]))
