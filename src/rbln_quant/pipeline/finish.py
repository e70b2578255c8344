"""The files beside the shards: config, index, tokenizer, manifest and model card."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..errors import some
from ..formats.checkpoint import CONFIG, INDEX
from ..formats.manifest import FORMAT_VERSION, MANIFEST, write_json
from ..planning.config import output_config
from ..planning.layout import Layout
from ..planning.notes import weight_notes
from ..reporting.card import provenance, write_card
from ..version import __version__

_TOKENS_PER_INPUT = 4  # with fewer, a fit follows the calibration text too closely
_ZEROED_SHARE = 0.5


def _measured_notes(layout: Layout, layers: dict[str, Any], data: dict[str, Any] | None) -> Iterator[str]:
    plan = layout.plan
    yield from weight_notes(plan, {name: record["error"] for name, record in layers.items()})
    if crushed := [name for name, record in layers.items() if record.get("input", {}).get("zeroed", 0) > _ZEROED_SHARE]:
        yield (
            f"Most input values of {some(crushed)} round to zero under one static scale. Expect a large loss: "
            "check it with `rbln-quant evaluate`, and prefer dynamic int8 or fp16 activations."
        )
    if damped := [name for name, record in layers.items() if "damping" in record]:
        yield f"The solver needed extra damping for {some(damped)}: the data barely covers their inputs."
    if data and data["data"] == "built-in":
        yield "Calibrated on the built-in, model-written text. Text like your own (--data) keeps more accuracy."
    widest = max(linear.shape[1] for linear in plan.source.layers[0].projections.values())
    if data and plan.fits and data["tokens"] < _TOKENS_PER_INPUT * widest:
        yield f"{data['tokens']} tokens are few for fitting {widest} inputs: more --samples will keep more accuracy."


def finish(folder: Path, layout: Layout, records: list[dict[str, Any]], data: dict[str, Any] | None) -> dict[str, Any]:
    """Returns the manifest."""
    plan, checkpoint = layout.plan, layout.plan.source.checkpoint
    origin = checkpoint.folder
    checkpoint.copy_companions(folder)
    write_json(folder / CONFIG, output_config(layout))
    write_json(folder / INDEX, layout.index())

    layers, caches = ({k: v for r in records for k, v in r.get(key, {}).items()} for key in ("layers", "kv_cache"))
    source = {"name": origin.name, "revision": origin.revision, "format": plan.source.producer.format}
    manifest = {
        "format_version": FORMAT_VERSION,
        "rbln_quant_version": __version__,
        "quantization": plan.scheme.to_dict(),
        "weights": str(plan.grid),
        "size": layout.size,
        "source": source | {"size": checkpoint.size} | provenance(origin),
        "recipe": asdict(replace(plan.recipe, effort=plan.effort)),
        "calibration": data,
        "notes": [*_measured_notes(layout, layers, data), *plan.notes],
        "layers": layers,
        "kv_cache": caches,
    }
    write_json(folder / MANIFEST, manifest)
    write_card(folder, manifest)
    return manifest
