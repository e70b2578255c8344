"""What `inspect` reports."""

from collections import Counter
from typing import Any

from ..errors import RblnQuantError, UsageError
from ..families import FAMILIES
from ..formats.checkpoint import Checkpoint
from ..formats.describe import Source, describe, identify
from ..formats.manifest import read_manifest
from ..recipe import Recipe
from .layout import Layout
from .notes import weight_notes
from .plan import make_plan


def overview(checkpoint: Checkpoint, recipe: Recipe) -> dict[str, Any]:
    """A damaged checkpoint raises. One that is sound but cannot be converted has the reason under `refused`."""
    producer, manifest = identify(checkpoint), read_manifest(checkpoint.folder)
    result: dict[str, Any] = {
        "source": checkpoint.folder.name,
        "revision": checkpoint.folder.revision,
        "format": producer.format,
        "producer": producer.name,
        "model_type": checkpoint.config.get("model_type"),
        "size": checkpoint.size,
        "files": checkpoint.shards,
        "dtypes": dict(Counter(tensor.dtype for tensor in checkpoint.tensors.values())),
        "ready": manifest and manifest["quantization"],
        "options": recipe.flags(),
        "scheme": None,
        "scales": None,
        "conversion": None,
        "refused": None,
    }
    source = describe(checkpoint) if str(result["model_type"]) in FAMILIES else None
    if source:
        result |= _contents(source)
    try:
        plan = make_plan(source or describe(checkpoint), recipe)
    except UsageError:
        raise
    except RblnQuantError as error:
        return result | {"refused": str(error)}
    conversion = {
        "quantization": plan.scheme.to_dict(),
        "weights": str(plan.grid),
        "treatments": dict(Counter(plan.treatments.values())),
        "size": Layout(plan).size,
        "notes": [*weight_notes(plan), *plan.notes],
    }
    return result | {"conversion": conversion}


def _contents(source: Source) -> dict[str, Any]:
    linears = [linear for _, linear in source.projections()]
    inputs = Counter(
        f"{'dynamic' if x.inputs.dynamic else 'static'} {x.inputs.dtype}" if x.inputs else "fp16" for x in linears
    )
    cached = sum(bool(layer.kv) for layer in source.layers)
    scheme = {
        "weights": dict(Counter(str(linear.storage) for linear in linears)),
        "activations": dict(inputs),
        "kv_cache": source.producer.kv_dtype() or ("undeclared" if cached else "fp16"),
    }
    scales = {
        "weight": sum(linear.quantized for linear in linears),
        "input": sum(bool(linear.input_scale) for linear in linears),
        "pre_quant": sum(bool(linear.pre_scale) for linear in linears),
        "kv": cached,
    }
    return {"scheme": scheme, "scales": scales}
