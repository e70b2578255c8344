"""Which models vllm-rbln 0.12.0 computes rightly on its native path. tests/server holds each line to the real thing."""

from ..families import Architecture
from ..families.config import DecoderConfig
from ..families.rope import rope_settings

_HEAD_SIZES = (32, 64, 80, 96, 128, 160, 192, 224, 256)
_DENSE = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi", "opt", "granite", "seed_oss")
_MIXTURES = ("qwen2_moe", "qwen3_moe")  # vllm-rbln patches each one's block, to hand its router to the NPU's kernel
_WITHOUT_HEAD_DIM = ("qwen2", "qwen2_moe", "phi", "opt")  # vLLM's classes divide the hidden size by the heads
_WITH_MIXED_WINDOWS = ("mistral", "gemma2", "gemma3_text")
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


def _family_obstacle(architecture: Architecture, weights: str) -> str | None:
    family = architecture.model_type
    if architecture.sees_images:
        return "vllm-rbln 0.12.0 has no image encoder on its native path"
    if architecture.headless:
        return "vllm-rbln 0.12.0 is not known to pool embeddings on its native path"
    if architecture.has_experts and family not in _MIXTURES:
        return f"vllm-rbln 0.12.0 has no native path for the experts of {architecture.class_name}"
    if architecture.has_experts and weights != "fp8":
        return "vllm-rbln 0.12.0 has no kernel for integer experts, only for --weights fp8"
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


def model_obstacle(architecture: Architecture, weights: str) -> str | None:
    if obstacle := _family_obstacle(architecture, weights):
        return obstacle
    if architecture.config.head_dim not in _HEAD_SIZES:
        sizes = ", ".join(map(str, _HEAD_SIZES))
        return f"its heads have {architecture.config.head_dim} channels, and vllm-rbln's attention takes only {sizes}"
    if (rope_settings(architecture.config).get("rope_scaling") or {}).get("rope_type") == "longrope":
        return "vllm-rbln 0.12.0 has no longrope RoPE on its native path"
    if setting := _ignored_setting(architecture):
        return f"vLLM's {architecture.class_name} does not follow this model's {setting}"
    return None
