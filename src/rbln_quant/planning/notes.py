"""What a plan drops, changes or finds suspect, in words for the summary and the manifest."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..errors import some
from ..families import EMBEDDING, HEAD, layer_prefix
from ..formats import scales
from ..formats.checkpoint import CARD, CONFIG, INDEX
from ..formats.manifest import EVALUATION, MANIFEST
from ..formats.producers import SETTINGS_FILES
from .weights import CARRIED, FITTED, RESCALED, ROUNDED

if TYPE_CHECKING:
    from .plan import Plan

_VERBS = {ROUNDED: "rounded to", RESCALED: "moved by value to", FITTED: "fitted to"}


def weight_notes(plan: "Plan", errors: dict[str, float] | None = None) -> Iterator[str]:
    """One note for each kind of lossy change, with its error once that is measured."""
    groups = defaultdict(list)
    for name, linear in plan.source.projections():
        if plan.treatments[name] in _VERBS:
            groups[str(linear.storage), linear.quantized, plan.treatments[name]].append(name)
    for (stored, quantized, how), names in groups.items():
        left = plan.source.quantized and not quantized
        subject = f"{some(names)}, left in {stored} by the producer," if left else f"{len(names)} {stored} projections"
        text = f"{subject} {'is' if left and len(names) == 1 else 'are'} {_VERBS[how]} {plan.grid}"
        text += " like the rest: the SDK has no ignore list" * (left and plan.recipe.layout == "optimum")
        if errors:
            mean, worst = sum(errors[name] for name in names) / len(names), max(errors[name] for name in names)
            text += f" ({'output' if how == FITTED else 'weight'} error {mean:.2%} on average, {worst:.2%} at worst)"
        yield text + "."


def plan_notes(plan: "Plan") -> Iterator[str]:
    yield from _structure_notes(plan)
    yield from _scale_notes(plan)
    yield from _dropped_notes(plan)


def _structure_notes(plan: "Plan") -> Iterator[str]:
    source, architecture = plan.source, plan.source.architecture
    if source.producer.format != "float" and not source.producer.settings:
        yield "There is no quantization config: the format was read from the tensors' names, dtypes and shapes."
    if source.producer.settings and not source.quantized:
        yield "The config describes quantization, but every projection is stored in float."
    if source.tables[HEAD] is source.tables[EMBEDDING]:
        yield "The tied lm_head is written out as its own tensor, since the SDK never ties it."
    elif architecture.tied:
        yield "The config ties the embeddings, but the checkpoint has its own lm_head.weight, which is used."
    others = source.tables | {layer_prefix(i) + n: r for i, x in enumerate(source.layers) for n, r in x.routers.items()}
    if decoded := [name for name, linear in others.items() if linear.quantized]:
        yield f"Decoded to float32, since only projections may be quantized: {some(decoded)}."
    if architecture.family.fused:
        yield f"The fused projections are split, and the model is relabelled as an equal {plan.labels['model_type']}."
    if architecture.config.get("attn_logit_softcapping") and plan.recipe.layout == "optimum":
        yield "The SDK's attention leaves out attn_logit_softcapping; `rbln-quant evaluate` includes the difference."
    if architecture.family.experts and plan.grid.dtype != "fp8":
        yield (
            "vllm-rbln 0.12.0 has no kernel of its own for integer experts: this folder suits vLLM on GPUs, "
            "and may not load on an NPU."
        )
    if plan.grid.dtype == "int4" and ROUNDED in plan.treatments.values() and plan.effort == "fast":
        yield "int4 rounded without data loses much accuracy: `rbln-quant quantize --effort balanced` keeps far more."
    if plan.recipe.command == "quantize" and set(plan.treatments.values()) == {CARRIED}:
        yield f"The source's codes already fit {plan.grid}, so they are carried over whatever the effort."
    if plan.rotates and architecture.family.post_norms:
        yield f"The residual stream is not rotated: {architecture.model_type} normalizes each branch's output."


def _scale_notes(plan: "Plan") -> Iterator[str]:
    source, scheme = plan.source, plan.scheme
    smoothed = [name for name, linear in source.projections() if linear.pre_scale]
    if smoothed and not source.checkpoint.local:
        yield "pre_quant_scale is assumed to fold exactly; its values, which decide that, have not been downloaded."
    elif folded := [name for name in smoothed if name not in plan.multiplied]:
        yield f"pre_quant_scale is folded exactly into what feeds {some(folded)}."
    if plan.multiplied:
        yield f"pre_quant_scale is multiplied into the weights of {some(sorted(plan.multiplied))}, not folded."
    if plan.folded_feeds:
        why = "never multiplies a static int8 input scale back"
        why = why if scheme.activations == "int8" else "multiplies biases by the input scale"
        names = ", ".join(name.split(".")[-1] for feed in plan.folded_feeds for name in feed.readers)
        yield f"The input scales of {names} are folded into what feeds them and stored as 1: SDK 0.12 {why}."
    if any(linear.input_scale for _, linear in source.projections()):
        if plan.measures_inputs or scheme.dynamic:
            yield f"The source's input scales are replaced by {'dynamic' if scheme.dynamic else 'measured'} ones."
        elif scheme.static_activations and any("e5m2" in x.storage.dtype for _, x in source.projections()):
            yield "Beside e5m2 weights, the input scales are taken to be for e4m3; `rbln-quant calibrate` makes sure."
    if plan.measures_kv and any(layer.kv for layer in source.layers):
        yield "The source's KV scales are replaced by measured ones."
    if not source.checkpoint.local:
        return

    if scheme.static_activations and not plan.measures_inputs:
        found = {name: scales.input_scale(source.checkpoint, linear) for name, linear in source.projections()}
        if set(found.values()) == {1.0} and not source.checkpoint.folder.exists(MANIFEST):
            yield "Every input scale is 1.0, which looks like a placeholder: `rbln-quant calibrate` measures them."
        for index in range(len(source.layers)):
            for feed in plan.folded_feeds:
                if len({found[layer_prefix(index) + name] for name in feed.readers}) > 1:
                    yield f"{layer_prefix(index)}{some(feed.readers)} now share the largest of their input scales."
        if any(linear.input_scale and linear.input_scale.count > 1 for _, linear in source.projections()):
            yield "Input scales with several values are reduced to their maximum: the NPU has one per projection."
    if scheme.kv_caches == "fp8" and not plan.measures_kv:
        if any(1.0 in scales.kv_scales(source, index) for index in range(len(source.layers))):
            yield "KV scales of exactly 1.0 look like placeholders: `rbln-quant calibrate` measures real ones."
        elif source.producer.kv_before_rope():
            yield "K scales were measured before RoPE, but keys are cached after it: run `rbln-quant calibrate`."
        if any(tensor.count > len(x) for layer in source.layers for x, tensor in layer.kv):
            yield "KV scales with several values are reduced to their maximum: the NPU has one per layer."
    if plan.measures_kv and not plan.recipe.npu and scheme.weights != "fp8":
        yield "An fp8 KV cache needs a REBEL NPU. For ATOM, pass --kv-cache fp16."


def _dropped_notes(plan: "Plan") -> Iterator[str]:
    source, checkpoint = plan.source, plan.source.checkpoint
    if source.unused:
        yield f"Dropped, as the NPU has no use for them: {some(source.unused)}."
    if source.stray_biases:
        yield f"Dropped, as they are zero and not in the model: {some(bias.name for bias in source.stray_biases)}."
    if checkpoint.unindexed:
        yield f"Ignored, as the index does not name them: {some(checkpoint.unindexed)}."
    if "auto_map" in checkpoint.config:
        yield "auto_map is removed from config.json: transformers' own model code is used, never the checkpoint's."
    used = {CONFIG, INDEX, CARD, MANIFEST, EVALUATION, *SETTINGS_FILES, *checkpoint.companions, *checkpoint.shards}
    if left := [file for file in checkpoint.folder.files if file not in used and not file.startswith(".")]:
        yield f"Files not copied: {some(left, 6)}."
