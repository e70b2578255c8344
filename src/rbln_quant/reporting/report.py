"""`report`: gather a folder's manifest and results, and write its page."""

import os
from dataclasses import replace
from pathlib import Path

from ..errors import RblnQuantError
from ..families import Architecture
from ..formats.checkpoint import CARD, CONFIG
from ..formats.files import local_path, write_whole
from ..formats.repository import Folder
from ..options.commands import ReportOptions
from ..options.groups import PathLike
from ..output.checksums import is_signed
from ..output.manifest import EVALUATION, read_full_manifest, target_of
from ..output.saved import Saved, change_in, has_changed_candidate, own_candidate, read_comparison, read_saved
from ..output.serving import fewest_serving, with_current_serving, written_architecture, written_contents
from ..results import Manifest, Report
from ..targets import ATOM, REBEL, Npu, Optimum, npu_for
from ..targets.compile_rules import resolve
from ..targets.graph import GraphOptions
from ..targets.memory import device_notes, memory
from ..targets.scheme import QuantizationConfig
from .card import write_card
from .hardware import Fit, Workload
from .history import is_named, original_of
from .page import Page, is_report, render
from .public import public_comparison, public_evaluation, public_manifest, short_names
from .verdict import judge

_LENGTHS, _BATCHES = (8192, 32768), (1, 8)


def _workload(graph: GraphOptions, architecture: Architecture, manifest: Manifest) -> Workload:
    target, scheme = target_of(manifest), QuantizationConfig.from_dict(manifest["quantization"])
    contents = written_contents(manifest, architecture)
    devices = fewest_serving(graph, contents, target)
    return Workload(
        max_seq_len=graph.max_seq_len or 0,
        batch_size=graph.batch_size or 1,
        num_devices=devices,
        memory=memory(replace(graph, num_devices=devices), contents.architecture, scheme, target) if devices else None,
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
        return Fit(npu, reason=f"This is not known, since {CONFIG} is missing or describes no model that is known.")
    if reason := manifest.get("npu_obstacle"):
        return Fit(npu, reason=f"It does not run here: {reason}.")
    if npu_for(scheme).fp8 and not npu.fp8:
        return Fit(npu, reason=f"It does not run here: {npu.family} has no fp8.")
    try:
        lengths = _lengths(npu, manifest, architecture)
    except RblnQuantError as error:
        return Fit(npu, reason=f"It does not run here: {error}")
    graphs = [GraphOptions(npu=npu.example, max_seq_len=n, batch_size=batch) for n in lengths for batch in _BATCHES]
    return Fit(npu, [_workload(graph, architecture, manifest) for graph in graphs])


def _with_comparison(saved: Saved, name: PathLike, folder: Folder, manifest: Manifest) -> Saved:
    """Its row for this folder stands in for an evaluation that the folder lacks."""
    file = local_path(name)
    if not file.is_file():
        raise RblnQuantError(f"--comparison {name} is not a file. Write it with `compare --json > FILE`.")
    comparison = read_comparison(Folder(file.parent, str(file.parent)), file.name)
    own = own_candidate(comparison, folder, manifest)
    if (own and change_in(own, file, folder, manifest)) or has_changed_candidate(comparison, own):
        raise RblnQuantError(
            f"{file} scored a checkpoint that has been written again or edited since, or its reference or data have. "
            "Run `rbln-quant compare` again."
        )
    has_own = saved.evaluation and saved.evaluation["reference"]
    return replace(saved, comparison=comparison, evaluation=saved.evaluation if has_own else own or saved.evaluation)


def _page(name: str, folder: Folder, manifest: Manifest, saved: Saved) -> Page:
    architecture, evaluation, comparison = written_architecture(folder), saved.evaluation, saved.comparison
    own = comparison and own_candidate(comparison, folder, manifest)
    names = short_names([each["checkpoint"] for each in comparison["candidates"]]) if comparison else {}
    reference = evaluation and evaluation["reference"]
    return Page(
        name=short_names([name])[name],
        manifest=public_manifest(manifest),
        architecture=architecture,
        evaluation=evaluation and public_evaluation(evaluation),
        verdict=judge(manifest, saved),
        fits=[_fit(npu, manifest, architecture) for npu in (ATOM, REBEL)],
        notes=saved.notes,
        is_against_original=bool(reference and is_named(original_of(manifest), reference)),
        comparison=comparison and public_comparison(comparison),
        verification=saved.verification,
        candidate=names[own["checkpoint"]] if own else None,
    )


def check_report_place(output: Path, overwrite: bool) -> None:
    if output.exists() and not (overwrite or is_report(output)):
        raise RblnQuantError(
            f"{output} exists and is not a report, or was edited. Pass --overwrite, or choose another name."
        )


def write_report(options: ReportOptions) -> Report:
    path, output = local_path(options.checkpoint), local_path(options.output)
    folder = Folder(path, str(path)) if path.is_dir() else None
    manifest = read_full_manifest(folder) if folder else None
    if not folder or not manifest:
        raise RblnQuantError(
            f"{options.checkpoint} is not a local folder that convert, quantize or calibrate wrote, so there is "
            "nothing to report on. `rbln-quant inspect` describes any checkpoint."
        )
    check_report_place(output, options.overwrite)
    saved = read_saved(folder, manifest)
    if folder.exists(EVALUATION) and not saved.evaluation and is_signed(path / CARD) and os.access(path, os.W_OK):
        write_card(path, saved)  # which still shows that evaluation
    if options.comparison is not None and not saved.damage:
        saved = _with_comparison(saved, options.comparison, folder, manifest)
    page = _page(str(options.checkpoint), folder, with_current_serving(manifest, folder), saved)
    html = render(page)
    output.parent.mkdir(parents=True, exist_ok=True)
    write_whole(output, html)
    return Report(
        output=str(output),
        url=output.resolve().as_uri(),
        verdict=str(page.verdict),
        warnings=page.verdict.warnings,
        comparison=saved.comparison["verdict"] if saved.comparison else None,
        notes=list(map(str, saved.notes)),
    )
