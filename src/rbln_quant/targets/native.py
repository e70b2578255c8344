"""Which models and sizes vllm-rbln 0.12.0 computes rightly on its native path. tests/server holds each line to it."""

import math
from dataclasses import dataclass

from ..families import Architecture, BlockSpec, Role
from ..families.config import DecoderConfig, rope_settings
from ..families.spec import LinearSpec
from ..quant.formats import MXFP4, Grid, NumberFormat
from .base import Contents
from .npus import CHUNK_MULTIPLE, REBEL

_HEAD_SIZES = (32, 64, 80, 96, 128, 160, 192, 224, 256)
_LATENT_SIZE = 576
_AXK2_HEADS = (128, 192)  # values and keys
_DENSE: tuple[str, ...] = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma",
    "gemma2",
    "gemma3_text",
    "phi",
    "opt",
    "granite",
    "seed_oss",
)
_DENSE += ("exaone4", "glm4")
# vllm-rbln patches each one's block, to hand its router to the NPU's kernel.
_MIXTURES = ("qwen2_moe", "qwen3_moe", "minimax_m2", "gpt_oss", "deepseek_v2", "deepseek_v3", "deepseek_v32", "axk2")
_WITHOUT_HEAD_DIM = ("qwen2", "qwen2_moe", "phi", "opt")  # vLLM's classes divide the hidden size by the heads
_WITH_MIXED_WINDOWS = ("mistral", "gemma2", "gemma3_text", "exaone4", "gpt_oss")
_WITH_WINDOWS = (*_WITH_MIXED_WINDOWS, "qwen2", "qwen3", "qwen3_moe")
_NEEDED_FOR = {
    "gemma4_text": "Gemma 4, whose full layers have heads of 512",
    "qwen3_5_text": "Qwen3.5's linear attention",
}


def has_own_class(architecture: Architecture) -> bool:
    """Of the relabelled families.

    vLLM's ERNIE gets wrong logits from vllm-rbln's RoPE, its EXAONE needs the checkpoint's code, and it has no
    Ministral. Its Seed-OSS has biases on the queries, keys and values alone, whatever the config says.
    """
    if architecture.source_type == "seed_oss" and architecture.relabelling:
        config = DecoderConfig(architecture.source_config, architecture.relabelling.defaults)
        return bool(config.get("attention_bias")) and not (config.get("attention_out_bias") or config.get("mlp_bias"))
    return architecture.source_type in ("granite", "phi3")


def unsupported_family(architecture: Architecture) -> str | None:
    family = architecture.model_type
    if architecture.sees_images:
        return "vllm-rbln 0.12.0 has no image encoder on its native path"
    if architecture.headless:
        return "vllm-rbln 0.12.0 is not known to pool embeddings on its native path"
    if architecture.has_experts and family not in _MIXTURES:
        return f"vllm-rbln 0.12.0 has no native path for the experts of {architecture.class_name}"
    if family not in (*_DENSE, *_MIXTURES):
        return f"vllm-rbln 0.12.0 has no native path for {_NEEDED_FOR.get(family, architecture.class_name)}"
    return None


def _ignored_setting(architecture: Architecture) -> str | None:
    family, config, windows = architecture.model_type, architecture.config, set(architecture.windows)
    if family in _WITHOUT_HEAD_DIM and config.heads * config.head_dim != config.hidden:
        return "head_dim"
    if family not in (_WITH_WINDOWS if len(windows) == 1 else _WITH_MIXED_WINDOWS) and any(windows):
        return "sliding windows"
    if family != "phi":
        return None
    assumed = {"intermediate_size": 4 * config.hidden, "num_key_value_heads": config.heads, "qk_layernorm": False}
    return next((key for key, value in assumed.items() if config.get(key) not in (None, value)), None)


def unsupported_model(architecture: Architecture, format: NumberFormat) -> str | None:
    if reason := unsupported_family(architecture):
        return reason
    if architecture.has_experts and not format.is_float:
        return "vllm-rbln 0.12.0 has no kernel for integer experts, only for --weights fp8 and nvfp4"
    latent = next((attention.latent for attention in architecture.attentions), None)
    if latent and latent.cached != _LATENT_SIZE:
        return f"it caches {latent.cached} values a token, and vllm-rbln's latent attention takes only {_LATENT_SIZE}"
    is_padded = latent and (latent.value_dim, architecture.attentions[0].head_dim) != _AXK2_HEADS
    if architecture.model_type == "axk2" and is_padded:
        return "vllm-rbln 0.12.0 runs A.X K2 only with heads of DeepSeek-V3's sizes"
    if not latent and architecture.config.head_dim not in _HEAD_SIZES:
        sizes = ", ".join(map(str, _HEAD_SIZES))
        return f"its heads have {architecture.config.head_dim} channels, and vllm-rbln's attention takes only {sizes}"
    if (rope_settings(architecture.config).get("rope_scaling") or {}).get("rope_type") == "longrope":
        return "vllm-rbln 0.12.0 has no longrope RoPE on its native path"
    if setting := _ignored_setting(architecture):
        return f"vLLM's {architecture.class_name} does not follow this model's {setting}"
    return None


