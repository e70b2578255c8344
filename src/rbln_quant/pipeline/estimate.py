"""The memory and disk that a job will need, worked out before it starts."""

import math
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..errors import ResumableError
from ..families import BlockSpec
from ..formats.decode import TILE_VALUES
from ..formats.describe import Linear
from ..planning import Plan
from ..planning.steps import Solve
from ..sizes import format_size

_LIBRARIES = 450_000_000  # Python, torch and numba, as measured
_TRANSFORMERS = 300_000_000
_BATCH_TOKENS = 2048


@dataclass(frozen=True, kw_only=True)
class Estimate:
    working: int  # memory that cannot be spilled
    states: int = 0  # hidden states held in memory
    spilled: int = 0
    saved: int = 0  # on disk, for resuming
    output: int

    @property
    def disk(self) -> int:
        return self.output + self.spilled + self.saved

    def __str__(self) -> str:
        spill = f", {format_size(self.spilled)} of it for spilled hidden states" if self.spilled else ""
        return f"about {format_size(self.working + self.states)} of memory and {format_size(self.disk)} of disk{spill}"


def _values(linears: Iterable[Linear]) -> int:
    return sum(math.prod(linear.shape) for linear in linears)


def _routed_values(block: BlockSpec) -> tuple[int, int]:
    """Of all a block's routed experts, and of one."""
    total = sum(math.prod(block.linears[name].shape) for name in block.routed)
    return total, total // len(block.experts.routed) if block.experts else 0


def estimate(plan: Plan, *, tokens: int, pixels: int = 0, ranks: int, threads: int, max_memory: int) -> Estimate:
    """Memory is for one rank, disk for the whole job. `pixels` is the size of the samples' images."""
    architecture = plan.source.architecture
    linears = max((block.linears.values() for block in plan.source.blocks), key=_values)
    whole = max((x.storage.codes.tensor.size for x in linears if x.storage.codes.transposed), default=0)
    working = _LIBRARIES + whole + threads * TILE_VALUES * 8
    if not plan.needs_data:
        return Estimate(working=working, output=plan.output.size)

    batch = max(_BATCH_TOKENS, plan.options.seq_len or 0)  # a longer sequence is a batch by itself
    hidden, widest = architecture.hidden, max(max(linear.shape) for linear in linears)
    # Routed experts are held as codes or as stored, and only one of them in float32.
    routed, one_expert = _routed_values(max(architecture.blocks, key=lambda block: len(block.routed)))
    weights = max(0, _values(linears) - routed) + one_expert
    stored_size = max((x.storage.codes.tensor.size // x.storage.codes.tensor.count for x in linears), default=0)
    working += routed * (1 + stored_size if plan.step(Solve) or not plan.output.target.quantizes_experts else 1)
    working += _TRANSFORMERS + weights + 4 * widest * (2 * hidden + 5 * batch)
    if pixels:  # the tower runs in float32, before any block is read
        tower = sum(
            tensor.count for name, tensor in plan.source.passed_through.items() if architecture.is_in_tower(name)
        )
        working += pixels + 4 * tower
    streams, width = 1, hidden
    if plan.step(Solve):  # float weights, a few Hessian-sized matrices, and a few copies of the matrix being solved
        working += 4 * (2 * weights + 5 * widest**2 + 8 * widest * hidden)
        streams, width = 2, max(7 * hidden, 4 * hidden + widest)
    states = 4 * width * math.ceil(tokens / ranks)
    held = min(states, max(0, max_memory - working))
    saved = 2 * 4 * streams * hidden * tokens
    return Estimate(working=working, states=held, spilled=(states - held) * ranks, saved=saved, output=plan.output.size)


def check_disk(folder: Path, needed: int) -> None:
    """`needed` includes whatever an earlier run has already written below `folder`."""
    free = shutil.disk_usage(folder).free
    remaining = needed - sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    if remaining > free:
        raise ResumableError(
            f"The disk that holds {folder.parent} is too full: this job needs {format_size(remaining)} and "
            f"{format_size(free)} is free. Free some space, or choose an output on another disk."
        )
