"""What `inspect` reports."""

import itertools
from collections import Counter
from dataclasses import replace

from ..declaration import as_flags
from ..errors import RblnQuantError, UsageError
from ..families import UnsupportedModelError
from ..formats.checkpoint import Checkpoint
from ..formats.describe import Source, describe, identify
from ..notes import noted
from ..options.groups import JobOptions
from ..output.manifest import read_manifest
from ..results import Conversion, Inspection, StoredScheme
from ..targets import DEFAULT_SDK, EXPERTS_LAYOUT
from .notes import plan_notes, weight_notes
from .plan import CONVERT, QUANTIZE
from .planner import decide, make_plan


def overview(checkpoint: Checkpoint, options: JobOptions) -> Inspection:
    """A damaged checkpoint raises. One that is sound but cannot be converted has the reason under `refused`."""
    producer, manifest = identify(checkpoint), read_manifest(checkpoint.folder)
    result = Inspection(
        source=checkpoint.folder.name,
        revision=checkpoint.folder.revision,
        format=producer.format,
        producer=producer.name,
        model_type=checkpoint.config.get("model_type"),
        size=checkpoint.size,
        files=checkpoint.shards,
        dtypes=dict(Counter(tensor.dtype for tensor in checkpoint.tensors.values())),
        ready=manifest["quantization"] if manifest else None,
        options=as_flags(options.changed()),
        scheme=None,
        scales=None,
        conversion=None,
        refused=None,
        quantize_options=None,
    )
    try:
        source = describe(checkpoint)
    except UnsupportedModelError as error:
        result["refused"] = str(error)
        return result

    result["scheme"], result["scales"] = _stored_scheme(source), _stored_scales(source)
    try:
        plan = make_plan(source, CONVERT, options)
    except UsageError:
        raise
    except RblnQuantError as error:
        result["refused"] = str(error)
        if not source.quantized:
            _suggest_quantizing(result, source, options)
        return result
    result["conversion"] = Conversion(
        quantization=plan.scheme.to_dict(),
        weights=str(plan.grid),
        treatments=dict(Counter(map(str, plan.output.treatments.values()))),
        size=plan.output.size,
        **noted([*weight_notes(plan), *plan_notes(plan)]),
    )
    return result


def _serves_fp8_experts(source: Source) -> bool:
    try:
        return not decide(source, QUANTIZE, JobOptions(weights="fp8", layout=EXPERTS_LAYOUT)).serving["npu_obstacle"]
    except RblnQuantError:
        return False


def _suggest_quantizing(result: Inspection, source: Source, options: JobOptions) -> None:
    """The first options with which `quantize` would take a float model, or else why it would not."""
    layouts, dtypes = [options.layout], ["int8", "fp8", "int4", "mxfp4"]
    if source.architecture.has_experts and options.sdk == DEFAULT_SDK:
        layouts.append(EXPERTS_LAYOUT)
        if _serves_fp8_experts(source):
            layouts, dtypes = layouts[::-1], ["fp8", "int8", "int4"]  # an NPU has no kernel for integer experts
    weights = [options.weights] if options.weights else dtypes
    refusals = []
    for dtype, layout in itertools.product(weights, layouts):
        candidate = replace(options, weights=dtype, layout=layout)
        try:
            make_plan(source, QUANTIZE, candidate)
        except RblnQuantError as error:
            refusals.append(str(error))
        else:
            result["quantize_options"] = as_flags(candidate.changed())
            return
    result["refused"] = refusals[0]


def _stored_scheme(source: Source) -> StoredScheme:
    linears = [linear for _, linear in source.projections()]
    cached = any(block.kv for block in source.blocks)
    return StoredScheme(
        weights=dict(Counter(str(linear.storage) for linear in linears)),
        activations=dict(Counter(str(linear.inputs or "fp16") for linear in linears)),
        kv_cache=source.producer.kv_dtype() or ("undeclared" if cached else "fp16"),
    )


def _stored_scales(source: Source) -> dict[str, int]:
    linears = [linear for _, linear in source.projections()]
    return {
        "weight": sum(linear.quantized for linear in linears),
        "input": sum(bool(linear.input_scale) for linear in linears),
        "pre_quant": sum(bool(linear.pre_scale) for linear in linears),
        "kv": sum(bool(block.kv) for block in source.blocks),
    }
