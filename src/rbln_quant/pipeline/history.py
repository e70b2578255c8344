"""Where a source came from, as its card and any manifest of ours tell."""

from ..errors import RblnQuantError
from ..formats.describe import Source, describe
from ..formats.evidence import damaged_weights
from ..formats.manifest import MANIFEST, read_full_manifest
from ..formats.output import read_output
from ..formats.repository import is_hub_id
from ..planning import Plan
from ..results import Manifest, Origin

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
