"""Notes on how a fine-tune was read, and on whether adapters still fit the output."""

from collections.abc import Iterator

from ..errors import some
from ..formats.checkpoint import INDEX, SINGLE_FILE
from ..formats.companions import Overlay
from ..formats.describe import has_leftover_settings
from ..notes import Note
from .plan import Plan


def fine_tune_notes(plan: Plan) -> Iterator[Note]:
    checkpoint = plan.source.checkpoint
    if checkpoint.stale_index:
        yield Note(
            "stale_index", f"{INDEX} does not describe {SINGLE_FILE}. As in transformers, only {SINGLE_FILE} is read."
        )
    if checkpoint.wrapped:
        yield Note("wrappers", f"Training wrappers are removed from tensor names such as {checkpoint.wrapped[0]}.")
    if has_leftover_settings(checkpoint):
        yield (
            Note(
                "leftover_settings",
                "The config describes quantization, but every projection is stored in float and there are no scales: "
                "those settings are left over, and the model is read as float.",
            )
        )
    yield from _merge_notes(plan)
    if changes := _changes(plan):
        yield (
            Note(
                "adapters_do_not_fit",
                f"The weights are {' and '.join(changes)}, so adapters trained on the source do not fit this output. "
                "Merge them into the source first, with --adapter.",
            )
        )


def _merge_notes(plan: Plan) -> Iterator[Note]:
    source, folder, adapter = plan.source, plan.source.checkpoint.folder, plan.source.checkpoint.adapter
    if adapter is None:
        return
    yield Note(
        "adapter",
        f"The LoRA adapter {adapter.folder.name} is merged into {folder.name}. Do not apply it again.",
        shared="A LoRA adapter is merged in. Do not apply it again.",
    )
    if isinstance(folder, Overlay) and folder.taken:
        yield Note("adapter_files", f"Taken from the adapter's folder, not the base's: {some(folder.taken, 6)}.")
    if any(linear.lora and linear.quantized for _, linear in source.projections()):
        yield (
            Note(
                "adapter_on_codes",
                "The base is quantized, so the adapted projections are decoded, merged and rounded again. "
                "That is right "
                "for an adapter trained on this very checkpoint; merge any other into the float model.",
            )
        )
    if plan.method.carry_input_scales or plan.method.carry_cache_scales:
        yield (
            Note(
                "scales_before_adapter",
                "The source's input or KV scales were measured without the adapter and may no longer fit: "
                "`rbln-quant calibrate` measures them on the merged model.",
            )
        )


def _changes(plan: Plan) -> list[str]:
    """What gives the output's layers other inputs, outputs or names than the source's."""
    source, changes = plan.source, []
    if plan.method.rotates:
        changes.append("rotated")
    folds_inputs = any(plan.folded_feeds(block) for block in source.architecture.blocks)
    folds_pre_scales = any(linear.pre_scale and name not in plan.multiplied for name, linear in source.projections())
    if folds_inputs or folds_pre_scales or plan.method.rescales:
        changes.append("rescaled")
    if plan.output.is_relabelled:
        changes.append("relabelled")
    return changes
