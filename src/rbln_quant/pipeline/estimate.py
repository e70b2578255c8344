"""The memory and disk that a job will need, worked out before it starts."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path

from ..errors import ResumableError
from ..formats.decode import TILE_VALUES
from ..planning.layout import Layout
from ..sizes import format_size

_LIBRARIES = 450_000_000  # Python, torch and numba, as measured
_TRANSFORMERS = 300_000_000
_BATCH_TOKENS = 2048


@dataclass(frozen=True)
class Estimate:
    working: int  # memory that cannot be spilled
    states: int  # hidden states held in memory
    spilled: int
    saved: int  # on disk, for resuming
    output: int

    @property
    def disk(self) -> int:
        return self.output + self.spilled + self.saved

    def __str__(self) -> str:
        spill = f", {format_size(self.spilled)} of it for spilled hidden states" if self.spilled else ""
        return f"about {format_size(self.working + self.states)} of memory and {format_size(self.disk)} of disk{spill}"


def estimate(layout: Layout, tokens: int, ranks: int, threads: int, max_memory: int) -> Estimate:
    """Memory is for one rank, disk for the whole job."""
    plan, architecture = layout.plan, layout.plan.source.architecture
    linears = plan.source.layers[0].projections.values()
    whole = max((x.storage.codes.tensor.size for x in linears if x.storage.codes.transposed), default=0)
    working = _LIBRARIES + whole + threads * TILE_VALUES * 8
    if not plan.needs_data:
        return Estimate(working, 0, 0, 0, layout.size)

    hidden, widest = architecture.hidden, max(max(linear.shape) for linear in linears)
    weights = sum(math.prod(linear.shape) for linear in linears)
    working += _TRANSFORMERS + weights + 4 * widest * (2 * hidden + 5 * _BATCH_TOKENS)
    streams, width = 1, hidden
    if plan.fits:  # float weights, a few Hessian-sized matrices, and a few copies of the matrix being solved
        working += 4 * (2 * weights + 5 * widest**2 + 8 * widest * hidden)
        streams, width = 2, 3 * hidden + widest
    states = 4 * width * math.ceil(tokens / ranks)
    held = min(states, max(0, max_memory - working))
    return Estimate(working, held, (states - held) * ranks, 2 * 4 * streams * hidden * tokens, layout.size)


def check_disk(folder: Path, needed: int) -> None:
    """`needed` includes whatever an earlier run has already written below `folder`."""
    free = shutil.disk_usage(folder).free
    remaining = needed - sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    if remaining > free:
        raise ResumableError(
            f"The disk that holds {folder.parent} is too full: this job needs {format_size(remaining)} and "
            f"{format_size(free)} is free. Free some space, or choose an output on another disk."
        )
