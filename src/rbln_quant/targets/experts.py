"""Which mixtures of experts in the vllm layout transformers 5 can load."""

from ..families import Architecture

# transformers stacks these families' experts as it loads them. For the others it knows only stacks, in float.
_STACKED_ON_LOADING = ("qwen2_moe", "qwen3_moe", "mixtral")


def loading_obstacle(architecture: Architecture) -> str | None:
    if not architecture.has_experts or architecture.model_type in _STACKED_ON_LOADING:
        return None
    return (
        f"transformers' from_pretrained cannot read quantized experts into a {architecture.class_name}, and would "
        "leave them random. `rbln_quant.load` gives that class with these weights."
    )
