"""The function that writes the report."""

from dataclasses import replace
from pathlib import Path

from ..compiler.rules import resolve
from ..errors import RblnQuantError
from ..families import Architecture
from ..formats.checkpoint import CONFIG
from ..formats.files import local_path, write_whole
from ..formats.manifest import COMPARISON, MANIFEST, read_full_manifest, target_of
from ..formats.measurements import read_comparison, read_evaluation, read_verification
from ..formats.repository import Folder
from ..options.commands import ReportOptions
from ..options.groups import GraphOptions
from ..reporting.hardware import Fit, Workload
from ..reporting.page import Page, is_report, render
from ..reporting.verdict import judge
from ..results import Candidate, Comparison, Evaluation, Manifest, Report
from ..scheme import QuantizationConfig
from ..sizing.memory import device_notes, memory
from ..sizing.serving import fewest_serving, with_current_serving, written_architecture, written_contents
from ..targets import ATOM, REBEL, Npu, Optimum, npu_for
from .command import command

_LENGTHS, _BATCHES = (8192, 32768), (1, 8)


def _workload(graph: GraphOptions, architecture: Architecture, manifest: Manifest) -> Workload:
    target, scheme = target_of(manifest), QuantizationConfig.from_dict(manifest["quantization"])
    devices = fewest_serving(graph, written_contents(manifest, architecture), target)
    return Workload(
        max_seq_len=graph.max_seq_len or 0,
        batch_size=graph.batch_size or 1,
        num_devices=devices,
        memory=memory(replace(graph, num_devices=devices), architecture, scheme, target) if devices else None,
        notes=device_notes(devices, architecture) if devices else [],
    )


def _lengths(npu: Npu, manifest: Manifest, architecture: Architecture) -> list[int]:
    """Those that `compile` takes, with its default in place of any other."""
    target, scheme = target_of(manifest), QuantizationConfig.from_dict(manifest["quantization"])
    target.check_model(architecture, npu.example)
    lengths = set()
    for length in (min(length, architecture.context) for length in _LENGTHS):
        graph = GraphOptions(npu=npu.example, max_seq_len=length)
        if isinstance(target, Optimum):
            try:
                resolve(graph, architecture, scheme=scheme, sdk=target)
            except RblnQuantError:
                graph, _ = resolve(GraphOptions(npu=npu.example), architecture, scheme=scheme, sdk=target)
        lengths.add(graph.max_seq_len or length)
    return sorted(lengths)


def _fit(npu: Npu, manifest: Manifest, architecture: Architecture | None) -> Fit:
    scheme = QuantizationConfig.from_dict(manifest["quantization"])
    if architecture is None:
        return Fit(npu, obstacle=f"This is not known, since {CONFIG} is missing or describes no model that is known.")
    if obstacle := manifest.get("npu_obstacle"):
        return Fit(npu, obstacle=f"It does not run here: {obstacle}.")
    if npu_for(scheme).fp8 and not npu.fp8:
        return Fit(npu, obstacle=f"It does not run here: {npu.family} has no fp8.")
    try:
        lengths = _lengths(npu, manifest, architecture)
    except RblnQuantError as error:
        return Fit(npu, obstacle=f"It does not run here: {error}")
    graphs = [GraphOptions(npu=npu.example, max_seq_len=n, batch_size=batch) for n in lengths for batch in _BATCHES]
    return Fit(npu, [_workload(graph, architecture, manifest) for graph in graphs])


def _comparison_file(folder: Folder, options: ReportOptions) -> Path | None:
    if options.comparison is None:
        return folder.path / COMPARISON if folder.exists(COMPARISON) else None
    if not local_path(options.comparison).is_file():
        raise RblnQuantError(f"--comparison {options.comparison} is not a file. Write it with `compare --json > FILE`.")
    return local_path(options.comparison)


def _own_candidate(comparison: Comparison, folder: Folder, saved: Evaluation | None) -> Candidate | None:
    """By its saved figures, which move with the folder, or else by its path."""
    candidates, keys = comparison["candidates"], ("checkpoint", "kl", "cosine")
    same = [each for each in candidates if saved and all(each.get(key) == saved.get(key) for key in keys)]
    same += [each for each in candidates if local_path(each["checkpoint"]).resolve() == folder.path.resolve()]
    return same[0] if same else None


def _check_current(candidate: Candidate, file: Path, folder: Folder, manifest: Manifest) -> None:
    """A path alone does not say that the folder is still the one that was scored."""
    is_older = file.stat().st_mtime < (folder.path / MANIFEST).stat().st_mtime
    if is_older or candidate["quantization"] != manifest["quantization"]:
        raise RblnQuantError(
            f"{file} scored a {candidate['checkpoint']} that has been written again or copied since. "
            "Run `rbln-quant compare` again."
        )


@command(ReportOptions)
def report(options: ReportOptions) -> Report:
    """Write one self-contained HTML page on a folder that rbln-quant wrote, with its evaluation and comparison."""
    path, output = local_path(options.checkpoint), local_path(options.output)
    folder = Folder(path, str(path)) if path.is_dir() else None
    manifest = read_full_manifest(folder) if folder else None
    if not folder or not manifest:
        raise RblnQuantError(
            f"{options.checkpoint} is not a local folder that convert, quantize or calibrate wrote, so there is "
            "nothing to report on. `rbln-quant inspect` describes any checkpoint."
        )
    if output.exists() and not (options.overwrite or is_report(output)):
        raise RblnQuantError(f"{output} exists and is not a report. Pass --overwrite, or choose another name.")

    evaluation, comparison, candidate = read_evaluation(folder), None, None
    if file := _comparison_file(folder, options):
        comparison = read_comparison(Folder(file.parent, str(file.parent)), file.name)
        candidate = _own_candidate(comparison, folder, evaluation)
        is_saved = (
            evaluation and candidate and all(candidate.get(key) == evaluation.get(key) for key in ("kl", "cosine"))
        )
        if candidate and not is_saved:
            _check_current(candidate, file, folder, manifest)
            if not (evaluation and evaluation["reference"]):
                evaluation = candidate

    architecture, manifest = written_architecture(folder), with_current_serving(manifest, folder)
    verification = read_verification(folder)
    page = Page(
        name=str(options.checkpoint),
        manifest=manifest,
        architecture=architecture,
        evaluation=evaluation,
        verdict=judge(manifest, evaluation, verification),
        fits=[_fit(npu, manifest, architecture) for npu in (ATOM, REBEL)],
        comparison=comparison,
        verification=verification,
        candidate=candidate["checkpoint"] if candidate else None,
    )
    html = render(page)
    output.parent.mkdir(parents=True, exist_ok=True)
    write_whole(output, html)
    return Report(
        output=str(output),
        url=output.resolve().as_uri(),
        verdict=str(page.verdict),
        warnings=page.verdict.warnings,
        comparison=comparison["verdict"] if comparison else None,
    )
