"""The functions that describe, run and score a model."""

from dataclasses import replace
from typing import Any

from ..data.locating import check_data
from ..errors import RblnQuantError
from ..formats.checkpoint import Checkpoint
from ..formats.describe import describe
from ..formats.manifest import EVALUATION, read_manifest, target_of, write_json
from ..formats.producers import SETTINGS_FILES
from ..options.adapter import AdapterOptions
from ..options.commands import EvaluateOptions, GenerateOptions, InspectOptions, LoadOptions
from ..options.declaration import as_flags
from ..options.groups import HubOptions, JobOptions
from ..planning.overview import overview
from ..reporting.card import write_card
from ..reporting.usage import npu_of
from ..results import Evaluation, Generation, Inspection, Manifest, Scores
from ..scheme import QuantizationConfig
from .command import command, open_model


@command(InspectOptions)
def inspect(options: InspectOptions) -> Inspection:
    """A checkpoint's format, scheme, scales and size, and what `convert` would do with these options."""
    result = overview(open_model(options.source, options), options.part(JobOptions))
    which_model = as_flags(options.part(AdapterOptions).changed() | options.part(HubOptions).changed())
    result["options"] += which_model
    if result["quantize_options"]:
        result["quantize_options"] += which_model
    return result


@command(LoadOptions)
def load(options: LoadOptions) -> Any:
    """A float32 transformers model with quantized linears and KV scales in place, or only its first `layers`.

    A producer's checkpoint is loaded as `convert` would write it: by default, or for `quantization`.
    """
    checkpoint, scheme = open_model(options.source, options), options.quantization

    from ..runtime.loading import Runnable

    if scheme is None:
        return Runnable.as_stored(checkpoint).load(options.layers)
    if not isinstance(scheme, QuantizationConfig):
        scheme = QuantizationConfig.from_dict(scheme)
    return Runnable.as_scheme(checkpoint, scheme).load(options.layers)


def _open_reference(options: EvaluateOptions, manifest: Manifest | None) -> Checkpoint | None:
    """By default, a Hub source is taken at the commit that the checkpoint was made from."""
    if options.reference is None:
        return None
    revision = options.reference_revision
    if manifest and not revision and str(options.reference) == manifest["source"].get("name"):
        revision = manifest["source"].get("revision")
    merged = manifest["source"].get("adapter") if manifest else None
    if merged and not revision and str(options.reference) == merged["name"]:
        revision = merged["revision"]
    adapter_revision = options.adapter_revision
    if merged and not adapter_revision and str(options.adapter) == merged["name"]:
        adapter_revision = merged["revision"]
    reference = open_model(options.reference, replace(options, revision=revision, adapter_revision=adapter_revision))
    describe(reference)  # whatever the headers show is refused before a download
    return reference


def _passes(scores: Scores, options: EvaluateOptions) -> bool:
    kls = [measures["kl"] or 0 for measures in (scores, scores["images"]) if measures]
    if options.max_kl is not None and max(kls) > options.max_kl:
        return False
    return options.min_cosine is None or scores["cosine"] is None or scores["cosine"] >= options.min_cosine


@command(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> Evaluation:
    """Perplexity, KL and top-1 agreement, or the embeddings' cosine, under simulated NPU arithmetic.

    `passed` is false if KL exceeds `max_kl`, or the cosine is below `min_cosine`.
    """
    checkpoint = open_model(options.checkpoint, options.part(HubOptions))  # --adapter is for the reference
    manifest = read_manifest(checkpoint.folder)
    if options.save and (manifest is None or checkpoint.folder.revision):
        raise RblnQuantError(
            f"--save writes only into a local folder that rbln-quant wrote, which {options.checkpoint} is not."
        )
    reference = _open_reference(options, manifest)
    check_data(str(options.data), options.data_column, options, scoring=True)

    from ..evaluation.scores import score
    from ..runtime.device import resolve_device
    from ..runtime.loading import Runnable

    resolve_device(options.device)
    model = Runnable.as_stored(checkpoint)
    scores = score(model, describe(reference.download(SETTINGS_FILES)) if reference else None, options)
    result: Evaluation = {
        "checkpoint": str(options.checkpoint),
        "reference": str(options.reference) if reference else None,
        "data": str(options.data),
        "quantization": model.scheme.to_dict() if model.scheme else None,
        "npu": npu_of(manifest) if manifest and not target_of(manifest).compile_obstacle else None,
        "max_kl": options.max_kl,
        "min_cosine": options.min_cosine,
        "passed": _passes(scores, options),
        "saved": options.save,
        **scores,
    }
    if options.save and manifest:
        write_json(checkpoint.folder.path / EVALUATION, result)
        write_card(checkpoint.folder.path, manifest, result)
    return result


@command(GenerateOptions)
def generate(options: GenerateOptions) -> Generation:
    """Continue a prompt in the simulator, greedily at temperature 0. `stream` is called with each new piece of text."""
    checkpoint = open_model(options.checkpoint, options)

    from ..compiler.generation import generate_text
    from ..runtime.device import resolve_device
    from ..runtime.loading import Runnable

    resolve_device(options.device)
    return generate_text(Runnable.as_stored(checkpoint), options)
