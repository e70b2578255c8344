"""The files beside the shards: config, index, tokenizer, manifest and model card."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..errors import some
from ..formats.checkpoint import CONFIG, INDEX
from ..formats.checksums import checksums_in
from ..formats.describe import Source
from ..formats.manifest import FORMAT_VERSION, MANIFEST, write_json
from ..formats.saved import Saved
from ..formats.tokenizer_files import write_companions
from ..formats.turn_ends import GENERATION_CONFIG, end_tokens, may_lack_turn_end
from ..notes import Note, noted
from ..planning import Plan
from ..planning.notes import cache_harm, plan_notes, weight_notes
from ..reporting.card import write_card
from ..reporting.history import runs_of
from ..results import FITTED, BlockRecord, DataRecord, Manifest, ProjectionRecord, Range
from ..version import __version__
from .history import earlier_manifest, inherited_suspicions, origin_of

_ZEROED_SHARE = 0.5


def _measured_notes(plan: Plan, layers: dict[str, ProjectionRecord], data: DataRecord | None) -> Iterator[Note]:
    yield from weight_notes(plan, {name: record["error"] for name, record in layers.items()})
    if damped := [name for name, record in layers.items() if "damping" in record]:
        yield Note(
            "damped", f"The solver needed extra damping for {some(damped)}: the data barely covers their inputs."
        )
    sources = plan.options.data_sources
    if data and sources == [None]:
        yield Note(
            "builtin_text",
            "Calibrated on the built-in, model-written text. To add text like your own: --data builtin --data FILE.",
        )
    elif data and None not in sources and plan.method.solve:
        yield Note(
            "narrow_text",
            "A fit follows its text, and loses on other kinds. Unless yours is varied, add --data builtin.",
        )


def _suspect_scales(layers: dict[str, ProjectionRecord], caches: dict[str, dict[str, Range]]) -> dict[str, str]:
    findings = {}
    keys = {name: ranges["k"]["attention"] for name, ranges in caches.items() if "attention" in ranges["k"]}
    if harm := cache_harm(keys):
        findings["kv_cache"] = (
            f"{harm}. Expect a large loss: check it with `rbln-quant evaluate`, or pass --kv-cache fp16."
        )
    inputs = {name: record["input"] for name, record in layers.items() if "input" in record}
    if crushed := [name for name, seen in inputs.items() if seen.get("zeroed", 0) > _ZEROED_SHARE]:
        findings["activations"] = (
            f"Most input values of {some(crushed)} round to zero under one static scale. Expect a large loss: "
            "check it with `rbln-quant evaluate`, and prefer dynamic int8 or fp16 activations."
        )
    return findings


def _error_reference(record: ProjectionRecord, *, decoded: bool) -> str:
    weights = "our own decoding of the source's codes" if decoded else "the source's float weights"
    return f"the calibration outputs of a refit of {weights}" if record["treatment"] == FITTED else weights


def _task(source: Source) -> str:
    """As the Hub names it."""
    if source.embeds:
        return "feature-extraction"
    return "image-text-to-text" if source.architecture.sees_images else "text-generation"


def _end_turns(folder: Path, source: Source) -> None:
    """Servers stop at the generation config's tokens, which a fine-tune's new end of turn is often not among."""
    if source.architecture.headless or not may_lack_turn_end(source):
        return
    from ..data.tokenizer import UnreadableTokenizer, generation_settings, load_tokenizer  # which imports transformers

    with suppress(UnreadableTokenizer):  # it has a note of its own
        settings = generation_settings(source, load_tokenizer(source))
        if end_tokens(source) != settings["eos_token_id"]:
            write_json(folder / GENERATION_CONFIG, settings)


def finish(
    folder: Path, plan: Plan, *, records: list[BlockRecord], checksums: dict[str, str], data: DataRecord | None
) -> None:
    """`checksums` are the shards'."""
    write_companions(plan.source.checkpoint, folder, relabelled=bool(plan.source.architecture.relabelling))
    write_json(folder / CONFIG, plan.output.config())
    write_json(folder / INDEX, plan.output.index())
    _end_turns(folder, plan.source)

    layers = {name: record for block in records for name, record in block["layers"].items()}
    for name, linear in plan.source.projections():
        layers[name]["measured_against"] = _error_reference(layers[name], decoded=linear.quantized)
    caches = {name: ranges for block in records for name, ranges in block["kv_cache"].items()}
    earlier = earlier_manifest(plan.source)
    suspect = inherited_suspicions(plan, earlier) | _suspect_scales(layers, caches)
    notes = [Note(f"suspect_{part}", text, severity="warning") for part, text in suspect.items()]
    notes += [*_measured_notes(plan, layers, data), *plan_notes(plan)]
    for note in plan.notes:
        if note.code == "implausible":
            suspect["weights"] = note.text
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        rbln_quant_version=__version__,
        quantization=plan.scheme.to_dict(),
        weights=str(plan.grid),
        grid=plan.grid.record(),
        size=plan.output.size,
        source=origin_of(plan.source, earlier),
        task=_task(plan.source),
        architecture=plan.output.class_name,
        route=plan.output.target.route_name(plan.source.architecture),
        **plan.serving,
        recipe=plan.recipe(),
        steps=plan.method.steps(),
        calibration=data,
        **noted(notes),
        checksums=checksums_in(folder, known=checksums),
        suspect=suspect,
        history=runs_of(earlier) if earlier else [],
        layers=layers,
        kv_cache=caches,
    )
    write_json(folder / MANIFEST, manifest)
    write_card(folder, Saved())
