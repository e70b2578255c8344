"""`compile`: check, and then make a dry run or have the SDK export."""

import json
import shutil
from pathlib import Path

from ..declaration import as_flags
from ..errors import RblnQuantError, SdkError
from ..families import Architecture, UnsupportedModelError
from ..families.catalog import class_in
from ..formats.adapter import MERGE_WITH_PEFT
from ..formats.checkpoint import CARD, CONFIG, MANIFEST, Checkpoint
from ..formats.companions import has_tokenizer
from ..formats.describe import Source, describe, has_leftover_settings, identify
from ..formats.files import local_path, write_json
from ..formats.producers.mxfp4 import Mxfp4
from ..formats.repository import Folder
from ..options.commands import CompileOptions
from ..output.checksums import checksums_in
from ..output.evidence import SourceWatch, identity_of
from ..output.layout import read_output
from ..output.manifest import COMPARISON, EVALUATION, FORMAT_VERSION, SAVED_RESULTS, read_manifest, target_of
from ..output.saved import Saved, read_saved
from ..output.serving import NO_TOKENIZER
from ..output.staging import KeptFolder, Staging, check_output
from ..progress import log
from ..quant.formats import MXFP4
from ..reporting.card import has_our_card, write_card
from ..results import Compilation, Manifest
from ..sizes import format_size
from ..targets import (
    COMPILED_MARKER,
    DEFAULT_SDK,
    FROM_MODEL,
    FROM_PRETRAINED,
    SDKS,
    Optimum,
    release_of,
    sdk_for_version,
)
from ..targets.compile_rules import check_fits, check_passed_on, check_weights_fit, rbln_config, resolve
from ..targets.graph import GraphOptions
from ..targets.memory import memory
from ..targets.npus import npu_notes
from ..targets.scheme import QuantizationConfig
from .interpreter import HOW_TO_GET, Export, Interpreter

_QUANTIZE = "Run `rbln-quant quantize` on it and compile the result."


def check_loads_as_saved(checkpoint: Checkpoint) -> None:
    folder = checkpoint.folder
    if adapter := checkpoint.adapter:
        raise RblnQuantError(
            f"{adapter.folder.name} holds a LoRA adapter that is not merged, and the SDK would compile the base "
            f"without it. {_QUANTIZE} To stay in float: {MERGE_WITH_PEFT}"
        )
    if checkpoint.wrapped:
        raise RblnQuantError(
            f"{folder.name} has training wrappers in tensor names such as {checkpoint.wrapped[0]}, so the SDK would "
            f"not find those weights. {_QUANTIZE} To stay in float, save the model again without the wrapper."
        )
    if has_leftover_settings(checkpoint):
        raise RblnQuantError(
            f"{folder.where('config.json')} or a file beside it has quantization settings that are left over, since "
            f"every tensor is float, and the SDK would act on them. {_QUANTIZE} To stay in float, remove "
            "quantization_config or that file."
        )


COMPILED_FILES = "*.rbln"
_NOT_REPEATED = ("checkpoint", "output", "npu", "dry_run", "overwrite")  # among the flags for the next command


def _check_folder(checkpoint: Checkpoint, manifest: Manifest | None) -> None:
    check_loads_as_saved(checkpoint)
    name, producer = checkpoint.folder.name, identify(checkpoint)
    if manifest is None:
        if producer.format != "float" and not isinstance(producer, Mxfp4):
            raise RblnQuantError(
                f"{name} is a {producer.name} checkpoint that rbln-quant has not converted, and optimum-rbln loads "
                "many of those wrongly without an error. Run `rbln-quant convert` first."
            )
        return
    if target_of(manifest).compiles_itself:
        raise RblnQuantError(
            f"{name} has the vllm layout, whose packed weights optimum-rbln would load wrongly. vllm-rbln compiles it "
            "itself, by the command that `rbln-quant plan` gives. To compile it here, convert it again without "
            "--layout vllm."
        )
    for file in checkpoint.folder.files:
        if file.endswith(".safetensors") and file not in checkpoint.shards:
            raise RblnQuantError(
                f"{checkpoint.folder.where(file)} is not part of the model, but the SDK would load it over the "
                "model's own tensors. Move it out of the folder."
            )


def _published_scheme(checkpoint: Checkpoint) -> QuantizationConfig | None:
    """MXFP4 is the one producer's format that the SDK loads as it is."""
    return QuantizationConfig(weights=MXFP4.name) if isinstance(identify(checkpoint), Mxfp4) else None


def _check_evidence(checkpoint: Checkpoint, manifest: Manifest | None) -> Saved:
    saved, name = read_saved(checkpoint.folder, manifest) if manifest else Saved(), checkpoint.folder.name
    if saved.damage:
        raise RblnQuantError(
            f"In {name}, {saved.damage}. Copy or write the folder again. If you changed the weights on purpose, "
            "`rbln-quant convert` makes a new folder of them."
        )
    if saved.evaluation and not saved.evaluation["passed"]:
        raise RblnQuantError(
            f"{name} failed its gate: {'; '.join(saved.evaluation['failures'])}. Make a better model, or evaluate this "
            "one again with --save and a gate that you accept."
        )
    return saved


