"""The function that writes the report."""

from typing import cast

from ..errors import RblnQuantError
from ..formats.files import local_path, write_whole
from ..formats.manifest import EVALUATION, local_manifest
from ..formats.repository import open_repository
from ..options.commands import ReportOptions
from ..reporting.page import is_report, render, verdict
from ..results import Evaluation, Report
from .command import command


@command(ReportOptions)
def report(options: ReportOptions) -> Report:
    """Write one self-contained HTML page on a folder that rbln-quant wrote."""
    folder, page = local_path(options.checkpoint), local_path(options.output)
    manifest = local_manifest(folder)
    if not manifest or not manifest["quantization"]:
        raise RblnQuantError(
            f"{options.checkpoint} is not a local folder that convert, quantize or calibrate wrote, so there is "
            "nothing to report on. `rbln-quant inspect` describes any checkpoint."
        )
    if page.exists() and not (options.overwrite or is_report(page)):
        raise RblnQuantError(f"{page} exists and is not a report. Pass --overwrite, or choose another name.")
    files = open_repository(folder)
    evaluation = cast(Evaluation, files.json(EVALUATION)) if files.exists(EVALUATION) else None
    html = render(str(options.checkpoint), manifest, evaluation)
    page.parent.mkdir(parents=True, exist_ok=True)
    write_whole(page, html)
    return Report(output=str(page), url=page.resolve().as_uri(), verdict=verdict(manifest, evaluation)[1])
