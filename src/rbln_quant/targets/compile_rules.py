"""Compile options: valid defaults, every rule that the SDK or the NPU imposes, and the memory that results."""

from dataclasses import replace

from ..declaration import flag
from ..errors import RblnQuantError
from ..families import Architecture
from ..results import DeviceMemory, Settings
from ..sizes import format_size
from . import Optimum, Route, check_npu, npu_named
from .graph import EAGER, FLASH, GraphOptions
from .memory import check_devices, device_notes, fewest_devices, fits, largest_batch, memory
from .npus import CHUNK_MULTIPLE, AttentionLimits
from .scheme import QuantizationConfig

_ANY_MODEL = ("npu", "batch_size", "num_devices", "use_attention_mask", "max_seq_len")


def rbln_config(
    graph: GraphOptions, sdk: Optimum, *, scheme: QuantizationConfig | None, architecture: Architecture | None
) -> Settings:
    """`architecture` is None for a model that is passed on unchecked."""
    decoder: Settings = {}
    if scheme and not scheme.weight_format.for_experts:  # the class reads those unasked
        decoder["quantization"] = scheme.to_dict()
    for name, value in replace(graph, max_image_tokens=None).changed().items():
        decoder[sdk.device_option if name == "num_devices" else name] = value
    if architecture is None:
        return decoder | {"create_runtimes": False}
    route = sdk.route(architecture)
    settings = decoder | route.decoder_options(graph.prefill_chunk_size or 0)
    if route.decoder_key:
        settings = {"npu": settings.pop("npu"), route.decoder_key: settings}
    return settings | route.tower_options(architecture, graph.max_image_tokens or 0) | {"create_runtimes": False}


def check_passed_on(options: GraphOptions, model_type: object) -> None:
    """For a float model of a family whose wiring is not known here."""
    if unknown := [flag(name) for name in options.changed() if name not in _ANY_MODEL]:
        raise RblnQuantError(
            f"{unknown[0]} cannot be checked for a {model_type} model: drop it, or call the SDK yourself."
        )


def resolve(
    asked: GraphOptions, architecture: Architecture, *, scheme: QuantizationConfig | None, sdk: Optimum
) -> tuple[GraphOptions, list[str]]:
    """Options with every default filled in and every rule checked, and notes on them."""
    limits = sdk.limits(npu_named(asked.npu))
    _check_model(asked, architecture, scheme=scheme, sdk=sdk)
    options = _with_defaults(asked, architecture, scheme=scheme, sdk=sdk)
    _check_route(options, architecture, sdk.route(architecture))
    _check_lengths(options, architecture, limits)

    notes, length, use = [], options.max_seq_len or 0, memory(options, architecture, scheme)
    if length < architecture.context and not asked.max_seq_len:
        notes.append(f"max_seq_len is {length} of the model's {architecture.context} positions; --max-seq-len sets it.")
    if length > architecture.context:
        notes.append(
            f"max_seq_len {length} is beyond the {architecture.context} positions that the model was made for."
        )
    if architecture.unscaled_context < min(length, architecture.context):
        notes.append(
            f"Beyond --max-seq-len {architecture.unscaled_context}, the SDK takes this RoPE's long factors for every "
            "sequence, so short ones get other logits than in transformers."
        )
    if sdk.route(architecture).prefills_at_once and (options.prefill_chunk_size or 0) < length:
        notes.append(f"This model takes a prompt in one chunk, so of at most {options.prefill_chunk_size} tokens.")
    if options.max_image_tokens and not asked.max_image_tokens:
        notes.append(
            f"The tower is compiled for images of {options.max_image_tokens} tokens; --max-image-tokens sets it."
        )
    notes += device_notes(options.num_devices or 1, architecture)
    if not fits(use):
        helps = fewest_devices(options, architecture, scheme) is not None
        notes.append(_too_large(use, options, more_devices_help=helps))
    return options, notes


