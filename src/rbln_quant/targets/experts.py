"""Where a mixture of experts in the vllm layout runs, from the sources of vllm-rbln 0.12.0 and transformers 5."""

from ..families import Architecture

# vllm-rbln patches each family's block to hand its router to the NPU's kernel.
_PATCHED = ("qwen2_moe", "qwen3_moe")
# transformers stacks these families' experts as it loads them. For the others it knows only stacks, in float.
_STACKED_ON_LOADING = ("qwen2_moe", "qwen3_moe", "mixtral")


def experts_obstacle(architecture: Architecture, weights: str) -> str | None:
    if not architecture.has_experts:
        return None
    if architecture.model_type not in _PATCHED:
        return f"vllm-rbln 0.12.0 has no native path for the experts of {architecture.class_name}"
    if weights != "fp8":
        return "vllm-rbln 0.12.0 has no kernel for integer experts, only for --weights fp8"
    return None


def loading_obstacle(architecture: Architecture) -> str | None:
    if not architecture.has_experts or architecture.model_type in _STACKED_ON_LOADING:
        return None
    return (
        f"transformers' from_pretrained cannot read quantized experts into a {architecture.class_name}, and would "
        "leave them random. `rbln_quant.load` gives that class with these weights."
    )
