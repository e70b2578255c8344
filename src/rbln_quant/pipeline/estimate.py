"""The memory and disk that a job will need, worked out before it starts."""

import math
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..errors import RblnQuantError, ResumableError
from ..families import BlockSpec
from ..formats.decode import TILE_VALUES
from ..formats.describe import Linear
from ..planning import Plan
from ..quant.solver import work_values
from ..sizes import format_size

_LIBRARIES = 450_000_000  # Python, torch and numba, as measured
_TRANSFORMERS = 300_000_000
_BATCH_TOKENS = 2048
_GAPS = 1.25  # between the tensors in a GPU's allocator, as large ones come and go


@dataclass(frozen=True, kw_only=True)
class Estimate:
    working: int  # memory that cannot be spilled
    states: int = 0  # hidden states held in memory
    spilled: int = 0
    saved: int = 0  # on disk: for resuming, and a layer's fitted experts
    output: int
    device_working: int = 0  # as `working`, on a GPU
    device_states: int = 0

    @property
    def disk(self) -> int:
        return self.output + self.spilled + self.saved

    def __str__(self) -> str:
        spill = f", {format_size(self.spilled)} of it for spilled hidden states" if self.spilled else ""
        on_device = self.device_working + self.device_states
        device = f"{format_size(on_device)} of GPU memory, " if on_device else ""
        memory = format_size(self.working + self.states)
        return f"about {device}{memory} of memory and {format_size(self.disk)} of disk{spill}"


def _values(linears: Iterable[Linear]) -> int:
    return sum(math.prod(linear.shape) for linear in linears)


def _routed_values(block: BlockSpec) -> tuple[int, int]:
    """Of all a block's routed experts, and of one."""
    total = sum(math.prod(block.linears[name].shape) for name in block.routed)
    return total, total // len(block.experts.routed) if block.experts else 0


def _computing(plan: Plan, index: int, *, on_cpu: bool) -> int:
    """What calibrating a block takes wherever it is computed, hidden states aside."""
    architecture, linears = plan.source.architecture, plan.source.blocks[index].linears.values()
    batch = max(_BATCH_TOKENS, plan.options.seq_len or 0)  # a longer sequence is a batch by itself
    hidden, widest = architecture.hidden, max(max(linear.shape) for linear in linears)
    # Only a few routed experts are held at a time.
    routed, one_expert = _routed_values(architecture.blocks[index])
    weights = max(0, _values(linears) - routed) + one_expert
    solve, weigh = plan.method.solve, plan.method.weigh_outputs
    size = 4 * one_expert + weights + 4 * widest * (2 * hidden + 5 * batch)
    if solve:  # float weights, a Hessian and its factor, and a few copies of the rows that are being solved
        solving = min(work_values(on_cpu=on_cpu), solve.trials * max(routed, widest * hidden))
        size += 4 * (weights + 2 * widest**2 + (6 if routed else 3) * solving)
    if weigh and weigh.whole_model:  # the Hessians of the outputs, or the head
        size += 4 * max(sum(linear.shape[0] ** 2 for linear in linears), architecture.vocabulary * hidden)
    return size


def estimate(
    plan: Plan,
    *,
    tokens: int,
    pixels: int = 0,
    ranks: int,
    threads: int,
    max_memory: int,
    device_memory: int | None = None,
) -> Estimate:
    """Memory is for one rank, disk for the whole job. `pixels` is the size of the samples' images.

    `device_memory` is the budget of a GPU, if the job runs on one.
    """
    architecture, hidden = plan.source.architecture, plan.source.architecture.hidden
    linears = max((block.linears.values() for block in plan.source.blocks[: architecture.layers]), key=_values)
    whole = max((x.storage.codes.tensor.size for x in linears if x.storage.codes.transposed), default=0)
    working = _LIBRARIES + whole + threads * TILE_VALUES * 8
    if not plan.needs_data:
        return Estimate(working=working, output=plan.output.size)

    indices = range(architecture.layers)
    computing = max(_computing(plan, index, on_cpu=device_memory is None) for index in indices)
    if pixels:  # the tower runs in float32, before any block is read
        passed = plan.source.passed_through
        computing += 4 * sum(tensor.count for name, tensor in passed.items() if architecture.is_in_tower(name))
    streams, width = 1, hidden
    if plan.method.solve:
        widest = max(max(linear.shape) for index in indices for linear in architecture.blocks[index].linears.values())
        streams, width = 2, max(7 * hidden, 4 * hidden + widest)
    states = 4 * width * math.ceil(tokens / ranks)
    routed = max(_routed_values(block)[0] for block in architecture.blocks)
    if routed:  # every rank has the experts' inputs and outputs for all the tokens
        states += 4 * hidden * 2 * streams * tokens
    if (weigh := plan.method.weigh_outputs) and weigh.whole_model:
        states += 4 * hidden * architecture.layers * math.ceil(min(tokens, weigh.tokens) / ranks)

    device_working = device_states = 0
    if device_memory is not None:  # the host holds this block and the next
        device_working = int(_GAPS * computing)
        device_states = min(states, max(0, device_memory - device_working))
        computing, states = 2 * 4 * (_values(linears) - routed), states - device_states
    working += _TRANSFORMERS + computing + pixels
    held = min(states, max(0, max_memory - working))
    return Estimate(
        working=working,
        states=held,
        spilled=(states - held) * ranks,
        saved=2 * 4 * streams * hidden * tokens + (routed * 5 // 4 if plan.method.solve else 0),
        output=plan.output.size,
        device_working=device_working,
        device_states=device_states,
    )


def check_device(needs: Estimate, budget: int | None) -> None:
    if budget is not None and needs.device_working > budget:
        raise RblnQuantError(
            f"One layer's work needs about {format_size(needs.device_working)} of GPU memory, and "
            f"{format_size(budget)} may be used. Free the GPU, raise --max-device-memory if it is set, lower --effort, "
            "or use --device cpu."
        )


def check_disk(folder: Path, needed: int) -> None:
    """`needed` includes whatever an earlier run has already written below `folder`."""
    free = shutil.disk_usage(folder).free
    remaining = needed - sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    if remaining > free:
        raise ResumableError(
            f"The disk that holds {folder.parent} is too full: this job needs {format_size(remaining)} and "
            f"{format_size(free)} is free. Free some space, or choose an output on another disk."
        )