_USUAL_BLOCK = 1024  # which the vendor's own tests use
_LARGEST_BLOCK = 16384  # that vllm-rbln 0.12.1a8 takes
_SPLIT_BY_INPUT = (Role.ATTENTION_OUTPUT, Role.DOWN)
_MXFP4_WIDTHS = 64  # of an expert


@dataclass(frozen=True)
class Paging:
    block: int
    chunk: int
    slides: bool  # false where no sequence outgrows the window, which is then switched off


def paging(contents: Contents, length: int) -> Paging | None:
    """None if no block size suits this length.

    A block divides the length, and holds whole sliding windows. A prefill chunk must not span two blocks, which only
    the layers without a window could do. An fp8 cache needs the flash kernel, and so more than one block.
    """
    windows = contents.architecture.windows
    window = max(window or 0 for window in windows)
    slides = 0 < window < length
    if slides and all(windows):
        sizes = range(window, _LARGEST_BLOCK + 1, window)
    else:
        step = math.lcm(CHUNK_MULTIPLE, window if slides else 1)
        sizes = range(step, min(length, _LARGEST_BLOCK) + 1, step)
    blocks = [size for size in sizes if size >= CHUNK_MULTIPLE and (length % size == 0 or (slides and all(windows)))]
    if contents.scheme.quantizes_cache:
        blocks = [size for size in blocks if size != length]
    if not blocks:
        return None
    block = next((size for size in blocks if size >= _USUAL_BLOCK), blocks[-1])
    chunks = range(CHUNK_MULTIPLE, REBEL.limits.default_chunk + 1, CHUNK_MULTIPLE)
    chunk = max((size for size in chunks if block % size == 0), default=CHUNK_MULTIPLE)
    return Paging(block=block, chunk=chunk, slides=slides)


def _unsupported_part(name: str, linear: LinearSpec, grid: Grid, *, ways: int, leads: bool, devices: int) -> str | None:
    """Of a linear that is split `ways` over the devices. It `leads` if vLLM stacks another one below it."""
    by_input, (rows, columns) = linear.role in _SPLIT_BY_INPUT, linear.shape
    place = "" if devices == 1 else f" on each of {devices} devices"
    if (columns if by_input else rows) % ways:
        return f"{devices} devices cannot share out {name} evenly"
    rows, columns = (rows, columns // ways) if by_input else (rows // ways, columns)
    if not grid.format.is_float:
        per_word = 32 // grid.format.bits
        if devices > 1 and columns % per_word:
            return f"{name} has {columns} inputs{place}, which are not whole words of {per_word} codes"
        return None
    if grid.format.group_scales:
        is_ragged = grid.format == MXFP4 and by_input and columns % _MXFP4_WIDTHS
        return f"its experts are {columns} wide, and MXFP4 needs a multiple of {_MXFP4_WIDTHS}" if is_ragged else None
    assert grid.block_size
    height, width = grid.block_size
    if columns % width or ((leads or (ways > 1 and not by_input)) and rows % height):
        return f"{name} is {rows} x {columns}{place}, and block fp8 needs whole blocks of {width} there"
    if by_input and rows <= height and columns <= width:
        return f"{name} is a single fp8 block{place}, which the vendor's tests say does not compile"
    return None


def _leads(block: BlockSpec, name: str) -> bool:
    return block.linears[name].role == Role.GATE or any(name in feed.readers[:-1] for feed in block.feeds)


def ragged_projections(architecture: Architecture, grid: Grid) -> tuple[str, ...]:
    """Other than routed experts, those whose widths do not suit the grid even on one device."""
    names = [
        name
        for block in architecture.with_distinct_blocks().blocks
        for name, linear in block.projections.items()
        if name not in block.routed
        and _unsupported_part(name, linear, grid, ways=1, leads=_leads(block, name), devices=1)
    ]
    return tuple(dict.fromkeys(names))


def unsupported_width(contents: Contents, beside: Grid | None, devices: int) -> str | None:
    """`beside` is the grid of the projections other than routed experts, which are dealt out whole."""
    if contents.grid.has_integer_groups and devices > 1:
        return f"vllm-rbln's kernel for groups of {contents.grid.group_size} fails on more than one device"
    for block in contents.architecture.with_distinct_blocks().blocks:
        if block.experts and len(block.experts.routed) % devices:
            return f"{devices} devices cannot share out {len(block.experts.routed)} experts evenly"
        for name, linear in block.projections.items():
            grid = contents.grid if name in block.routed else beside
            ways = 1 if name in block.routed or linear.role == Role.LATENT else devices
            if linear.role in (Role.KEY, Role.VALUE) and block.attention:  # a KV head is copied, never split
                ways = min(devices, block.attention.kv_heads)
            leads, short = _leads(block, name), name.rpartition(".")[2]
            if grid and (reason := _unsupported_part(short, linear, grid, ways=ways, leads=leads, devices=devices)):
                return reason
    return None