def _too_large(use: DeviceMemory, graph: GraphOptions, *, more_devices_help: bool) -> str:
    first = "Raise --num-devices" if more_devices_help else "No number of devices holds it. Run `rbln-quant plan`"
    way_out = f"{first}, or lower --max-seq-len."
    if use["weights"] > use["available"]:
        way_out = f"{first}, or quantize to fewer bits."
    elif most := largest_batch(use, graph.batch_size or 1):
        way_out = f"{first}, lower --max-seq-len, or lower --batch-size to {most}."
        if graph.attn_impl == FLASH:
            way_out += " As it is, the compiler would shrink the cache, and not every sequence could reach its length."
    return (
        f"{format_size(use['weights'])} of weights and {format_size(use['kv_cache'])} of KV cache do not fit a device, "
        f"which has {format_size(use['available'])}. {way_out}"
    )


def check_fits(graph: GraphOptions, architecture: Architecture, scheme: QuantizationConfig | None) -> None:
    use = memory(graph, architecture, scheme)
    if not fits(use):
        helps = fewest_devices(graph, architecture, scheme) is not None
        raise RblnQuantError(_too_large(use, graph, more_devices_help=helps))


def check_weights_fit(graph: GraphOptions, values: int) -> None:
    """For a float model of which only the number of values is known."""
    weights, available = 2 * values // (graph.num_devices or 1), npu_named(graph.npu).memory
    if weights > available:
        raise RblnQuantError(
            f"{format_size(weights)} of weights, at 16 bits, do not fit a device, which has {format_size(available)}. "
            "Raise --num-devices."
        )


def _check_model(
    options: GraphOptions, architecture: Architecture, *, scheme: QuantizationConfig | None, sdk: Optimum
) -> None:
    sdk.check_model(architecture, options.npu)
    if reason := sdk.unsupported_weights(architecture, scheme.weight_format if scheme else None):
        raise RblnQuantError(reason)
    if scheme:
        check_npu(options.npu, scheme)
        if reason := sdk.unsupported_scheme(scheme):
            raise RblnQuantError(reason)
        if scheme.quantizes_cache and (reason := sdk.unsupported_cache(architecture, scheme.weights)):
            raise RblnQuantError(f"An fp8 KV cache is not possible: {reason}. Convert with --kv-cache fp16.")
    check_devices(options.num_devices or 1, architecture, sdk)
    if options.use_attention_mask and all(architecture.windows):
        raise RblnQuantError("The SDK refuses an attention mask when every layer slides: drop --use-attention-mask.")


