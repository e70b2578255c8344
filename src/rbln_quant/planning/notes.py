"""What a plan drops, changes or finds suspect, in words for the summary and the manifest."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping

from ..declaration import flag
from ..errors import some
from ..formats import scales
from ..formats.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from ..formats.checkpoint import CARD, CONFIG, INDEX, MANIFEST, SINGLE_FILE
from ..formats.companions import Overlay
from ..formats.describe import Linear, has_leftover_settings
from ..formats.producers import SETTINGS_FILES
from ..formats.tokenizer_files import GENERIC_CLASS, TOKENIZER, TOKENIZER_CONFIG, corrected_settings
from ..notes import Note
from ..options.groups import CalibrationOptions
from ..output.manifest import SAVED_RESULTS
from ..quant.formats import FP8
from ..results import CARRIED, FITTED, FLOAT, RESCALED, ROUNDED, AttentionHarm, ProjectionRecord
from ..targets.npus import npu_notes
from .methods import fixed_inputs, rotation_helps, unsupported_rotation
from .plan import Plan

_VERBS = {ROUNDED: "rounded to", RESCALED: "moved by value to", FITTED: "fitted to"}


def weight_notes(plan: Plan, errors: dict[str, float] | None = None) -> Iterator[Note]:
    """One note for each kind of lossy change, with its error once that is measured."""
    groups = defaultdict(list)
    for name, linear in plan.source.projections():
        if plan.output.treatments[name] in _VERBS:
            groups[str(linear.storage), linear.quantized, plan.output.treatments[name], plan.output.grids[name]].append(
                name
            )
    for (stored, quantized, treatment, grid), names in groups.items():
        change = f"{_VERBS[treatment]} {grid}"
        text = f"{len(names)} {stored} projections are {change}"
        if plan.source.quantized and not quantized:
            text = f"{some(names)}, left in {stored} by the producer, {'is' if len(names) == 1 else 'are'} {change}"
            if not plan.output.target.has_ignore_list:
                text += " like the rest: the SDK has no ignore list"
        if errors:
            found = [errors[name] for name in names]
            kind = "output" if treatment == FITTED else "weight"
            text += f" ({kind} error {sum(found) / len(found):.2%} on average, {max(found):.2%} at worst)"
        yield Note("rounded", text + ".")


def plan_notes(plan: Plan) -> list[Note]:
    return [*plan.notes, *_derived_notes(plan)]


def _derived_notes(plan: Plan) -> Iterator[Note]:
    yield from npu_notes(plan.options.npu)
    yield from _serving_notes(plan)
    yield from _source_notes(plan)
    for text in plan.source.producer.notes():  # which quote values, and those can be paths
        yield Note("producer_setting", text, shared="A setting of the source's producer is not carried over.")
    yield from fine_tune_notes(plan)
    yield from (Note("runtime", text) for text in plan.output.target.notes(plan.output.contents))
    yield from _method_notes(plan)
    yield from _scale_notes(plan)
    if plan.source.checkpoint.local:
        yield from _carried_input_notes(plan)
        yield from _carried_cache_notes(plan)
        yield from _tokenizer_notes(plan)
    yield from _dropped_notes(plan)


def _serving_notes(plan: Plan) -> Iterator[Note]:
    if reason := plan.serving["npu_obstacle"]:
        yield Note("npu_obstacle", f"This folder runs only in transformers or on a GPU, and not on an NPU: {reason}.")
    elif reason := plan.serving["serving_obstacle"]:
        yield Note("serving_obstacle", f"This folder cannot be served as it is: {reason}.")
    grouped = (
        linear.storage.block_size[1] < linear.shape[1]
        for _, linear in plan.source.projections()
        if linear.storage.is_int
    )
    if (
        plan.options.npu
        and plan.output.target.packs_integers
        and not plan.grid.format.is_float
        and not plan.grid.group_size
        and any(grouped)
    ):
        yield (
            Note(
                "groups",
                "The source's groups are not kept for an NPU, since the vendor's own tests expect groups "
                "not to compile. "
                "`convert` without --npu keeps those that it can, and `quantize --group-size` makes them.",
            )
        )


def _source_notes(plan: Plan) -> Iterator[Note]:
    source, architecture = plan.source, plan.source.architecture
    if source.producer.format != "float" and not source.producer.settings:
        yield Note(
            "unlabelled",
            "There is no quantization config: the format was read from the tensors' names, dtypes and shapes.",
        )
    if source.producer.settings and not source.quantized:
        yield Note("leftover_settings", "The config describes quantization, but every projection is stored in float.")
    if source.tied_head and not plan.output.tied:
        why = "it is no longer the embedding" if plan.output.target.keeps_ties else "the SDK never ties it"
        yield Note("untied", f"The tied {architecture.names.head} is written out as its own tensor, since {why}.")
    elif architecture.tied and not source.tied_head and not architecture.headless:
        head = architecture.names.head
        yield Note(
            "untied", f"The config ties the embeddings, but the checkpoint has its own {head}.weight, which is used."
        )
    if decoded := [name for name, linear in [*source.tables.items(), *source.float_linears()] if linear.quantized]:
        yield Note("decoded", f"Decoded to float32, since only projections may be quantized: {some(decoded)}.")
    if not plan.output.target.quantizes_experts(architecture) and any(x.quantized for x in source.routed_experts()):
        yield Note(
            "decoded_experts",
            "The source's experts are decoded to float32, since optimum-rbln takes them only in float. They keep their "
            "rounding error, and take 16 bits each on the devices.",
        )
    if decoded := [name for name, linear in source.recomputed.items() if linear.quantized]:
        yield (
            Note(
                "decoded",
                f"The producer quantized {some(decoded)}, outside the decoder's layers. They are decoded to float32, "
                "which keeps their rounding error, and their inputs are no longer quantized.",
            )
        )
    if plan.output.is_relabelled and (relabelling := architecture.relabelling):
        yield Note(
            "relabelled",
            f"{relabelling.class_name} is relabelled as an equal {architecture.model_type}: {architecture.change}.",
        )
    for key, value in architecture.corrections.items():
        shown = f"a list of {len(value)}" if isinstance(value, list) else json.dumps(value)
        yield Note(
            "config_corrected", f"{key} becomes {shown} in config.json, so that every runtime computes the same model."
        )
    if architecture.headless and source.checkpoint.config.get("architectures") != [architecture.class_name]:
        yield Note(
            "headless",
            f"The weights are those of a {architecture.class_name}, without a head, and config.json now says so.",
        )


def _method_notes(plan: Plan) -> Iterator[Note]:
    treatments = set(plan.output.treatments.values())
    if plan.grid.format.is_coarse and not plan.grid.format.is_float and ROUNDED in treatments:
        yield Note(
            "int4_without_data",
            "int4 rounded without data loses much accuracy: `rbln-quant quantize --effort balanced` keeps far more.",
        )
    if plan.options.keep_float:
        kept = [name for name, how in plan.output.treatments.items() if how == FLOAT]
        yield Note("kept_float", f"Kept in float, with all that the runtime fuses with them: {some(kept)}.")
    if plan.preset.requantizes and treatments == {CARRIED}:
        yield Note(
            "carried", f"The source's codes already fit {plan.grid}, so they are carried over whatever the effort."
        )
    if FITTED in treatments and rotation_helps(plan.scheme) and (reason := unsupported_rotation(plan.source)):
        yield Note("not_rotated", f"The residual stream is not rotated: {reason}.")
    feeds = [feed for block in plan.source.architecture.blocks for feed in block.feeds]
    if plan.method.rescales and (fixed := fixed_inputs(feeds)):
        yield Note(
            "not_rescaled",
            f"The inputs of {fixed} are not rescaled: no stored tensor before them could take the gains.",
        )
    unused = [flag(name) for name in plan.options.part(CalibrationOptions).changed() if name != "static"]
    if unused and not plan.needs_data:
        verb = "is" if len(unused) == 1 else "are"
        yield Note(
            "unused_option",
            f"{', '.join(unused)} {verb} not used: {plan.scheme} at effort {plan.effort} needs no data.",
        )
    elif plan.options.observer and not (plan.method.measure_input_scales or plan.method.measure_cache_scales):
        yield Note("unused_option", f"--observer is not used: {plan.scheme} has no scale to measure.")


def _has_wide_exponent(linear: Linear) -> bool:
    return linear.storage.format is not None and linear.storage.format.high > FP8.high


def _scale_notes(plan: Plan) -> Iterator[Note]:
    source, scheme = plan.source, plan.scheme
    smoothed = [name for name, linear in source.projections() if linear.pre_scale]
    if smoothed and not source.checkpoint.local:
        yield Note(
            "pre_scale",
            "pre_quant_scale is assumed to fold exactly; its values, which decide that, have not been downloaded.",
        )
    elif folded := [name for name in smoothed if name not in plan.multiplied]:
        yield Note("pre_scale", f"pre_quant_scale is folded exactly into what feeds {some(folded)}.")
    if plan.multiplied:
        yield Note(
            "pre_scale",
            f"pre_quant_scale is multiplied into the weights of {some(sorted(plan.multiplied))}, not folded.",
        )
    if fold := plan.method.fold_input_scales:
        feeds = [feed for block in source.architecture.blocks for feed in plan.folded_groups(block)]
        names = ", ".join(dict.fromkeys(name.split(".")[-1] for feed in feeds for name in feed.readers))
        yield Note(
            "folded_scales",
            f"The input scales of {names} are folded into what feeds them and stored as 1: {fold.fault}.",
        )
        if not scheme.weight_format.is_float or plan.method.carry_input_scales:
            yield (
                Note(
                    "subnormal_scales",
                    "Folded weight scales can fall below float16's normal range, and these codes leave no choice. "
                    "Whether the NPU loses precision there is not known.",
                )
            )
    if any(linear.input_scale for _, linear in source.projections()):
        if plan.method.measure_input_scales or scheme.dynamic:
            yield Note(
                "scales_replaced",
                f"The source's input scales are replaced by {'dynamic' if scheme.dynamic else 'measured'} ones.",
            )
        elif scheme.static_activations and any(map(_has_wide_exponent, dict(source.projections()).values())):
            yield Note(
                "e5m2_scales",
                "Beside e5m2 weights, the input scales are taken to be for e4m3; `rbln-quant calibrate` makes sure.",
            )
    if plan.method.measure_cache_scales:
        if any(block.kv for block in source.blocks):
            yield Note("scales_replaced", "The source's KV scales are replaced by measured ones.")
        if not plan.options.npu and not scheme.weight_format.is_float:
            yield Note("needs_rebel", "An fp8 KV cache needs a REBEL NPU. For ATOM, pass --kv-cache fp16.")


def _carried_input_notes(plan: Plan) -> Iterator[Note]:
    if not plan.method.carry_input_scales:
        return
    source, names = plan.source, plan.source.architecture.names
    found = {
        name: scales.input_scale(source.checkpoint, linear)
        for name, linear in source.projections()
        if name in plan.output.grids
    }
    if set(found.values()) == {1.0} and not source.checkpoint.folder.exists(MANIFEST):
        yield Note(
            "placeholder_scales",
            "Every input scale is 1.0, which looks like a placeholder: `rbln-quant calibrate` measures them.",
        )
    for index, block in enumerate(source.architecture.blocks):
        for feed in plan.folded_groups(block):
            if len({found.get(names.in_block(index, name)) for name in feed.readers}) > 1:
                yield Note(
                    "scales_merged",
                    f"{names.in_block(index, some(feed.readers))} now share the largest of their input scales.",
                )
    if any(linear.input_scale and linear.input_scale.count > 1 for _, linear in source.projections()):
        yield Note(
            "scales_merged",
            "Input scales with several values are reduced to their maximum: the NPU has one per projection.",
        )


def _carried_cache_notes(plan: Plan) -> Iterator[Note]:
    if not plan.method.carry_cache_scales:
        return
    source = plan.source
    if any(1.0 in scales.kv_scales(source, index) for index in scales.cached_blocks(source)):
        yield Note(
            "placeholder_scales",
            "KV scales of exactly 1.0 look like placeholders: `rbln-quant calibrate` measures real ones.",
        )
    elif source.producer.kv_before_rope():
        yield Note(
            "keys_before_rope",
            "K scales were measured before RoPE, but keys are cached after it: run `rbln-quant calibrate`.",
        )
    if any(tensor.count > len(cached) for block in source.blocks for cached, tensor in block.kv):
        yield Note(
            "scales_merged", "KV scales with several values are reduced to their maximum: the NPU has one per layer."
        )


def _tokenizer_notes(plan: Plan) -> Iterator[Note]:
    checkpoint = plan.source.checkpoint
    if corrected_settings(checkpoint, relabelled=bool(plan.source.architecture.relabelling)):
        yield Note(
            "tokenizer_class",
            f"{TOKENIZER_CONFIG} now names {GENERIC_CLASS}, so that transformers takes {TOKENIZER} as it is.",
        )
    elif checkpoint.folder.exists(TOKENIZER_CONFIG) and "auto_map" in checkpoint.folder.json(TOKENIZER_CONFIG):
        yield (
            Note(
                "tokenizer_code",
                f"The tokenizer is the checkpoint's own code, which is neither run nor copied, and there is no "
                f"{TOKENIZER}. transformers may tokenize otherwise: serve with the source's tokenizer.",
            )
        )


def _dropped_notes(plan: Plan) -> Iterator[Note]:
    source, checkpoint = plan.source, plan.source.checkpoint
    if source.unused:
        yield Note("dropped", f"Dropped, as the NPU has no use for them: {some(source.unused)}.")
    if source.stray_biases:
        yield Note(
            "dropped",
            f"Dropped, as they are zero and not in the model: {some(bias.name for bias in source.stray_biases)}.",
        )
    if checkpoint.unindexed:
        yield Note("dropped", f"Ignored, as the index does not name them: {some(checkpoint.unindexed)}.")
    if "auto_map" in checkpoint.config:
        yield Note(
            "auto_map",
            "auto_map is removed from config.json: transformers' own model code is used, never the checkpoint's.",
        )
    used = {CONFIG, INDEX, CARD, MANIFEST, *SETTINGS_FILES, *checkpoint.companions, *checkpoint.shards}
    used |= {*SAVED_RESULTS, ADAPTER_CONFIG, ADAPTER_WEIGHTS}
    if left := [file for file in checkpoint.folder.files if file not in used and not file.startswith(".")]:
        yield Note(
            "files_left", f"Files not copied: {some(left, 6)}.", shared=f"{len(left)} other files were not copied."
        )


def _is_harmful(harm: AttentionHarm) -> bool:
    """docs/calibrating.md has the measurements behind these limits."""
    return harm["kl"] > 0.1 or (harm["kl"] > 0.003 and harm["key_noise"] > 0.15)


def cache_harm(measured: dict[str, AttentionHarm]) -> str | None:
    """What an fp8 cache does to attention, if that is far more than usual."""
    harmed = {name: harm["kl"] for name, harm in measured.items() if _is_harmful(harm)}
    if not harmed:
        return None
    return f"fp8 keys distort the attention weights of {some(harmed)}, by a KL of up to {max(harmed.values()):.2g}"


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
    folds_inputs = any(plan.folded_groups(block) for block in source.architecture.blocks)
    folds_pre_scales = any(linear.pre_scale and name not in plan.multiplied for name, linear in source.projections())
    if folds_inputs or folds_pre_scales or plan.method.rescales:
        changes.append("rescaled")
    if plan.output.is_relabelled:
        changes.append("relabelled")
    return changes


FEW_TOKENS = 32


def idle_expert_notes(layers: Mapping[str, ProjectionRecord]) -> Iterator[Note]:
    """`layers` are the manifest's records, in which a routed expert's projections have its token count."""
    experts = {name.rpartition(".")[0]: record for name, record in layers.items() if "tokens" in record}
    idle = {name: record for name, record in experts.items() if record["tokens"] < FEW_TOKENS}
    if not idle:
        return
    unused = sum(record["tokens"] == 0 for record in idle.values())
    found = f"{len(idle)} of {len(experts)} experts saw fewer than {FEW_TOKENS} tokens, and {unused} of them none"
    outcome = "Their scales come from their weights alone, so they are as sound as the others'."
    if any(record["treatment"] == FITTED for record in idle.values()):
        outcome = "They are rounded with little or no fitting: more varied text (--data, --samples) may reach them."
    yield Note("idle_experts", f"{found}: {some(idle)}. {outcome}")
