"""The pipeline's driver: read each block, take the plan's steps, and write it."""

import errno
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..calibrate.transforms import OuterMaps
from ..errors import RblnQuantError, ResumableError, UsageError, is_out_of_memory
from ..machine import reuse_freed_memory
from ..options.groups import HubOptions
from ..output.evidence import SourceWatch
from ..output.manifest import local_manifest
from ..output.staging import Staging
from ..planning import Plan
from ..planning.notes import idle_expert_notes
from ..progress import log, track
from ..results import Manifest
from ..runtime.block import Block, read_planned_block
from ..runtime.device import float32_arithmetic, resolve_device, usable_memory
from ..runtime.pool import thread_count
from ..runtime.ranks import Ranks, join_ranks, local_device
from ..runtime.states import Store
from .estimate import Estimate, check_device, check_disk, estimate
from .finish import finish
from .journal import Journal, fingerprint
from .preflight import preflight
from .shards import write_block, write_outer_shard

if TYPE_CHECKING:
    from ..calibrate.calibration import Calibration


@contextmanager
def _full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise ResumableError(
            f"The disk is full ({error.strerror}) while writing {folder}. Any finished layers are kept in "
            f"{Staging(folder).root}: free some space and run the same command to continue."
        ) from error


@contextmanager
def _out_of_memory(needs: Estimate) -> Iterator[None]:
    """The budgets decide only where hidden states wait, so a job goes on under others."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        on_device = needs.device_working and not isinstance(error, MemoryError) and "CPUAllocator" not in str(error)
        flag, least, states = "--max-memory", needs.working, needs.states
        if on_device:
            flag, least, states = "--max-device-memory", needs.device_working, needs.device_states
        way_out = "once more is free"
        if states > least // 10:
            way_out = f"with {flag} {math.ceil((least + states // 4) / 1e6)}MB"
        raise ResumableError(
            f"{'The GPU' if on_device else 'The machine'} ran out of memory. Finished layers are kept: run the same "
            f"command {way_out} to continue. A lower --seq-len or --effort needs less, and starts afresh."
        ) from error


@float32_arithmetic()
def run_pipeline(
    plan: Plan,
    folder: Path,
    *,
    overwrite: bool,
    device: str | None,
    memory: int,
    device_memory: int | None = None,
    hub: HubOptions | None = None,
) -> tuple[Manifest, bool]:
    """Write the output folder. Returns its manifest, and whether this process led the job."""
    staging, processor = Staging(folder), local_device(resolve_device(device))
    if processor.type == "cpu" and device_memory is not None:
        raise UsageError("--max-device-memory is for a GPU: add --device cuda, or use --max-memory.")
    budget = min((size for size in (usable_memory(processor), device_memory) if size is not None), default=None)
    needs_for = partial(estimate, threads=thread_count(), max_memory=memory, device_memory=budget)
    check_device(needs_for(plan, tokens=0, ranks=1), budget)
    watch = SourceWatch(plan.source.checkpoint)
    with watch.explaining_changes():
        plan, samples = preflight(plan, device=processor, hub=hub)
    data = samples.summary() if samples else None

    with _full_disk(folder), join_ranks(processor) as ranks, ExitStack() as stack:
        if samples and samples.count < ranks.size:
            raise RblnQuantError(f"{ranks.size} ranks need at least as many samples: raise --samples.")
        if ranks.leads:
            stack.enter_context(staging.held(overwrite=overwrite))
        stack.enter_context(watch.explaining_changes())
        job = fingerprint(plan, data and {**data, "ranks": ranks.size, "device": processor.type})
        journal = stack.enter_context(closing(Journal(staging, plan.output, job=job, rank=ranks.rank, watch=watch)))
        tokens, pixels = (samples.tokens, samples.pixels) if samples else (0, 0)
        needs = needs_for(plan, tokens=tokens, pixels=pixels, ranks=ranks.size)
        check_device(needs, budget)
        if ranks.leads:
            check_disk(staging.root, needs.disk)
            if changed := journal.start(ranks.size):
                log.warning("Starting afresh: the %s changed since the unfinished run.", " and the ".join(changed))
            log.info("Writing %s. This needs %s.", plan.scheme, needs)
            if samples and plan.leaves_experts_in_float:
                log.warning("The experts stay in float in this layout, so this saves little. See `rbln-quant plan`.")
            if needs.working > memory:
                log.warning(
                    "One layer's work alone needs more memory than --max-memory, or half of this process's share."
                )
        ranks.wait()
        if not journal.scratch.exists():
            raise RblnQuantError(
                f"Rank {ranks.rank} cannot see rank 0's work in {staging.root}. All ranks need the same source, "
                "options and data, and an output on a shared file system."
            )

        if samples:
            from ..calibrate.calibration import Calibration

            reuse_freed_memory()
            store = Store(journal.scratch / "spilled", needs.states, processor, device_budget=needs.device_states)
            calibration = Calibration(
                plan, samples, ranks=ranks, store=store, folder=journal.scratch.parent / "experts"
            )
            with _out_of_memory(needs):
                _with_data(plan, calibration, journal=journal, ranks=ranks)
        else:
            _without_data(plan, journal, ranks)
        journal.flush()
        ranks.wait()
        if ranks.leads:
            records, checksums = journal.records()
            notes = idle_expert_notes({name: seen for block in records for name, seen in block["layers"].items()})
            finish(
                journal.output,
                replace(plan, notes=(*notes, *plan.notes)),
                records=records,
                checksums=checksums,
                data=data,
            )
            watch.check()
            staging.publish(journal.output, overwrite)
        ranks.wait()
    manifest = local_manifest(staging.output)
    assert manifest
    return manifest, ranks.leads


def _announce_resume(done: int, total: int, ranks: Ranks) -> None:
    if done and ranks.leads:
        log.warning("Resuming: %d of %d layers were already finished.", done, total)


def _write_block(plan: Plan, journal: Journal, block: Block) -> None:
    with journal.shard(block.index) as (writer, record):
        write_block(writer, plan, block, record)


def _write_outer_shard(plan: Plan, journal: Journal, shard: int, maps: OuterMaps) -> None:
    with journal.shard(shard) as (writer, _):
        write_outer_shard(writer, plan.output, shard, maps)


def _without_data(plan: Plan, journal: Journal, ranks: Ranks) -> None:
    """The shards are independent, so the ranks take them in turn."""
    blocks = len(plan.source.blocks)
    waiting = [shard for shard in range(plan.output.shards) if not journal.has(shard)]
    _announce_resume(blocks - sum(shard < blocks for shard in waiting), blocks, ranks)
    ranks.wait()  # every rank has seen the same list
    for start in track(range(0, len(waiting), ranks.size), "Writing", unit="step", show=ranks.leads):
        if start + ranks.rank < len(waiting):
            shard = waiting[start + ranks.rank]
            if shard < blocks:
                _write_block(plan, journal, read_planned_block(plan, shard))
            else:
                _write_outer_shard(plan, journal, shard, OuterMaps())
        ranks.wait()


def _with_data(plan: Plan, calibration: "Calibration", *, journal: Journal, ranks: Ranks) -> None:
    """Each block needs the one before, so the ranks share its samples and solves, and rank 0 writes."""
    blocks, done = plan.source.architecture.layers, journal.layers_calibrated(ranks.size)
    _announce_resume(done, blocks, ranks)
    ranks.wait()
    calibration.embed(done=done)
    if done:
        journal.load_states(done - 1, calibration.streams)
    with closing(calibration.blocks(range(done, blocks))) as read:
        for index in track(range(done, blocks), "Calibrating", show=ranks.leads):
            block = next(read)
            calibration.process(block)
            journal.flush()
            ranks.wait()
            if ranks.leads:
                _write_block(plan, journal, block)
            journal.save_states(index, calibration.streams)
    maps = calibration.conclude()
    if ranks.leads:
        for draft in range(blocks, len(plan.source.blocks)):
            _write_block(plan, journal, read_planned_block(plan, draft))
        for shard in range(plan.output.embedding_shard, plan.output.shards):
            _write_outer_shard(plan, journal, shard, maps)
