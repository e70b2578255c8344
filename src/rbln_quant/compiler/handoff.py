"""`compile`: check, then dry_run or have the SDK export."""

import shutil
from pathlib import Path
from typing import Any

from ..errors import RblnQuantError, SdkError
from ..families import FAMILIES
from ..formats.checkpoint import CARD, Checkpoint
from ..formats.describe import Source, describe, identify
from ..formats.manifest import EVALUATION, FORMAT_VERSION, MANIFEST, read_manifest, write_json
from ..formats.staging import Staging, check_output
from ..planning import plan_as_stored
from ..progress import log
from ..reporting.usage import is_vllm
from ..sizes import format_size
from ..target import COMPILED_MARKER, DEFAULT_SDK, SDKS, Sdk, sdk_for_version
from .interpreter import HOW_TO_GET, Interpreter
from .options import Options, check_passed_on, memory, resolve

COMPILED_FILES = "*.rbln"


def _compilable(checkpoint: Checkpoint, manifest: dict[str, Any] | None) -> Source | None:
    """The described model; None for a float model that only the vendor knows."""
    name, producer = checkpoint.folder.name, identify(checkpoint)
    if manifest and is_vllm(manifest):
        raise RblnQuantError(
            f"{name} has the vllm layout, whose packed weights optimum-rbln would load wrongly. vllm-rbln compiles it "
            "itself (vllm serve --model-impl vllm). To compile it here, convert it again without --layout vllm."
        )
    if not manifest and producer.format != "float":
        raise RblnQuantError(
            f"{name} is a {producer.name} checkpoint that rbln-quant has not converted, and optimum-rbln loads many "
            "of those wrongly without an error. Run `rbln-quant convert` first."
        )
    strays = [
        file for file in checkpoint.folder.files if file.endswith(".safetensors") and file not in checkpoint.shards
    ]
    if manifest and strays:
        raise RblnQuantError(
            f"{checkpoint.folder.where(strays[0])} is not part of the model, but the SDK would load it over the "
            "model's own tensors. Move it out of the folder."
        )
    family = FAMILIES.get(str(checkpoint.config.get("model_type")))
    known = family and not family.experts and checkpoint.config.get("architectures") == [family.architecture]
    if family and family.fused:
        raise RblnQuantError(f"The SDK has no {family.architecture}. `rbln-quant quantize` relabels it as one it has.")
    return describe(checkpoint) if known or manifest else None


def _choose_sdk(asked: str | None, interpreter: Interpreter, written_for: str | None) -> Sdk:
    sdk = sdk_for_version(interpreter.version) if interpreter.version else SDKS[asked or written_for or DEFAULT_SDK]
    if asked and asked != sdk.name:
        raise RblnQuantError(
            f"--sdk {asked} was asked for, but {interpreter.python} has optimum-rbln {interpreter.version}. "
            "Drop --sdk, or point --sdk-python at that release."
        )
    if written_for and list(SDKS).index(written_for) < list(SDKS).index(sdk.name):
        raise RblnQuantError(
            f"The checkpoint was written for SDK {written_for}, and SDK {sdk.name} would load it wrongly. "
            f"Convert it again with --sdk {sdk.name}, or use a newer SDK."
        )
    return sdk


