"""What a run has finished, kept so that the same command can continue after a kill.

Below the staging folder, in a folder named by the job's fingerprint:

    output/    finished shards          records/   each finished shard's part of the manifest
    states/    calibration state        scratch/   files still being written, and spilled batches
"""

import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..formats.header import read_header
from ..formats.output import Output
from ..formats.reader import read_tensor
from ..formats.repository import Folder
from ..formats.staging import Staging, sync
from ..formats.writer import ShardWriter
from ..planning import Plan
from ..results import BlockRecord
from ..version import __version__

if TYPE_CHECKING:
    from ..runtime.states import States

_JOB = "job.json"


def fingerprint(plan: Plan, data: object) -> dict[str, str]:
    """Everything that the output's bytes depend on. Weights are known by their files' sizes and times."""
    checkpoint = plan.source.checkpoint
    stats = {file: (checkpoint.folder.path / file).stat() for file in checkpoint.shards}
    # A Hub commit names its content, and each machine downloads it at another time.
    files = checkpoint.folder.revision or {file: [stat.st_size, stat.st_mtime_ns] for file, stat in stats.items()}
    places = [[name, tensor.file, tensor.offset] for name, tensor in checkpoint.tensors.items()]
    source = [files, checkpoint.config, plan.source.producer.settings, places]
    recipe = [plan.recipe(), [step.record() for step in plan.steps]]
    parts = {"source": source, "recipe": recipe, "data": data, "release of rbln-quant": __version__}
    return {name: _digest(value) for name, value in parts.items()}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


class Journal:
    """Shards are synced and recorded on a background thread, while the next one is computed."""

    def __init__(self, staging: Staging, output: Output, *, job: dict[str, str], rank: int) -> None:
        self._staging = staging
        self._planned = output
        self._job = job
        self._rank = rank
        self.root = staging.root / _digest(job)
        self.output, self.states = self.root / "output", self.root / "states"
        self.scratch = self.root / "scratch" / str(rank)
        self._thread = ThreadPoolExecutor(1)
        self._pending: list[Future] = []

    def start(self, ranks: int) -> list[str]:
        """For rank 0: clear away other jobs' work. Returns what had changed since them."""
        changed = []
        for other in self._staging.root.iterdir():
            if other.is_dir() and other != self.root:
                try:
                    earlier = json.loads((other / _JOB).read_bytes())
                except (OSError, ValueError):
                    earlier = self._job
                changed += [name for name, digest in self._job.items() if earlier.get(name) != digest]
                shutil.rmtree(other)
        shutil.rmtree(self.scratch.parent, ignore_errors=True)
        scratches = [self.scratch.parent / str(rank) for rank in range(ranks)]
        for folder in (self.output, self.states, self.root / "records", *scratches):
            folder.mkdir(parents=True, exist_ok=True)
        (self.root / _JOB).write_text(json.dumps(self._job))
        return changed

    def _record_path(self, shard: int) -> Path:
        return self.root / "records" / f"{shard}.json"

    def has(self, shard: int) -> bool:
        return self._record_path(shard).exists() and (self.output / self._planned.file(shard)).exists()

    def records(self) -> list[BlockRecord]:
        return [json.loads(self._record_path(shard).read_bytes()) for shard in range(self._planned.shards)]

    def _commit(self, *moves: tuple[Path, Path]) -> None:
        def move() -> None:
            for written, place in moves:
                sync(written)
                written.replace(place)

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
        writer.check_complete()
        note = self.scratch / f"{shard}.json"
        note.write_text(json.dumps(record))
        self._commit((self.scratch / file, self.output / file), (note, self._record_path(shard)))

    def _state_path(self, layer: int, rank: int) -> Path:
        return self.states / f"after-{layer}-rank-{rank}"

    def layers_calibrated(self, ranks: int) -> int:
        """How many layers are written, with every rank's hidden states saved after the last of them."""
        layers = len(self._planned.source.blocks)
        written = next((layer for layer in range(layers) if not self.has(layer)), layers)
        saved = (n for n in range(written, 0, -1) if all(self._state_path(n - 1, r).exists() for r in range(ranks)))
        return next(saved, 0)

    def save_states(self, layer: int, streams: Mapping[str, "States"]) -> None:
        """Call once every rank has flushed the layer before, whose states are the ones to fall back on."""
        self._state_path(layer - 2, self._rank).unlink(missing_ok=True)
        path = self.scratch / f"states-{layer}"
        shapes = {
            f"{name}.{i}": ("F32", shape) for name, states in streams.items() for i, shape in enumerate(states.shapes)
        }
        writer = ShardWriter(path, shapes)
        for name, states in streams.items():
            for i, batch in enumerate(states):
                writer.put(f"{name}.{i}", batch)
        self._commit((path, self._state_path(layer, self._rank)))

    def load_states(self, layer: int, streams: Mapping[str, "States"]) -> None:
        tensors = read_header(Folder(self.states, str(self.states)), self._state_path(layer, self._rank).name)
        for name, states in streams.items():
            for i in range(len(tensors) // len(streams)):
                states.append(read_tensor(self.states, tensors[f"{name}.{i}"]))