def _float_source(checkpoint: Checkpoint, sdk: Optimum, *, sdk_is_untried: bool) -> Source | None:
    """The described model, or None for one that is passed to the vendor's class without being simulated."""
    try:
        source = describe(checkpoint)
    except UnsupportedModelError:
        return None
    relabelling = source.architecture.relabelling
    if (needed := source.architecture.misread_settings) and not relabelling:
        raise RblnQuantError(
            f"The SDK would read {checkpoint.folder.where(CONFIG)} as another model than transformers does. "
            f"`rbln-quant quantize` corrects it. To stay in float, add this to it: {json.dumps(needed)}"
        )
    if relabelling and not sdk_is_untried:
        raise RblnQuantError(
            f"The SDK has no class for {relabelling.class_name} that runs without a checkpoint's code. "
            f"`rbln-quant quantize` relabels it as a {source.architecture.class_name}, which compiles."
        )
    return None if relabelling or sdk.unsupported_model(source.architecture) else source


def export_for(
    checkpoint: Checkpoint,
    graph: GraphOptions,
    *,
    sdk: Optimum,
    architecture: Architecture | None,
    scheme: QuantizationConfig | None,
) -> Export:
    """`architecture` is None for a model that is passed on unchecked."""
    route, build = sdk.route(architecture) if architecture else None, None
    if route and route.name == FROM_MODEL and scheme:
        build = {
            "dynamic": scheme.dynamic,
            "split": list(route.split),
            "guard": route.guard_key,
        }
    return Export(
        checkpoint=str(checkpoint.folder.path.absolute()),
        architecture=architecture.class_name if architecture else str(class_in(checkpoint.config)),
        options=rbln_config(graph, sdk, scheme=scheme, architecture=architecture),
        causal_full_layers=bool(route and route.causal_full_layers),
        build=build,
    )


def _choose_sdk(asked: str | None, interpreter: Interpreter, written_for: str | None) -> Optimum:
    sdk = sdk_for_version(interpreter.version) if interpreter.version else SDKS[asked or written_for or DEFAULT_SDK]
    if asked and asked != sdk.sdk:
        raise RblnQuantError(
            f"--sdk {asked} was asked for, but {interpreter.python} has optimum-rbln {interpreter.version}. "
            "Drop --sdk, or point --sdk-python at that release."
        )
    if written_for and release_of(written_for) > release_of(sdk.sdk):
        raise RblnQuantError(
            f"The checkpoint was written for SDK {written_for}, and {sdk.name} would load it wrongly. "
            f"Convert it again with --sdk {sdk.sdk}, or use a newer SDK."
        )
    return sdk


