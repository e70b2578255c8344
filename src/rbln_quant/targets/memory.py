"""The memory that a model takes on each device, and the counts of devices that can share it."""

import math
from dataclasses import replace

from ..errors import RblnQuantError
from ..families import Architecture, Role
from ..families.towers import TowerConfig
from ..results import DeviceMemory
from . import DEFAULT_SDK, SDKS, Target, npu_named
from .graph import GraphOptions
from .npus import USUAL_DEVICE_COUNTS
from .scheme import QuantizationConfig

_SDK = SDKS[DEFAULT_SDK]


def _copied_bytes(architecture: Architecture, *, quantized: bool) -> int:
    """Of the linears into a latent space, which every device holds whole."""
    linears = [
        block.linears[name]
        for block in architecture.blocks[: architecture.layers]
        if block.attention_branch
        for name in block.attention_branch.feeds[0].readers
    ]
    latent = (linear for linear in linears if linear.role == Role.LATENT)
    return sum(math.prod(linear.shape) * (1 if quantized and not linear.in_float else 2) for linear in latent)


def memory(
    options: GraphOptions, architecture: Architecture, scheme: QuantizationConfig | None, target: Target = _SDK
) -> DeviceMemory:
    """Bytes on the first device, which holds any tower, with floats at 16 bits and without the compiler's buffers."""
    devices = options.num_devices or 1
    tables = 1 if architecture.headless else 2
    in_float = tables * architecture.vocabulary * architecture.hidden
    in_float += architecture.spec.extra_values(architecture.config)
    weights = target.layer_bytes(architecture, scheme.weight_format if scheme else None) + 2 * in_float
    weights += (devices - 1) * _copied_bytes(architecture, quantized=scheme is not None)
    tower = 2 * TowerConfig(architecture).weights if architecture.sees_images else 0
    cached = 0
    for attention in architecture.attentions:
        positions = attention.window or options.max_seq_len or 0
        cached += positions * attention.cached_values(devices)
    state = 2 * sum(block.state for block in architecture.blocks) // devices
    per_sequence = cached * (scheme.cache_format.bits if scheme and scheme.cache_format else 16) // 8 + state
    weights, total = weights // devices + tower, npu_named(options.npu).memory
    return DeviceMemory(
        weights=weights,
        kv_cache=per_sequence * (options.batch_size or 1),
        available=target.usable_memory(architecture, total=total, weights=weights, devices=devices),
    )


def fits(use: DeviceMemory) -> bool:
    return use["weights"] + use["kv_cache"] <= use["available"]


def largest_batch(use: DeviceMemory, batch_size: int) -> int:
    """`use` is for `batch_size` sequences."""
    return max(0, use["available"] - use["weights"]) * batch_size // max(1, use["kv_cache"])


def device_counts(architecture: Architecture) -> list[int]:
    """Those that share out the heads evenly."""
    heads, kv_heads = architecture.config.heads, architecture.config.kv_heads
    return [n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]


def _uneven_counts(architecture: Architecture) -> list[int]:
    """Those that suit only the KV heads. The vendor's model zoo puts 40 heads and 8 KV heads on 16 devices."""
    heads, kv_heads = architecture.config.heads, architecture.config.kv_heads
    return [n for n in USUAL_DEVICE_COUNTS if n < heads and heads % n and n % kv_heads == 0]


def preferred_counts(architecture: Architecture, target: Target = _SDK) -> list[int]:
    """Every count that may be used: first those that the vendor itself uses, and each group in rising order."""
    counts = device_counts(architecture) + (_uneven_counts(architecture) if target.pads_heads else [])
    return sorted(counts, key=lambda n: (n not in USUAL_DEVICE_COUNTS, n))


def fewest_devices(
    graph: GraphOptions,
    architecture: Architecture,
    scheme: QuantizationConfig | None,
    target: Target = _SDK,
    *,
    among: list[int] | None = None,
) -> int | None:
    """That hold the weights, and the cache for the graph's length and batch size."""
    counts = preferred_counts(architecture, target) if among is None else among
    return next((n for n in counts if fits(memory(replace(graph, num_devices=n), architecture, scheme, target))), None)


def check_devices(devices: int, architecture: Architecture, target: Target) -> None:
    valid, config = sorted(preferred_counts(architecture, target)), architecture.config
    if devices not in valid:
        raise RblnQuantError(
            f"--num-devices {devices} cannot share out {config.heads} heads and {config.kv_heads} KV heads evenly. "
            f"Use {', '.join(map(str, valid))}."
        )


def device_notes(devices: int, architecture: Architecture) -> list[str]:
    if devices in _uneven_counts(architecture):
        return [
            f"{devices} devices do not divide the {architecture.config.heads} heads. The vendor's own examples do "
            "the same, but what that costs in memory is not known."
        ]
    if devices not in USUAL_DEVICE_COUNTS:
        usual = ", ".join(map(str, USUAL_DEVICE_COUNTS))
        return [f"The vendor's own examples use only {usual} devices, so the compiler may not take {devices}."]
    return []
