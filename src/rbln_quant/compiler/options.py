"""Compile options: valid defaults, every rule that the SDK or the NPU imposes, and the memory that results."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from ..errors import RblnQuantError, UsageError, check_choice, check_count
from ..families import Architecture
from ..recipe import as_flags, flag
from ..scheme import BITS, QuantizationConfig
from ..sizes import format_size
from ..target import CHUNK_MULTIPLE, MASKED_FAMILIES, AttentionLimits, Sdk, check_npu, npu_named

EAGER, FLASH = "eager", "flash_attn"
_ANY_MODEL = ("npu", "batch_size", "num_devices", "use_attention_mask")


@dataclass(frozen=True)
class Options:
    """Named as in optimum-rbln 0.12. None asks for a default."""

    npu: str
    max_seq_len: int | None = None
    batch_size: int | None = None
    num_devices: int | None = None
    attn_impl: str | None = None
    kvcache_partition_len: int | None = None
    kvcache_block_size: int | None = None
    prefill_chunk_size: int | None = None
    use_attention_mask: bool = False

    def __post_init__(self) -> None:
        npu_named(self.npu)
        check_choice("--attn-impl", self.attn_impl, (EAGER, FLASH))
        for name, value in asdict(self).items():
            if name.endswith(("_len", "_size", "_devices")):
                check_count(flag(name), value)
        if not isinstance(self.use_attention_mask, bool):
            raise UsageError(f"use_attention_mask must be true or false, not {self.use_attention_mask!r}.")

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value}

    def flags(self) -> list[str]:
        """Those besides --npu, as they are typed."""
        return as_flags({name: value for name, value in self.given().items() if name != "npu"})

    def for_sdk(self, sdk: Sdk, scheme: QuantizationConfig | None, model_type: object) -> dict[str, Any]:
        """The `rbln_config` dict."""
        options = {sdk.device_option if name == "num_devices" else name: value for name, value in self.given().items()}
        options |= sdk.family_options(model_type, self.prefill_chunk_size)
        return ({"quantization": scheme.to_dict()} if scheme else {}) | options | {"create_runtimes": False}


def check_passed_on(options: Options, model_type: object) -> None:
    """For a float model of a family whose wiring is not known here."""
    if unknown := [flag(name) for name in options.given() if name not in (*_ANY_MODEL, "max_seq_len")]:
        raise RblnQuantError(
            f"{unknown[0]} cannot be checked for a {model_type} model: drop it, or call the SDK yourself."
        )


def memory(options: Options, architecture: Architecture, scheme: QuantizationConfig | None) -> dict[str, int]:
    """Bytes on each device, with floats at 16 bits and without the compiler's own buffers."""
    devices, layers = options.num_devices or 1, range(architecture.layers)
    values = sum(math.prod(shape) for index in layers for shape in architecture.projections(index).values())
    weights = (
        values * BITS[scheme.weights if scheme else "fp16"] // 8 + 4 * architecture.vocabulary * architecture.hidden
    )
    positions = sum(window or options.max_seq_len or 0 for window in architecture.windows) * (options.batch_size or 1)
    per_position = 2 * math.ceil(architecture.kv_heads / devices) * architecture.head_dim
    return {
        "weights": weights // devices,
        "kv_cache": positions * per_position * BITS[scheme.kv_caches if scheme else "fp16"] // 8,
        "available": npu_named(options.npu).memory,
    }


def _fits(use: dict[str, int]) -> bool:
    return use["weights"] + use["kv_cache"] <= use["available"]


