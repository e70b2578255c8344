"""`plan`: put each scheme that the planner accepts on devices, by the rules and the arithmetic of `compile`."""

from dataclasses import replace

from ..errors import RblnQuantError
from ..families import Architecture
from ..formats.companions import has_tokenizer
from ..formats.manifest import target_of
from ..formats.outline import Outline
from ..options.choosing import DEFAULT_LENGTH, PlanOptions
from ..options.groups import GraphOptions
from ..planning.offers import Offer, offers
from ..results import Choice, Choices, Placement
from ..sizes import format_size
from ..sizing.memory import check_devices, device_notes, fewest_devices, fits, largest_batch, memory, preferred_counts
from ..sizing.serving import NO_TOKENIZER, deployment_of, served_counts, written_contents
from ..targets import DEFAULT_SDK, SDKS, Optimum, npu_named
from ..targets.npus import USUAL_DEVICE_COUNTS, npu_notes
from .plan_commands import commands_for
from .recommendation import recommend
from .rules import resolve

TIGHT = 0.9  # of a device's memory


def _length(options: PlanOptions, architecture: Architecture) -> int:
    if options.max_seq_len:
        return options.max_seq_len
    usual, _ = resolve(GraphOptions(npu=options.npu), architecture, scheme=None, sdk=SDKS[DEFAULT_SDK])
    return min(DEFAULT_LENGTH, usual.max_seq_len or DEFAULT_LENGTH)


def _place(outline: Outline, offer: Offer | None, asked: GraphOptions, options: PlanOptions) -> Placement:
    """Without an offer, the float model as it is."""
    architecture = offer.contents.architecture if offer else outline.architecture
    scheme, target = (offer.scheme, offer.target) if offer else (None, SDKS[DEFAULT_SDK])
    counts = served_counts(asked, offer.contents, target) if offer else preferred_counts(architecture, target)
    most = max((n for n in counts if n in USUAL_DEVICE_COUNTS), default=1)
    devices = asked.num_devices or fewest_devices(asked, architecture, scheme, target, among=counts) or most
    check_devices(devices, architecture, target)
    graph = replace(asked, num_devices=devices)
    if offer and (obstacle := target.deployment_obstacle(offer.contents, deployment_of(graph))):
        raise RblnQuantError(f"With {target.name} it would not be served: {obstacle}.")
    if isinstance(target, Optimum):
        graph, _ = resolve(graph, architecture, scheme=scheme, sdk=target)
    use = memory(graph, architecture, scheme, target)
    notes = [*(offer.notes if offer else ()), *device_notes(devices, architecture)]
    free = use["available"] - use["weights"] - use["kv_cache"]
    if 0 <= free < (1 - TIGHT) * use["available"]:
        notes.append(
            f"The fit is tight: {format_size(free)} of each device is left for the compiler's buffers. "
            "If that is too little, use more devices, a smaller batch or a shorter length."
        )
    return Placement(
        num_devices=devices,
        fits=fits(use),
        weights=use["weights"],
        kv_cache=use["kv_cache"],
        max_batch_size=largest_batch(use, graph.batch_size or 1),
        commands=commands_for(outline, offer, graph, options),
        notes=notes,
    )


def _offers(outline: Outline, npu: str) -> tuple[list[Offer], list[str]]:
    if not outline.manifest or not outline.manifest["quantization"]:
        return offers(outline, npu)
    contents, target = written_contents(outline.manifest, outline.architecture), target_of(outline.manifest)
    target.check_model(outline.architecture, npu)
    if obstacle := target.npu_obstacle(contents):
        return [], [f"{outline.name} runs only in transformers or on a GPU: {obstacle}."]
    return [Offer(contents=contents, target=target, notes=tuple(target.notes(contents)))], []


def _notes(outline: Outline, options: PlanOptions, length: int) -> list[str]:
    notes, context = list(map(str, npu_notes(options.npu))), outline.architecture.context
    if length < context and not options.max_seq_len:
        notes.append(f"This is for {length} of the model's {context} positions; --max-seq-len sets it.")
    if length > context:
        notes.append(f"--max-seq-len {length} is beyond the {context} positions that the model was made for.")
    if outline.lacks_weights:
        notes.append(f"No weights are beside this config. In the commands, replace {outline.name} with the model.")
    elif not has_tokenizer(outline.checkpoint.folder):
        notes.append(f"{outline.name} cannot be served as it is: {NO_TOKENIZER}.")
    if outline.quantized and not outline.manifest:
        notes.append(
            f"The source is already quantized ({outline.producer.name}), and no scheme undoes that loss. "
            "`rbln-quant inspect` reads its headers, and says which of its codes and scales can be kept as they are."
        )
    return notes


def choose(outline: Outline, options: PlanOptions) -> Choices:
    architecture, candidates = outline.architecture, []
    offered, refusals = _offers(outline, options.npu)
    if not offered:
        raise RblnQuantError(" ".join(refusals[:2]))
    length, batch_size = _length(options, architecture), options.batch_size or 1
    graph = replace(options.part(GraphOptions), max_seq_len=length, batch_size=batch_size)
    broken_rules = []
    for offer in offered:
        try:
            placement = _place(outline, offer, graph, options)
        except RblnQuantError as error:
            broken_rules.append(str(error))
        else:
            candidates.append(Choice(quantization=offer.scheme.to_dict(), layout=offer.target.layout, **placement))
    if not candidates:
        raise RblnQuantError(broken_rules[0])

    compiles_in_float = not (outline.quantized or architecture.relabelling)
    unquantized = _place(outline, None, graph, options) if compiles_in_float else None
    available = npu_named(options.npu).memory
    recommended, reason = recommend(candidates, unquantized, available=available, is_ready=bool(outline.manifest))
    notes = _notes(outline, options, length) + (recommended["notes"] if recommended else [])
    return Choices(
        source=outline.name,
        revision=outline.checkpoint.folder.revision,
        architecture=architecture.class_name,
        npu=options.npu,
        max_seq_len=length,
        batch_size=batch_size,
        available=available,
        candidates=candidates,
        unquantized=unquantized,
        not_offered=list(dict.fromkeys(refusals + broken_rules)),
        recommended=recommended,
        reason=reason,
        notes=[*notes, "The compiler's own buffers are not counted, and no figure has been checked on an NPU."],
    )