def compile_checkpoint(checkpoint: Checkpoint, options: CompileOptions) -> Compilation:
    folder = None if options.dry_run or options.output is None else local_path(options.output)
    manifest = read_manifest(checkpoint.folder)
    _check_folder(checkpoint, manifest)
    written = read_output(describe(checkpoint), manifest) if manifest else None
    class_name = class_in(checkpoint.config)
    if class_name is None:
        raise RblnQuantError(f"{checkpoint.folder.where('config.json')} has no architectures. Add the model's class.")
    if folder:
        check_output(folder, checkpoint.folder.path if checkpoint.local else None, options.overwrite)
    saved = _check_evidence(checkpoint, manifest) if checkpoint.local else Saved()
    interpreter = Interpreter(options.sdk_python)
    sdk = _choose_sdk(options.sdk, interpreter, written.target.sdk if written else None)
    is_untried = release_of(interpreter.version or "") > release_of(sdk.newest_tried)
    source = written.source if written else _float_source(checkpoint, sdk, sdk_is_untried=is_untried)
    scheme = written.scheme if written else _published_scheme(checkpoint)

    graph = asked = options.part(GraphOptions)
    notes, checked, use = list[str](), list[str](), None
    if source:
        class_name = source.architecture.class_name
        sized = written.contents.architecture if written else source.architecture
        graph, notes = resolve(asked, sized, scheme=scheme, sdk=sdk)
        if folder is None:  # the estimate is inferred, so it never keeps a model from the real compiler
            check_fits(graph, sized, scheme)
        use = memory(graph, sized, scheme)
        checked.append(f"the options and the scheme against the rules of {sdk.name} and {graph.npu}")
        log.info(
            "Per device: %s of weights, %s of KV cache.", format_size(use["weights"]), format_size(use["kv_cache"])
        )
    else:
        check_passed_on(asked, checkpoint.config.get("model_type"))
        if folder is None:
            check_weights_fit(asked, sum(tensor.count for tensor in checkpoint.tensors.values()))
        if folder is None and not interpreter.version:
            raise SdkError(
                f"A dry run would check nothing: the simulator cannot run this {class_name}, and {interpreter.python} "
                "has no optimum-rbln. Install optimum-rbln (a dry run needs no rebel-compiler), or point --sdk-python "
                "at a Python that has it."
            )
    notes += map(str, [*npu_notes(options.npu), *saved.notes])
    if interpreter.version and not interpreter.version.startswith(f"{sdk.sdk}."):
        notes.append(f"optimum-rbln {interpreter.version} has not been tried; the rules of {sdk.sdk} are applied.")
    if folder and not (interpreter.version and interpreter.has_compiler):
        missing = "rebel-compiler" if interpreter.version else "optimum-rbln"
        needs = "neither" if source else "only optimum-rbln"
        raise SdkError(f"{interpreter.python} has no {missing}. {HOW_TO_GET} `compile --dry-run` needs {needs}.")

    if not checkpoint.local:
        checkpoint = checkpoint.download(SAVED_RESULTS)
        _check_evidence(checkpoint, manifest)
    architecture = source.architecture if source else None
    export = export_for(checkpoint, graph, sdk=sdk, architecture=architecture, scheme=scheme)
    serving_obstacle = (written.target if written else SDKS[DEFAULT_SDK]).serving_obstacle(class_name)
    result = Compilation(
        checkpoint=checkpoint.folder.name,
        output=str(folder) if folder else None,
        dry_run=folder is None,
        npu=graph.npu,
        sdk=sdk.sdk,
        sdk_version=interpreter.version,
        quantization=scheme.to_dict() if scheme else None,
        route=FROM_MODEL if export["build"] else FROM_PRETRAINED,
        options=export["options"],
        flags=as_flags({name: value for name, value in options.changed().items() if name not in _NOT_REPEATED}),
        memory=use,
        notes=notes,
        checked=checked,
        not_checked=["the model on an NPU"],
        logit_error=None,
        serving_obstacle=serving_obstacle or (None if has_tokenizer(checkpoint.folder) else NO_TOKENIZER),
    )
    if folder:
        _export(checkpoint, folder, interpreter=interpreter, export=export, overwrite=options.overwrite)
        return result

    from .dry_run import dry_run, dry_run_encoder_decoder, is_encoder_decoder

    if not source and is_encoder_decoder(checkpoint, class_name):
        findings = dry_run_encoder_decoder(checkpoint, graph, interpreter=interpreter, export=export)
    else:
        findings = dry_run(checkpoint if source else None, graph, sdk=sdk, interpreter=interpreter, export=export)
    result["checked"] += findings.checked
    result["not_checked"] = findings.not_checked
    result["logit_error"] = findings.error
    return result


def _export(checkpoint: Checkpoint, output: Path, *, interpreter: Interpreter, export: Export, overwrite: bool) -> None:
    staging, watch = Staging(output), SourceWatch(checkpoint)
    with staging.held(overwrite=overwrite), watch.explaining_changes():
        copied = [checkpoint.folder.stamp(file) for file in (CARD, EVALUATION, COMPARISON)]
        job = [export, str(interpreter.python), interpreter.version, watch.stamps(companions=True), copied]
        kept = KeptFolder(staging, job)
        if not kept.resume():
            interpreter.run("export", {**export, "output": str(kept.path)}, scratch=kept.root, show_output=True)
            _complete(kept.path, checkpoint, {"sdk": interpreter.version, "options": export["options"]})
            watch.check()
            kept.seal()
        staging.publish(kept.path, overwrite)


def _complete(folder: Path, checkpoint: Checkpoint, compiled: dict[str, object]) -> None:
    """Check what the SDK wrote, and add the files that it leaves out."""
    origin = checkpoint.folder
    if not (folder / COMPILED_MARKER).exists() or not any(folder.rglob(COMPILED_FILES)):
        raise SdkError("The SDK finished without writing a compiled model. Check that rebel-compiler is intact.")
    write_json(folder / CONFIG, SDKS[DEFAULT_SDK].served_config(Folder(folder, str(folder)).json(CONFIG)))
    # The vendor derives generation_config.json from config.json, losing extra EOS ids and sampling defaults.
    checkpoint.copy_companions(folder)
    manifest = read_manifest(origin)
    saved = read_saved(origin, manifest) if manifest else Saved()
    for file, result in {EVALUATION: saved.evaluation, COMPARISON: saved.comparison}.items():
        if result:
            write_json(folder / file, result)
    rewrites_card = manifest is not None and has_our_card(origin.path)
    if origin.exists(CARD) and not rewrites_card:
        shutil.copyfile(origin.path / CARD, folder / CARD)
    of_float_model: dict[str, object] = {
        "format_version": FORMAT_VERSION,
        "quantization": None,
        "source": {"name": origin.name, "revision": origin.revision, "format": "float"},
        "recipe": {},
        "layers": {},
        "notes": [],
    }
    compiled = {**compiled, "model": identity_of(origin)} if manifest else compiled
    added = {"compiled": compiled, "checksums": checksums_in(folder, known={})}
    write_json(folder / MANIFEST, {**(manifest or of_float_model), **added})
    for file in (EVALUATION, COMPARISON):  # a result without evidence counts only if it is no older than the manifest
        if (folder / file).exists():
            (folder / file).touch()
    if rewrites_card:
        write_card(folder, saved)
