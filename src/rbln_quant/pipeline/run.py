"""The pipeline's driver. `convert`, `quantize` and `calibrate` differ only in their recipe."""

import errno
import os
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..errors import RblnQuantError, ResumableError
from ..families import HEAD
from ..formats.manifest import local_manifest
from ..formats.reader import read_floats
from ..formats.staging import Staging, check_output
from ..planning import Plan
from ..planning.layout import Layout
from ..progress import log, track
from ..runtime.block import read_layer, read_table
from ..runtime.device import resolve_device
from ..runtime.ranks import Ranks, assemble, local_device
from .estimate import check_disk, estimate
from .finish import finish
from .journal import Journal, job_of
from .shards import write_floats, write_layer

if TYPE_CHECKING:
    from ..calibrate.calibration import Calibration

_MOST_THREADS = 12  # beyond this the disk is the limit, and each thread holds a tile


def _threads() -> int:
    """More than the cores, so that those stay busy while some threads wait for the disk."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) + 3, _MOST_THREADS)


@contextmanager
def _tile_pool() -> Iterator[Executor]:
    """Threads that each run torch single-threaded, as the tiles are the parallelism."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    pool = ThreadPoolExecutor(_threads())
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(before)


@contextmanager
def _full_disk(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise ResumableError(
            f"The disk is full ({error.strerror}) while writing {output}. Any finished layers are kept in "
            f"{Staging(output).root}: free some space and run the same command to continue."
        ) from error


def run_pipeline(
    plan: Plan, output: Path, overwrite: bool, device: str | None, memory: int
) -> tuple[dict[str, Any], bool]:
    """Write the output folder. Returns its manifest, and whether this process led the job."""
    layout, staging, target = Layout(plan), Staging(output), local_device(resolve_device(device))
    samples = None
    if plan.needs_data:
        from ..data.windows import load_samples

        samples = load_samples(plan)
    data = samples.summary() if samples else None

    with _full_disk(output), assemble(target) as ranks, ExitStack() as stack, torch.no_grad():
        if samples and len(samples.sequences) < ranks.size:
            raise RblnQuantError(f"{ranks.size} ranks need at least as many samples: raise --samples.")
        if ranks.leads:
            stack.enter_context(staging.held(resumable=True))
            check_output(output, None, overwrite)
        job = job_of(layout, data and data | {"ranks": ranks.size, "device": target.type})
        journal = stack.enter_context(closing(Journal(staging, layout, job, ranks.rank)))
        needs = estimate(layout, samples.tokens if samples else 0, ranks.size, _threads(), memory)
        if ranks.leads:
            if changed := journal.start(ranks.size):
                log.warning("Starting afresh: the %s changed since the unfinished run.", " and the ".join(changed))
            log.info("Writing %s. This needs %s.", plan.scheme, needs)
            if needs.working > memory:
                log.warning("One layer's work alone needs more memory than --max-memory, or half the machine's.")
            check_disk(staging.root, needs.disk)
        ranks.wait()
        if not journal.scratch.exists():
            raise RblnQuantError(
                f"Rank {ranks.rank} cannot see rank 0's work in {staging.root}. All ranks need the same source, "
                "options and data, and an output on a shared file system."
            )

        if samples:
            from ..calibrate.calibration import Calibration

            _calibrate(Calibration(plan, samples, ranks, target, journal.scratch, needs.states), layout, journal, ranks)
        else:
            _convert(layout, journal, ranks)
        journal.settle()
        ranks.wait()
        if ranks.leads:
            finish(journal.output, layout, [journal.record(shard) for shard in range(layout.shards)], data)
            staging.publish(journal.output, overwrite)
        ranks.wait()
    return local_manifest(output) or {}, ranks.leads


def _announce_resume(done: int, total: int, ranks: Ranks) -> None:
    if done and ranks.leads:
        log.warning("Resuming: %d of %d layers were already finished.", done, total)


def _write_table(layout: Layout, journal: Journal, shard: int, calibration: "Calibration | None" = None) -> None:
    source, name = layout.plan.source, layout.table(shard)
    assert name
    with journal.shard(shard) as (writer, _), _tile_pool() as pool:
        write_floats(writer, pool, name, read_table(source, name), calibration.row_map(name) if calibration else None)
        for key, tensor in source.vectors.items() if name == HEAD else ():
            norm = read_floats(source.checkpoint.folder.path, tensor)
            writer.put(key, calibration.final_norm(norm) if calibration else norm)


def _convert(layout: Layout, journal: Journal, ranks: Ranks) -> None:
    """Without data the shards are independent, so the ranks take them in turn."""
    layers = len(layout.plan.source.layers)
    waiting = [shard for shard in range(layout.shards) if not journal.has(shard)]
    _announce_resume(layers - sum(shard < layers for shard in waiting), layers, ranks)
    ranks.wait()  # every rank has seen the same list
    for start in track(range(0, len(waiting), ranks.size), "Writing", unit="step", show=ranks.leads):
        for shard in waiting[start : start + ranks.size][ranks.rank : ranks.rank + 1]:
            if layout.table(shard):
                _write_table(layout, journal, shard)
                continue
            with journal.shard(shard) as (writer, record), _tile_pool() as pool:
                record |= write_layer(writer, pool, layout, read_layer(layout.plan, shard))
        ranks.wait()


def _calibrate(calibration: "Calibration", layout: Layout, journal: Journal, ranks: Ranks) -> None:
    """With data each layer needs the one before, so the ranks share its samples and solves, and rank 0 writes."""
    layers, done = len(layout.plan.source.layers), journal.layers_calibrated(ranks.size)
    _announce_resume(done, layers, ranks)
    ranks.wait()
    if done:
        journal.load_states(done - 1, calibration.streams)
    else:
        calibration.embed()
    for index in track(range(done, layers), "Calibrating", show=ranks.leads):
        layer = read_layer(layout.plan, index)
        calibration.process(layer)
        journal.settle()
        ranks.wait()
        if ranks.leads:
            with journal.shard(index) as (writer, record), _tile_pool() as pool:
                record |= write_layer(writer, pool, layout, layer)
        journal.save_states(index, calibration.streams)
    calibration.conclude()
    for shard in range(layers, layout.shards) if ranks.leads else ():
        _write_table(layout, journal, shard, calibration)
