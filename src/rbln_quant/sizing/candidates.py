"""`plan`: put each scheme on devices by the rules of `compile`, recommend one, and give its commands."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..declaration import as_flags
from ..errors import RblnQuantError
from ..families import Architecture
from ..formats.companions import has_tokenizer
from ..formats.producers.mxfp4 import Mxfp4
from ..options.commands import DEFAULT_LENGTH, PlanOptions
from ..options.groups import HubOptions
from ..output.manifest import target_of
from ..output.serving import NO_TOKENIZER, deployment_of, served_counts, written_contents
from ..quant.formats import NumberFormat
from ..reporting.usage import argument, command, serve_command
from ..results import DeviceMemory, Placement, SchemeCandidate, SizingResult
from ..sizes import format_size
from ..targets import DEFAULT_LAYOUT, DEFAULT_SDK, SDKS, Optimum, npu_named
from ..targets.compile_rules import resolve
from ..targets.graph import GraphOptions
from ..targets.memory import check_devices, device_notes, fits, largest_batch, memory, preferred_counts
from ..targets.npus import USUAL_DEVICE_COUNTS, npu_notes
from ..targets.scheme import QuantizationConfig
from .offers import Offer, as_published, offers
from .outline import ConfigOnlyModel


def _devices(placement: Placement) -> str:
    devices = "1 device" if placement["num_devices"] == 1 else f"{placement['num_devices']} devices"
    return devices if placement["replicas"] == 1 else f"{placement['replicas']} replicas of {devices}"


def _all_devices(placement: Placement) -> int:
    return placement["replicas"] * placement["num_devices"]


def _in_words(choice: SchemeCandidate) -> str:
    scheme = QuantizationConfig.from_dict(choice["quantization"])
    words = f"{scheme.weights} weights"
    if choice["layout"] != DEFAULT_LAYOUT:
        words += f" in the {choice['layout']} layout"
    if scheme.input_format:
        words += f" and {scheme.activations} activations"
    if scheme.quantizes_cache:
        words += f" with an {scheme.kv_caches} KV cache"
    return words


def _nothing_fits(candidates: list[SchemeCandidate], available: int, unbounded: SchemeCandidate | None) -> str:
    """`unbounded` is what would fit, were the devices not given."""
    nearest = min(candidates, key=lambda choice: choice["weights"] + choice["kv_cache"])
    ways = [f"{_devices(unbounded)} (leave --num-devices out)"] if unbounded else []
    is_native = nearest["layout"] != DEFAULT_LAYOUT
    budget = ", of which vllm-rbln keeps some back and may hold the cache up to four times" if is_native else ""
    if nearest["weights"] > available:
        ways += ["an NPU with more memory", "a smaller model"]
    else:
        ways.append("a shorter --max-seq-len")
    if nearest["max_batch_size"]:
        ways.append(f"--batch-size {nearest['max_batch_size']}")
    return (
        f"Nothing fits. On {_devices(nearest)}, even {_in_words(nearest)} need "
        f"{format_size(nearest['weights'] + nearest['kv_cache'])} of each one's {format_size(available)}{budget}. "
        f"Use {', or '.join(ways)}."
    )


def recommend(
    candidates: list[SchemeCandidate], unquantized: Placement | None, *, is_ready: bool, kept: NumberFormat | None
) -> tuple[SchemeCandidate, str]:
    """Of those that need the fewest devices, the first: `candidates` has the most accurate first.

    `kept` is the format of the source's experts, if they have four bits.
    """
    fitting = [choice for choice in candidates if choice["fits"]]
    best = min(fitting, key=lambda choice: (choice["num_devices"] not in USUAL_DEVICE_COUNTS, _all_devices(choice)))
    scheme, first = QuantizationConfig.from_dict(best["quantization"]), candidates[0]
    if is_ready:
        return best, f"It is ready as it is, with {_in_words(best)}, and it fits {_devices(best)}."

    sentences = [f"Use {_in_words(best)} on {_devices(best)}."]
    if best is first:
        sentences.append("No other scheme is expected to lose less accuracy, and none makes do with fewer devices.")
    else:
        needs = f"need {_devices(first)}" if first["fits"] else f"do not fit {_devices(first)}"
        sentences.append(
            f"Of the schemes that fit so few, it should lose the least accuracy; {_in_words(first)} lose less, "
            f"but {needs}."
        )
    if scheme.weight_format == kept:
        sentences.append("Its experts keep the source's codes.")
    elif scheme.weight_format.is_coarse:
        sentences.append(
            f"In the benchmarks four bits lose far more than 8 do, and fitting {scheme.weights} to text is slow."
        )
    if scheme.quantizes_cache:
        sentences.append("An fp8 cache harms some models much more than others.")
    if unquantized and unquantized["fits"] and _all_devices(unquantized) <= _all_devices(best):
        sentences.append(f"The float model fits {_devices(unquantized)} too, and loses nothing.")
    sentences.append("The order is that of benchmarks on a small model; `rbln-quant evaluate` measures this one.")
    return best, " ".join(sentences)


def _folder_for(outline: ConfigOnlyModel, label: str) -> str:
    """In the working folder, or beside the source if the working folder is inside that."""
    if outline.folder is None:
        return argument(f"{Path(outline.name).name}-{label}")
    source = outline.folder.resolve()
    parent = source.parent if Path.cwd().is_relative_to(source) else Path()
    return argument(parent / f"{source.name}-{label}")


def _label(offer: Offer) -> str:
    parts = [offer.scheme.weights]
    if offer.scheme.input_format:
        parts.append("a8")
    if offer.scheme.quantizes_cache:
        parts.append("kv8")
    if offer.target.layout != DEFAULT_LAYOUT:
        parts.append(offer.target.layout)
    return "-".join(parts)


def _serve(model: str, outline: ConfigOnlyModel, offer: Offer, graph: GraphOptions) -> list[str]:
    if not outline.lacks_weights and not has_tokenizer(outline.checkpoint.folder):
        return []
    return [serve_command(model, *offer.target.serving_flags(offer.contents, deployment_of(graph)))]


def commands_for(outline: ConfigOnlyModel, offer: Offer | None, graph: GraphOptions, hub: HubOptions) -> list[str]:
    """Without an offer, for the float model as it is."""
    model, which_model, commands = argument(outline.name), as_flags(hub.part(HubOptions).changed()), []
    compiled = _folder_for(outline, "rbln")
    if offer and offer.job:
        (preset, job), output = offer.job, _folder_for(outline, _label(offer))
        commands.append(command(preset.command, model, "-o", output, *as_flags(job.changed()), *which_model))
        model, which_model, compiled = output, [], f"{output}-rbln"
    if offer and offer.target.compiles_itself:
        return [*commands, *_serve(model, outline, offer, graph)]
    sizes = {name: getattr(graph, name) for name in ("npu", "max_seq_len", "batch_size", "num_devices")}
    flags = [*as_flags(sizes), *which_model]
    return [
        *commands,
        command("compile", model, *flags, "--dry-run"),
        command("compile", model, "-o", compiled, *flags),
    ]


TIGHT = 0.9  # of a device's memory


def _compiles_in_float(architecture: Architecture) -> bool:
    sdk = SDKS[DEFAULT_SDK]
    return not (sdk.unsupported_model(architecture) or sdk.unsupported_weights(architecture, None))


def _length(options: PlanOptions, architecture: Architecture) -> int:
    if options.max_seq_len:
        return options.max_seq_len
    if not _compiles_in_float(architecture):
        return min(DEFAULT_LENGTH, architecture.context)
    usual, _ = resolve(GraphOptions(npu=options.npu), architecture, scheme=None, sdk=SDKS[DEFAULT_SDK])
    return min(DEFAULT_LENGTH, usual.max_seq_len or DEFAULT_LENGTH)


def _arrangement(use_on: Mapping[int, DeviceMemory], batch_size: int) -> tuple[int, int]:
    """Devices and replicas, from the memory that one sequence takes on each count of devices.

    Past its KV heads, a model's cache is copied and not shared out, so replicas take a batch on fewer devices.
    """
    usual = [n for n in use_on if n in USUAL_DEVICE_COUNTS]
    for counts in (usual, use_on):
        replicas = {n: math.ceil(batch_size / largest_batch(use_on[n], 1)) for n in counts if fits(use_on[n])}
        if replicas:
            return min(replicas.items(), key=lambda each: (each[0] * each[1], each[1]))
    return max(usual, default=1), 1


def _place(outline: ConfigOnlyModel, offer: Offer | None, asked: GraphOptions, options: PlanOptions) -> Placement:
    """Without an offer, the float model as it is."""
    architecture = offer.contents.architecture if offer else outline.architecture
    scheme, target = (offer.scheme, offer.target) if offer else (None, SDKS[DEFAULT_SDK])
    counts = served_counts(asked, offer.contents, target) if offer else preferred_counts(architecture, target)
    if asked.num_devices:
        check_devices(asked.num_devices, architecture, target)
    use_on = {n: memory(replace(asked, num_devices=n, batch_size=1), architecture, scheme, target) for n in counts}
    batch_size = asked.batch_size or 1
    devices, replicas = (asked.num_devices, 1) if asked.num_devices else _arrangement(use_on, batch_size)
    graph = replace(asked, num_devices=devices, batch_size=math.ceil(batch_size / replicas))
    if offer and (reason := target.unsupported_deployment(offer.contents, deployment_of(graph))):
        raise RblnQuantError(f"With {target.name} it would not be served: {reason}.")
    if isinstance(target, Optimum):
        graph, _ = resolve(graph, architecture, scheme=scheme, sdk=target)
    use = memory(graph, architecture, scheme, target)
    notes = [*(offer.notes if offer else ()), *device_notes(devices, architecture)]
    free = use["available"] - use["weights"] - use["kv_cache"]
    if 0 <= free < (1 - TIGHT) * use["available"]:
        more = "more devices, " if any(n > devices for n in counts if n in USUAL_DEVICE_COUNTS) else ""
        notes.append(
            f"The fit is tight: {format_size(free)} of each device is left for the compiler's buffers. "
            f"If that is too little, use {more}a smaller batch or a shorter length."
        )
    if replicas > 1:
        notes.append(
            f"Several copies of the model hold this batch on the fewest devices. Run {replicas}, each on "
            f"{devices} of the devices with "
            f"{graph.batch_size} of the sequences, and share out the requests. The commands are for one."
        )
    return Placement(
        replicas=replicas,
        num_devices=devices,
        fits=fits(use),
        weights=use["weights"],
        kv_cache=use["kv_cache"],
        max_batch_size=largest_batch(use, graph.batch_size or 1),
        commands=commands_for(outline, offer, graph, options),
        notes=notes,
    )


def _offers(outline: ConfigOnlyModel, npu: str) -> tuple[list[Offer], list[str]]:
    if not outline.manifest and isinstance(outline.producer, Mxfp4):
        return as_published(outline, npu)
    if not outline.manifest or not outline.manifest["quantization"]:
        return offers(outline, npu)
    contents, target = written_contents(outline.manifest, outline.architecture), target_of(outline.manifest)
    target.check_model(outline.architecture, npu)
    if reason := target.unsupported_on_npu(contents):
        return [], [f"{outline.name} runs only in transformers or on a GPU: {reason}."]
    return [Offer(contents=contents, target=target, notes=tuple(target.notes(contents)))], []


def _notes(outline: ConfigOnlyModel, options: PlanOptions, length: int) -> list[str]:
    notes, context = list(map(str, npu_notes(options.npu))), outline.architecture.context
    if length < context and not options.max_seq_len:
        notes.append(f"This is for {length} of the model's {context} positions; --max-seq-len sets it.")
    if length > context:
        notes.append(f"--max-seq-len {length} is beyond the {context} positions that the model was made for.")
    if outline.lacks_weights:
        notes.append(f"No weights are beside this config. In the commands, replace {outline.name} with the model.")
    elif not has_tokenizer(outline.checkpoint.folder):
        notes.append(f"{outline.name} cannot be served as it is: {NO_TOKENIZER}.")
    if outline.quantized and not outline.manifest and not isinstance(outline.producer, Mxfp4):
        notes.append(
            f"The source is already quantized ({outline.producer.name}), and no scheme undoes that loss. "
            "`rbln-quant inspect` reads its headers, and says which of its codes and scales can be kept as they are."
        )
    return notes


def choose(outline: ConfigOnlyModel, options: PlanOptions) -> SizingResult:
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
            candidates.append(
                SchemeCandidate(quantization=offer.scheme.to_dict(), layout=offer.target.layout, **placement)
            )
    if not candidates:
        raise RblnQuantError(broken_rules[0])

    compiles_in_float = _compiles_in_float(architecture) and not (outline.quantized or architecture.relabelling)
    unquantized = _place(outline, None, graph, options) if compiles_in_float else None
    available = npu_named(options.npu).memory
    if any(choice["fits"] for choice in candidates):
        is_ready = all(offer.job is None for offer in offered)
        recommended, reason = recommend(candidates, unquantized, is_ready=is_ready, kept=outline.experts_format)
    else:
        unbounded = choose(outline, replace(options, num_devices=None))["recommended"] if options.num_devices else None
        recommended, reason = None, _nothing_fits(candidates, available, unbounded)
    notes = _notes(outline, options, length) + (recommended["notes"] if recommended else [])
    return SizingResult(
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
