"""A job that writes a model: every check that is quick, then the pipeline, then the upload. Needs no torch."""

from pathlib import Path

from ..data.sources import check_data
from ..errors import RblnQuantError
from ..formats.checkpoint import open_model
from ..formats.describe import describe
from ..formats.files import local_path
from ..formats.producers import SETTINGS_FILES
from ..options.commands import WriteOptions
from ..options.groups import DeviceMemoryOption, JobOptions, MachineOptions
from ..output.hub import check_push, push
from ..output.staging import check_output
from ..planning import Plan, Preset, make_plan
from ..reporting.public import public_manifest
from ..reporting.usage import export_call
from ..results import Written
from ..targets import FROM_PRETRAINED, SDKS, npu_for
from ..targets.compile_rules import rbln_config, resolve
from ..targets.graph import GraphOptions
from ..targets.scheme import QuantizationConfig


def write_model(preset: Preset, options: WriteOptions) -> Written:
    job, machine, folder = options.part(JobOptions), options.part(MachineOptions), local_path(options.output)
    checkpoint = open_model(options.source, options)
    plan = make_plan(describe(checkpoint), preset, job)
    check_output(folder, checkpoint.folder.path if checkpoint.local else None, options.overwrite)
    if checkpoint.adapter:
        check_output(folder, checkpoint.adapter.folder.path, options.overwrite)
    check_push(options.push_to_hub, public=options.public, overwrite=options.overwrite)
    for data in filter(None, job.data_sources if plan.needs_data else ()):
        check_data(data, job.data_column, options)

    from ..runtime.device import resolve_device
    from .run import run_pipeline

    resolve_device(machine.device)
    if not checkpoint.local:  # planned again, now that the scales' values can be read
        plan = make_plan(describe(checkpoint.download(SETTINGS_FILES)), preset, job)
    manifest, leads = run_pipeline(
        plan,
        folder,
        overwrite=options.overwrite,
        device=machine.device,
        memory=machine.memory,
        device_memory=options.part(DeviceMemoryOption).device_memory,
        hub=options,
    )
    pushed = None
    if options.push_to_hub and leads:
        pushed = push(
            folder,
            options.push_to_hub,
            manifest=public_manifest(manifest),
            public=options.public,
            overwrite=options.overwrite,
        )
    return {
        "output": str(folder),
        "export_call": _export_call(plan, folder, QuantizationConfig.from_dict(manifest["quantization"])),
        "pushed": pushed,
        "experts": plan.source.architecture.has_experts,
        **manifest,
    }


def _export_call(plan: Plan, folder: Path, scheme: QuantizationConfig) -> str | None:
    """`scheme` is the one that was written, whose cache may be other than was planned."""
    if plan.output.target.route_name(plan.source.architecture) != FROM_PRETRAINED:
        return None
    architecture, sdk = plan.source.architecture, SDKS[plan.output.target.sdk]
    asked = GraphOptions(npu=plan.options.npu or npu_for(scheme).example)
    try:
        graph, _ = resolve(asked, architecture, scheme=scheme, sdk=sdk)
    except RblnQuantError:  # there are no valid defaults; `compile` says why
        return None
    settings = rbln_config(graph, sdk, scheme=scheme, architecture=architecture)
    return export_call(str(folder), architecture.class_name, settings)