def _largest_divisor(number: int, at_most: int, step: int) -> int | None:
    return next((n for n in range(at_most // step * step, 0, -step) if number % n == 0), None)


def _with_defaults(
    asked: GraphOptions, architecture: Architecture, *, scheme: QuantizationConfig | None, sdk: Optimum
) -> GraphOptions:
    npu = npu_named(asked.npu)
    limits, route = sdk.limits(npu), sdk.route(architecture)
    chunk = asked.prefill_chunk_size or (route.only_chunk(architecture) if route.only_chunk else None)
    partition, length = asked.kvcache_partition_len, asked.max_seq_len
    needs_flash = bool(partition or route.eager_fault or (length or 0) > limits.eager_length)
    flash = asked.attn_impl == FLASH or (not asked.attn_impl and needs_flash)
    if flash:
        partition = partition or asked.kvcache_block_size
    elif not length:
        length = asked.kvcache_block_size
    if not length:
        step = (partition or limits.partitions[0]) if flash else chunk or CHUNK_MULTIPLE
        shortest = 2 * step if flash else step
        length = min(architecture.unscaled_context, limits.eager_length)
        if route.prefills_at_once:
            length = min([length, *filter(None, architecture.windows)])
        while length > 4096 and not fits(memory(replace(asked, max_seq_len=length), architecture, scheme)):
            length //= 2
        length = max(shortest, length // step * step)
    if flash and not partition:
        most = min(limits.default_partition, length // 2)
        partition = max(limits.partitions[0], _largest_divisor(length, most, CHUNK_MULTIPLE) or 0)
    usual = length if route.prefills_at_once else route.usual_chunk or limits.default_chunk
    image_tokens = min(route.image_tokens(architecture), length) if route.image_tokens else None
    return replace(
        asked,
        max_seq_len=length,
        batch_size=asked.batch_size or 1,
        num_devices=asked.num_devices or 1,
        attn_impl=FLASH if flash else EAGER,
        kvcache_partition_len=partition,
        kvcache_block_size=asked.kvcache_block_size or (partition if flash else length),
        prefill_chunk_size=chunk or _largest_divisor(length, usual, CHUNK_MULTIPLE) or CHUNK_MULTIPLE,
        max_image_tokens=asked.max_image_tokens or image_tokens,
    )


def _check_route(options: GraphOptions, architecture: Architecture, route: Route) -> None:
    name, length = architecture.class_name, options.max_seq_len or 0
    if options.max_image_tokens and not route.image_tokens:
        raise RblnQuantError(f"{name} has no tower whose size can be chosen: drop --max-image-tokens.")
    if (options.max_image_tokens or 0) > length:
        raise RblnQuantError(f"--max-image-tokens {options.max_image_tokens} is above --max-seq-len, {length}.")
    if options.use_attention_mask and not route.takes_mask:
        raise RblnQuantError(f"The SDK refuses an attention mask for {name}: drop --use-attention-mask.")
    if route.eager_fault and options.attn_impl != FLASH:
        raise RblnQuantError(f"The SDK gets long prompts of {name} wrong, as {route.eager_fault}: drop --attn-impl.")
    if route.only_chunk and options.prefill_chunk_size != route.only_chunk(architecture):
        raise RblnQuantError(
            f"The SDK prefills {name} in chunks of one image, {route.only_chunk(architecture)} tokens: "
            "drop --prefill-chunk-size."
        )
    window = min(filter(None, architecture.windows), default=length)
    if route.prefills_at_once and length > window:
        raise RblnQuantError(f"The SDK ignores the sliding window of {name}: keep --max-seq-len within its {window}.")


def _check_lengths(options: GraphOptions, architecture: Architecture, limits: AttentionLimits) -> None:
    length, chunk, partition = options.max_seq_len or 0, options.prefill_chunk_size or 0, options.kvcache_partition_len
    flash, (least, most) = options.attn_impl == FLASH, limits.partitions
    window = max(window or 0 for window in architecture.windows)
    if length > architecture.context and architecture.scales_far_queries:
        raise RblnQuantError(
            f"Beyond {architecture.context} positions this model scales its queries, and no RBLN runtime does, so it "
            "would be another model there. Lower --max-seq-len."
        )
    if chunk % CHUNK_MULTIPLE:
        raise RblnQuantError(f"--prefill-chunk-size {chunk} must be a multiple of {CHUNK_MULTIPLE}.")
    if length % chunk:
        raise RblnQuantError(
            f"--max-seq-len {length} must be a multiple of the prefill chunk, {chunk}, or it overruns the cache."
        )
    if partition and not flash:
        raise RblnQuantError("--kvcache-partition-len is for flash attention: drop it, or use --attn-impl flash_attn.")
    if not flash and length > limits.eager_length:
        raise RblnQuantError(
            f"--max-seq-len {length} is above the {limits.eager_length} of eager attention on {options.npu}: "
            "lower it, or use --attn-impl flash_attn."
        )
    if partition and not least <= partition <= most:
        raise RblnQuantError(f"--kvcache-partition-len {partition} must be from {least} to {most} on {options.npu}.")
    if partition and (length % partition or length < 2 * partition):
        raise RblnQuantError(
            f"With flash attention, --max-seq-len {length} must be a multiple of the partition, {partition}, "
            "and at least twice it."
        )
    if options.kvcache_block_size != (partition or length):
        raise RblnQuantError(
            f"--kvcache-block-size {options.kvcache_block_size} must equal the "
            f"{'partition' if flash else 'sequence'} length, {partition or length}."
        )
    if window and window + chunk > limits.window_and_chunk:
        raise RblnQuantError(
            f"The sliding window, {window}, plus the prefill chunk, {chunk}, is above the {limits.window_and_chunk} "
            f"that {options.npu} takes. Lower --prefill-chunk-size, or the model's sliding_window."
        )