def compile_checkpoint(
    checkpoint: Checkpoint,
    output: Path | None,
    asked: Options,
    sdk_name: str | None,
    sdk_python: str | Path | None,
    overwrite: bool,
) -> dict[str, Any]:
    """Without an output this is the dry run."""
    manifest = read_manifest(checkpoint.folder)
    source = _compilable(checkpoint, manifest)
    plan = plan_as_stored(source) if source else None
    scheme = plan.scheme if plan else None
    match checkpoint.config.get("architectures"):
        case [str(architecture), *_]:
            pass
        case _:
            raise RblnQuantError(
                f"{checkpoint.folder.where('config.json')} has no architectures. Add the model's class."
            )
    if output:
        check_output(output, checkpoint.folder.path if checkpoint.local else None, overwrite)
    interpreter = Interpreter(sdk_python)
    sdk = _choose_sdk(sdk_name, interpreter, plan.sdk.name if plan else None)

    options, notes, use = asked, list[str](), None
    if source:
        options, notes = resolve(asked, source.architecture, scheme, sdk)
        use = memory(options, source.architecture, scheme)
        log.info(
            "Per device: %s of weights, %s of KV cache.", format_size(use["weights"]), format_size(use["kv_cache"])
        )
    else:
        check_passed_on(asked, checkpoint.config.get("model_type"))
    if interpreter.version and not interpreter.version.startswith(f"{sdk.name}."):
        notes.append(f"optimum-rbln {interpreter.version} has not been tried; the rules of {sdk.name} are applied.")
    if output and not (interpreter.version and interpreter.has_compiler):
        missing = "rebel-compiler" if interpreter.version else "optimum-rbln"
        raise SdkError(f"{interpreter.python} has no {missing}. {HOW_TO_GET} `compile --dry-run` needs neither.")

    checkpoint = checkpoint.download()
    request = {"checkpoint": str(checkpoint.folder.path.absolute()), "architecture": architecture}
    result = {
        "checkpoint": checkpoint.folder.name,
        "output": output and str(output),
        "dry_run": output is None,
        "npu": options.npu,
        "sdk": sdk.name,
        "sdk_version": interpreter.version,
        "quantization": scheme and scheme.to_dict(),
        "options": options.for_sdk(sdk, scheme, checkpoint.config.get("model_type")),
        "flags": asked.flags(),
        "memory": use,
        "notes": notes,
        "checked": [f"the options and the scheme against the rules of SDK {sdk.name} and {options.npu}"] * bool(source),
        "not_checked": ["the model on an NPU"],
        "logit_error": None,
    }
    if output:
        _export(checkpoint, output, interpreter, request | {"options": result["options"]}, manifest, overwrite)
        return result
    return _dry_run(checkpoint, bool(source), options, interpreter, request | {"options": result["options"]}, result)


def _dry_run(
    checkpoint: Checkpoint,
    known: bool,
    options: Options,
    interpreter: Interpreter,
    request: dict[str, Any],
    result: dict[str, Any],
) -> dict[str, Any]:
    from ..runtime.loading import Runnable
    from .dry_run import dry_run

    runnable = Runnable.as_stored(checkpoint) if known else None
    checked, error = dry_run(runnable, options, interpreter, request)
    skipped = ["the vendor's loader and graph: optimum-rbln is not installed (see --sdk-python)"] * (
        not interpreter.version
    )
    skipped += ["the logits: the simulator runs only the families that can be quantized"] * (not known)
    skipped += ["the closed compiler, and the model on an NPU"]
    return result | {"checked": result["checked"] + checked, "not_checked": skipped, "logit_error": error}


def _export(
    checkpoint: Checkpoint,
    output: Path,
    interpreter: Interpreter,
    request: dict[str, Any],
    manifest: dict[str, Any] | None,
    overwrite: bool,
) -> None:
    staging, origin = Staging(output), checkpoint.folder
    with staging.held(resumable=False):
        folder = staging.root / "compiled"
        shutil.rmtree(folder, ignore_errors=True)
        interpreter.run("export", scratch=staging.root, show_output=True, output=str(folder), **request)
        if not (folder / COMPILED_MARKER).exists() or not any(folder.rglob(COMPILED_FILES)):
            raise SdkError("The SDK finished without writing a compiled model. Check that rebel-compiler is intact.")
        # The vendor derives generation_config.json from config.json, losing extra EOS ids and sampling defaults.
        checkpoint.copy_companions(folder)
        for file in filter(origin.exists, (CARD, EVALUATION)):
            shutil.copyfile(origin.path / file, folder / file)
        source = {"name": origin.name, "revision": origin.revision, "format": "float"}
        plain = {"format_version": FORMAT_VERSION, "quantization": None, "source": source, "recipe": {}}
        manifest = manifest or plain | {"layers": {}, "notes": []}
        write_json(
            folder / MANIFEST, manifest | {"compiled": {"sdk": interpreter.version, "options": request["options"]}}
        )
        staging.publish(folder, overwrite)
