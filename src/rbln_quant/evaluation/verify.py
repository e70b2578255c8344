"""`verify`: ask a running server whether it computes a folder's model."""

from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import RblnQuantError, some
from ..families import Architecture
from ..formats.adapter import Finder
from ..formats.checkpoint import CONFIG, open_model
from ..formats.files import check_result_file, local_path, write_json
from ..formats.repository import Folder
from ..options.commands import API_KEY, VerifyOptions
from ..output.evidence import damaged_weights, evidence_for, watching
from ..output.manifest import VERIFICATION, read_manifest
from ..reporting.usage import bench_command
from ..results import Recorded, Recording, Verification, Verified

if TYPE_CHECKING:
    from ..runtime.loading import ModelLoader


def _architecture(folder: Folder) -> Architecture:
    if not folder.exists(CONFIG):
        raise RblnQuantError(f"{folder.where(CONFIG)} is missing. Give the folder that is served, or its source.")
    architecture = Architecture(folder.json(CONFIG))
    if architecture.headless:
        raise RblnQuantError(f"{folder.name} is an embedding model, which answers no prompts. Use `evaluate`.")
    return architecture


def _ask(folder: Folder, architecture: Architecture, options: VerifyOptions) -> tuple[Recording, str]:
    """The server's answers, and the command for a load test of it."""
    from .recording import prompts_for, record
    from .server import Server

    prompts = prompts_for(folder, options)
    server = Server(str(options.url), model=options.model, timeout=options.timeout)
    length = server.max_length or architecture.context
    key = f'OPENAI_API_KEY="${API_KEY}" ' if server.has_key else ""  # the one that the load test reads
    bench = key + bench_command(server.url, server.model, folder.name, length)
    return record(server, prompts, architecture, options), bench


def _notes(architecture: Architecture) -> list[str]:
    return ["Only text was asked, so the image encoder is not verified."] if architecture.sees_images else []


def _record(path: Path, folder: Folder, options: VerifyOptions) -> Recorded:
    check_result_file(path, "rbln_quant_recording")
    architecture = _architecture(folder)
    recording, bench = _ask(folder, architecture, options)
    write_json(path, recording)
    return Recorded(
        checkpoint=folder.name,
        recording=str(path),
        prompts=len(recording["answers"]),
        speed=recording["speed"],
        bench_command=bench,
        notes=_notes(architecture),
    )


def _runnable(options: VerifyOptions) -> "ModelLoader":
    checkpoint = open_model(options.checkpoint, options)
    if options.save and (checkpoint.folder.revision or not read_manifest(checkpoint.folder)):
        raise RblnQuantError(
            f"--save writes only into a local folder that rbln-quant wrote, which {options.checkpoint} is not."
        )

    from ..runtime.device import resolve_device
    from ..runtime.loading import ModelLoader

    resolve_device(options.device)
    return ModelLoader.as_stored(checkpoint)


def verify_server(options: VerifyOptions) -> Verification | Recorded:
    if options.record is not None:
        folder = Finder(options.cache_dir, options.local_files_only).folder(options.checkpoint, options.revision)
        return _record(local_path(options.record), folder, options)

    from .agreement import agreement
    from .recording import read_recording

    model = _runnable(options)
    folder, bench = model.source.checkpoint.folder, None
    architecture = _architecture(folder)
    manifest, evidence = read_manifest(folder), evidence_for(model.source.checkpoint)
    if manifest and (damaged := damaged_weights(folder, manifest)):
        raise RblnQuantError(
            f"{some(damaged)} in {folder.name} changed or got damaged. Copy or write the folder again."
        )
    if options.recording is None:
        recording, bench = _ask(folder, architecture, options)
    else:
        recording = read_recording(local_path(options.recording), architecture, folder.name)
    with watching(model.source.checkpoint):
        findings = agreement(model, recording, options)
    verified = Verified(
        passed=not findings.failures,
        time=recording["time"],
        built_in=recording["built_in"],
        tolerance=options.tolerance,
        agreement=findings.agreement,
        failures=findings.failures,
        speed=recording["speed"],
        evidence=evidence,
    )
    if options.save:
        write_json(folder.path / VERIFICATION, verified)
    return Verification(
        **verified,
        checkpoint=folder.name,
        details=findings.details,
        bench_command=bench,
        saved=options.save,
        notes=_notes(architecture),
    )
