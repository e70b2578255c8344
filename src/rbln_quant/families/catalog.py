"""Every family by its model_type, and why any other class is refused."""

from collections.abc import Mapping
from typing import Any

from ..errors import RblnQuantError
from .dense import EXAONE4, GEMMA, GEMMA2, GEMMA3_TEXT, GLM4, LLAMA, MISTRAL, OPT, PHI, QWEN2, QWEN3
from .gemma4 import GEMMA4_TEXT
from .latent import AXK2, DEEPSEEK_V2, DEEPSEEK_V3, DEEPSEEK_V32
from .moe import GPT_OSS, GRANITE_MOE, MINIMAX_M2, MIXTRAL, QWEN2_MOE, QWEN3_MOE, QWEN3_VL_MOE
from .qwen3_5 import QWEN3_5_TEXT
from .relabelled import ERNIE, EXAONE, GRANITE, MINISTRAL, MINISTRAL3, MISTRAL3, PHI3, SEED_OSS
from .spec import ModelSpec, Relabelling
from .vision import VISION_FAMILIES

_SPECS: tuple[ModelSpec | Relabelling, ...] = (
    LLAMA,
    MISTRAL,
    QWEN2,
    QWEN3,
    GEMMA,
    GEMMA2,
    GEMMA3_TEXT,
    GEMMA4_TEXT,
    QWEN3_5_TEXT,
    PHI,
    OPT,
    EXAONE4,
    GLM4,
    PHI3,
    MINISTRAL,
    MINISTRAL3,
    MISTRAL3,
    EXAONE,
    GRANITE,
    SEED_OSS,
    ERNIE,
    QWEN3_MOE,
    QWEN2_MOE,
    MIXTRAL,
    GRANITE_MOE,
    MINIMAX_M2,
    GPT_OSS,
    DEEPSEEK_V2,
    DEEPSEEK_V3,
    DEEPSEEK_V32,
    AXK2,
    *VISION_FAMILIES,
    QWEN3_VL_MOE,
)
FAMILIES = {spec.model_type: spec for spec in _SPECS}


class UnsupportedModelError(RblnQuantError):
    """A sound checkpoint of a class that cannot be quantized."""


_IN_FLOAT = "`rbln-quant compile` passes the float model to the SDK unquantized."
# By model_type: the reason, and the nearest thing that works.
_KNOWN = {
    "gpt2": ("the SDK's loader would leave every layer of it in float", _IN_FLOAT),
    "glm": ("the SDK has no class for it, and vllm-rbln computes it wrongly", "GLM-4-0414 (glm4) can be quantized."),
    "granitemoehybrid": ("the SDK has no class for its experts or Mamba layers", "Dense Granite 3 can be quantized."),
    "ernie4_5_moe": ("the SDK has no class for its experts", "Dense ERNIE 4.5 can be quantized."),
}

_IN_NO_RUNTIME = {
    **dict.fromkeys(("kimi_k2", "kimi_k25", "kimi_linear", "kimi_vl"), "Kimi"),
    **dict.fromkeys(("glm4_moe", "glm4_moe_lite", "glm4v_moe", "glm_moe_dsa"), "GLM's mixtures of experts"),
    "qwen3_5_moe": "Qwen3.5's mixtures of experts",
    "llama4": "Llama 4",
}


def class_in(config: Mapping[str, Any]) -> str | None:
    match config.get("architectures"):
        case [str(name), *_]:
            return name
    return None


def _refusal(config: Mapping[str, Any], reason: str, nearest: str) -> UnsupportedModelError:
    return unsupported_settings(config, f"{reason}. {nearest}")


def unknown_family(config: Mapping[str, Any]) -> UnsupportedModelError:
    supported = f"Supported: {', '.join(FAMILIES)}."
    if name := _IN_NO_RUNTIME.get(str(config.get("model_type")).removesuffix("_text")):
        reason = f"no RBLN runtime has {name}, neither optimum-rbln 0.12.0 nor vllm-rbln 0.12.0"
        return _refusal(config, reason, "docs/families.md lists the mixtures of experts that they do have.")
    if known := _KNOWN.get(str(config.get("model_type"))):
        return _refusal(config, *known)
    if "vision_config" in config or "audio_config" in config:
        return _refusal(config, "its tower's wiring is not known", f"{supported} If the SDK has its class, {_IN_FLOAT}")
    if any("expert" in key for key in config):
        return _refusal(config, "its wiring is not known, and the SDK would leave its experts uninitialised", supported)
    return _refusal(config, "its wiring is not known", f"{supported} If the SDK has its class, {_IN_FLOAT}")


def unsupported_settings(config: Mapping[str, Any], reason: str) -> UnsupportedModelError:
    """`reason` ends in the way out."""
    name = class_in(config) or "This model"
    return UnsupportedModelError(
        f"{name} (model_type {config.get('model_type')!r} in config.json) cannot be quantized: {reason}"
    )


def unknown_head(config: Mapping[str, Any], family: ModelSpec | Relabelling) -> UnsupportedModelError:
    classes = family.class_name
    if isinstance(family, ModelSpec) and family.headless_class:
        classes += f" or {family.headless_class}"
    nearest = f"Use a {classes}."
    if "Classification" in str(class_in(config)):
        nearest += " For a reranker, use the original causal model, which scores by the logits of two tokens."
    return _refusal(config, "the SDK has no quantized class with this model's head or output", nearest)


def bidirectional(config: Mapping[str, Any], key: str) -> UnsupportedModelError:
    reason = f"{key} makes its attention bidirectional, and the SDK would run it causally"
    return _refusal(config, reason, "Use a model with causal attention, such as Qwen3-Embedding.")
