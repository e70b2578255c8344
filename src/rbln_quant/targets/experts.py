"""Where a mixture of experts in the vllm layout runs, from the sources of vllm-rbln 0.12.0 and transformers 5."""

from collections.abc import Iterator

from ..families import Architecture
from ..scheme import Grid

# vllm-rbln patches each family's block to hand its router to the NPU's kernel.
_PATCHED = ("qwen2_moe", "qwen3_moe")
# transformers stacks these families' experts as it loads them. For the others it knows only stacks, in float.
_STACKED_ON_LOADING = ("qwen2_moe", "qwen3_moe", "mixtral")


def npu_obstacle(architecture: Architecture) -> str | None:
    if architecture.has_experts and architecture.model_type not in _PATCHED:
        return f"vllm-rbln 0.12.0 has no native path for the experts of {architecture.class_name}"
    return None


def where_experts_run(architecture: Architecture, grid: Grid) -> Iterator[str]:
    if not architecture.has_experts:
        return
    loads = architecture.model_type in _STACKED_ON_LOADING
    places = "in transformers or with vLLM on a GPU" if loads else "with vLLM on a GPU, or through `rbln_quant.load`"
    if obstacle := npu_obstacle(architecture):
        yield f"This folder runs only {places}, and not on an NPU: {obstacle}."
    elif grid.dtype != "fp8":
        yield (
            f"This folder runs only {places}, and not on an NPU: vllm-rbln 0.12.0 has no kernel for integer "
            "experts. It has one for --weights fp8."
        )
    if not loads:
        yield (
            f"transformers' from_pretrained cannot read quantized experts into a {architecture.class_name}, and would "
            "leave them random. `rbln_quant.load` gives that class with these weights."
        )