def resolve(
    asked: Options, architecture: Architecture, scheme: QuantizationConfig | None, sdk: Sdk
) -> tuple[Options, list[str]]:
    """Options with every default filled in and every rule checked, and notes on them."""
    limits = sdk.limits(npu_named(asked.npu))
    _check_model(asked, architecture, scheme, sdk)
    options = _with_defaults(asked, architecture, scheme, limits)
    _check_lengths(options, architecture, limits)

    notes, length, use = [], options.max_seq_len or 0, memory(options, architecture, scheme)
    if length < architecture.context and not asked.max_seq_len:
        notes.append(f"max_seq_len is {length} of the model's {architecture.context} positions; --max-seq-len sets it.")
    if length > architecture.context:
        notes.append(
            f"max_seq_len {length} is beyond the {architecture.context} positions that the model was made for."
        )
    if not _fits(use):
        notes.append(
            f"Weights and cache need {format_size(use['weights'] + use['kv_cache'])} on each device, which has "
            f"{format_size(use['available'])}. Expect a failure: raise --num-devices, or lower --max-seq-len."
        )
    return options, notes


def _check_model(options: Options, architecture: Architecture, scheme: QuantizationConfig | None, sdk: Sdk) -> None:
    if architecture.model_type in sdk.missing_families:
        raise RblnQuantError(f"SDK {sdk.name} has no {architecture.model_type} class: use optimum-rbln 0.12.")
    if scheme:
        check_npu(options.npu, scheme)
        if objection := sdk.objection(scheme):
            raise RblnQuantError(objection)
        if scheme.kv_caches == "fp8" and any(architecture.windows):
            raise RblnQuantError("The SDK has no fp8 KV cache for a sliding window: convert with --kv-cache fp16.")
    heads, kv_heads = architecture.heads, architecture.kv_heads
    valid = [n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]
    if (options.num_devices or 1) not in valid:
        raise RblnQuantError(
            f"--num-devices {options.num_devices} cannot share out {heads} heads and {kv_heads} KV heads evenly. "
            f"Use {', '.join(map(str, valid))}."
        )
    if options.use_attention_mask and all(architecture.windows):
        raise RblnQuantError("The SDK refuses an attention mask when every layer slides: drop --use-attention-mask.")


def _largest_divisor(number: int, at_most: int, step: int) -> int | None:
    return next((n for n in range(at_most // step * step, 0, -step) if number % n == 0), None)


def _with_defaults(
    asked: Options, architecture: Architecture, scheme: QuantizationConfig | None, limits: AttentionLimits
) -> Options:
    partition, length = asked.kvcache_partition_len, asked.max_seq_len
    flash = asked.attn_impl == FLASH or (not asked.attn_impl and bool(partition or (length or 0) > limits.eager_length))
    if flash:
        partition = partition or asked.kvcache_block_size
    elif not length:
        length = asked.kvcache_block_size
    if not length:
        step = (partition or limits.partitions[0]) if flash else asked.prefill_chunk_size or CHUNK_MULTIPLE
        shortest, length = step * (1 + flash), min(architecture.context, limits.eager_length)
        while length > 4096 and not _fits(memory(replace(asked, max_seq_len=length), architecture, scheme)):
            length //= 2
        length = max(shortest, length // step * step)
    if flash and not partition:
        most = min(limits.default_partition, length // 2)
        partition = max(limits.partitions[0], _largest_divisor(length, most, CHUNK_MULTIPLE) or 0)
    usual = MASKED_FAMILIES.get(architecture.model_type, limits.default_chunk)
    return replace(
        asked,
        max_seq_len=length,
        batch_size=asked.batch_size or 1,
        num_devices=asked.num_devices or 1,
        attn_impl=FLASH if flash else EAGER,
        kvcache_partition_len=partition,
        kvcache_block_size=asked.kvcache_block_size or (partition if flash else length),
        prefill_chunk_size=asked.prefill_chunk_size
        or _largest_divisor(length, usual, CHUNK_MULTIPLE)
        or CHUNK_MULTIPLE,
    )


def _check_lengths(options: Options, architecture: Architecture, limits: AttentionLimits) -> None:
    length, chunk, partition = options.max_seq_len or 0, options.prefill_chunk_size or 0, options.kvcache_partition_len
    flash, (least, most) = options.attn_impl == FLASH, limits.partitions
    window = max(window or 0 for window in architecture.windows)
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
