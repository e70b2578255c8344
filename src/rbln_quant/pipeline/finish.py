"""The files beside the shards: config, index, tokenizer, model card, and the manifest with the source's history."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..errors import RblnQuantError, some
from ..formats.checkpoint import CONFIG, INDEX, MANIFEST
from ..formats.describe import Source, describe
from ..formats.files import write_json
from ..formats.repository import is_hub_id
from ..formats.tokenizer_files import write_companions
from ..notes import Note, noted
from ..output.checksums import checksums_in
from ..output.evidence import damaged_weights
from ..output.layout import read_output
from ..output.manifest import FORMAT_VERSION, read_full_manifest
from ..output.saved import Saved
from ..output.turn_ends import GENERATION_CONFIG, end_tokens, may_lack_turn_end
from ..planning import Plan
from ..planning.notes import cache_harm, plan_notes, weight_notes
from ..reporting.card import write_card
from ..reporting.history import runs_of
from ..results import FITTED, BlockRecord, DataRecord, Manifest, Origin, ProjectionRecord, Range
from ..version import __version__

_LICENCE_KEYS = ("license", "license_name", "license_link")


def earlier_manifest(source: Source) -> Manifest | None:
    try:
        return read_full_manifest(source.checkpoint.folder)
    except RblnQuantError as error:
        raise RblnQuantError(f"{error} Or remove its {MANIFEST}, and the output's history starts there.") from None


def _was_edited(source: Source, earlier: Manifest) -> bool:
    if damaged_weights(source.checkpoint.folder, earlier):
        return True
    try:
        read_output(describe(source.checkpoint), earlier)  # afresh, since `source` is as the new target takes it
    except RblnQuantError:
        return True
    return False


def origin_of(source: Source, earlier: Manifest | None) -> Origin:
    """With the base model and the licence, as the Hub and the source's own card give them."""
    folder, front = source.checkpoint.folder, source.checkpoint.card
    # A local folder is the base only by another name; its card's base counts if it is a quantization of that base.
    inherited = front.get("base_model") if front.get("base_model_relation") == "quantized" else None
    base = inherited if isinstance(inherited, str) and is_hub_id(inherited) else None
    origin = Origin(
        name=folder.name,
        revision=folder.revision,
        format=source.producer.format,
        size=source.checkpoint.size,
        base_model=folder.name if folder.revision else base,
        licence={
            key: front[key]
            for key in _LICENCE_KEYS
            if isinstance(front.get(key), str) and front[key] not in ("", "null")
        },
    )
    if adapter := source.checkpoint.adapter:
        origin["adapter"] = adapter.record
        origin["base_model"] = adapter.folder.name if adapter.folder.revision else None  # not the base's quantization
    if earlier and _was_edited(source, earlier):
        origin["edited"] = True
    return origin


def inherited_suspicions(plan: Plan, earlier: Manifest | None) -> dict[str, str]:
    """A finding holds until what it concerns is replaced, which the weights never are."""
    kept = {"weights": True, "activations": plan.method.carry_input_scales, "kv_cache": plan.method.carry_cache_scales}
    findings = earlier["suspect"] if earlier else {}
    return {part: finding for part, finding in findings.items() if kept.get(part)}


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
    from ..data.tokenizer import UnreadableTokenizer, generation_settings, load_tokenizer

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
