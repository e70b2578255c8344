"""optimum-rbln, the vendor's SDK: release 0.12, and the older ones. It quantizes every projection with one scheme."""

import copy
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ..errors import RblnQuantError
from ..families import Architecture, Shape
from ..families.towers import TowerConfig
from ..quant.formats import FP8, INT4, NVFP4, Grid, NumberFormat
from .base import Contents, Fold, ProjectionKeys, Target
from .npus import ATOM, AttentionLimits, Npu
from .routes import FROM_MODEL, GUARD, NEW_ROUTES, Route, route_of
from .scheme import QuantizationConfig

COMPILED_MARKER = "rbln_config.json"
OLD_QUANT_METHOD = "rbln"

# vllm-rbln 0.12.0's list of the compiled classes that it serves.
_SERVED = (
    *(f"{name}ForCausalLM" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe", "Gemma", "Gemma2", "Phi")),
    *(f"{name}ForCausalLM" for name in ("OPT", "Exaone", "GptOss")),
    *(f"{name}ForConditionalGeneration" for name in ("Qwen2VL", "Qwen2_5_VL", "Qwen3VL", "Qwen3VLMoe", "Qwen3_5")),
    *(f"{name}ForConditionalGeneration" for name in ("Qwen3ASR", "Exaone4_5_", "Gemma3", "Gemma4", "PaliGemma")),
    *(f"{name}ForConditionalGeneration" for name in ("Idefics3", "Blip2", "Llava", "LlavaNext", "Whisper")),
    *(f"{name}ForSequenceClassification" for name in ("Qwen3", "Roberta", "XLMRoberta")),
    *(f"{name}LMHeadModel" for name in ("GPT2", "Midm")),
    *(f"{name}Model" for name in ("Qwen3", "Bert", "XLMRoberta")),
)


@dataclass(frozen=True, kw_only=True)
class Optimum(Target):
    newest_tried: str

    layout: ClassVar[str] = "optimum"
    pads_heads: ClassVar[bool] = True
    device_option: ClassVar[str] = "num_devices"
    expert_families: ClassVar[tuple[str, ...]] = (
        "qwen2_moe",
        "qwen3_moe",
        "qwen3_vl_moe",
        "mixtral",
        "gemma4",
        "gemma4_text",
        "gpt_oss",
    )

    @property
    def carrying_grids(self) -> list[Grid]:
        return [Grid(INT4)]

    def rounding_grid(self, format: NumberFormat) -> Grid:
        return replace(super().rounding_grid(format), per_tensor=format == FP8 and not self.fp8_per_channel)

    def quantizes_experts(self, architecture: Architecture) -> bool:
        return architecture.model_type == "gpt_oss"

    def lacks_family(self, architecture: Architecture) -> bool:
        if architecture.has_experts:
            return architecture.model_type not in self.expert_families
        return architecture.model_type in ("exaone4", "glm4")

    def unsupported_weights(self, architecture: Architecture, format: NumberFormat | None) -> str | None:
        reason = super().unsupported_weights(architecture, format)
        if format == NVFP4 and not reason:
            return f"{self.name} takes these experts only in float: use --layout vllm, on a REBEL NPU."
        return reason

    def route(self, architecture: Architecture) -> Route:
        return route_of(architecture.model_type)

    def unsupported_model(self, architecture: Architecture) -> str | None:
        """Why this release cannot run the model, with a way out."""
        if self.lacks_family(architecture) and not architecture.has_experts:
            return f"{self.name} has no class for {architecture.class_name}. Use --layout vllm, on a REBEL NPU."
        if self.lacks_family(architecture):
            return (
                f"{architecture.class_name} is a mixture-of-experts model, for which {self.name} has no class. "
                "Use --layout vllm, which quantizes the experts too."
            )
        if reason := self.route(architecture).reason(architecture):
            return f"{self.name} would run this model wrongly: {reason}. Use --layout vllm, for a GPU."
        return None

    def check_model(self, architecture: Architecture, npu: str | None) -> None:
        if reason := self.unsupported_model(architecture):
            raise RblnQuantError(reason)

    def unsupported_cache(self, architecture: Architecture, weights: str) -> str | None:
        return self.route(architecture).unsupported_cache or super().unsupported_cache(architecture, weights)

    def unsupported_dynamic_inputs(self, architecture: Architecture) -> str | None:
        return "the SDK gets biases wrong with dynamic int8" if architecture.has_biases else None

    def fold(self, scheme: QuantizationConfig, architecture: Architecture) -> Fold | None:
        if scheme.integer_inputs:
            return Fold(only_with_bias=False, fault="SDK 0.12 never multiplies a static int8 input scale back")
        if architecture.has_biases:
            return Fold(only_with_bias=True, fault="SDK 0.12 multiplies biases by the input scale")
        return None

    def unsupported_float(self, architecture: Architecture) -> str | None:
        """Where `compile` builds the model itself, any linear can be a plain one."""
        route = self.route(architecture)
        if route.name == FROM_MODEL and not route.split:
            return None
        return f"{self.name} quantizes every projection of a {architecture.class_name}. On REBEL, use --layout vllm"

    def route_name(self, architecture: Architecture) -> str:
        return self.route(architecture).name

    def config_entries(self, contents: Contents) -> dict[str, Any]:
        architecture, entries = contents.architecture, super().config_entries(contents)
        route, tower = self.route(architecture), architecture.outer.get("vision_config")
        if tower and architecture.sees_images and (needed := route.tower_entries(TowerConfig(architecture))):
            entries["vision_config"] = needed
        if not route.loader_fault:
            return entries
        if key := architecture.config_key:
            return entries | {key: {route.guard_key: GUARD}}
        return entries | {route.guard_key: GUARD}

    def notes(self, contents: Contents) -> list[str]:
        architecture, notes = contents.architecture, []
        if gap := self.route(architecture).guard_gap:
            notes.append(
                f"Nothing in this folder stops optimum-rbln's own from_pretrained if {gap}, and the model that it "
                "then exports is wrong. Compile only with `rbln-quant compile`."
            )
        if architecture.caps_attention:
            notes.append(
                "The SDK's attention leaves out attn_logit_softcapping; `rbln-quant evaluate` includes the difference."
            )
        if architecture.has_experts and not self.quantizes_experts(architecture):
            sizes = [block.sizes for block in architecture.blocks]
            share = sum(projections for _, projections, _ in sizes) / sum(map(sum, sizes))
            saved = share * (1 - contents.scheme.weight_format.bits / 16)
            notes.append(
                f"optimum-rbln takes routed experts only in float, so just {share:.1%} of the layers' weights are "
                f"quantized, which saves {saved:.1%} of their size at 16 bits. --weights fp8 --layout vllm quantizes "
                "the experts too, and saves about half, for the families that vllm-rbln has or for a GPU."
            )
        return notes

    def serving_obstacle(self, class_name: str) -> str | None:
        return None if class_name in _SERVED else f"vllm-rbln 0.12.0 does not list {class_name}"

    def served_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """A compiled folder's config.json. vLLM reads no weights there, but still parses quantization_config.

        It asserts that `int-quantized` has input activations. Dropping the entry would lose `kv_cache_scheme`, by which
        vllm-rbln knows to switch prefix caching off.
        """
        config = copy.deepcopy(config)
        settings = config.get("quantization_config") or {}
        for group in settings.get("config_groups", {}).values():
            if group.get("format") == "int-quantized" and not group.get("input_activations"):
                group["format"] = settings["format"] = "pack-quantized"
        return config

    def limits(self, npu: Npu) -> AttentionLimits:
        return npu.limits


@dataclass(frozen=True, kw_only=True)
class OldOptimum(Optimum):
    """Before 0.12. The model takes its dtype from whichever tensor loads first, so all floats are float32."""

    weights: tuple[str, ...]
    flat_integer_scales: bool = False

    device_option: ClassVar[str] = "tensor_parallel_size"
    expert_families: ClassVar[tuple[str, ...]] = ()
    fp8_per_channel: ClassVar[bool] = False
    float_dtype: ClassVar[str | None] = "F32"
    scalar_shape: ClassVar[Shape] = ()

    def route(self, architecture: Architecture) -> Route:
        return Route(usual_chunk=super().route(architecture).usual_chunk)

    def unsupported_model(self, architecture: Architecture) -> str | None:
        if reason := super().unsupported_model(architecture):
            return reason
        if architecture.model_type == "gemma2":
            return f"{self.name} has no gemma2 class: use --sdk 0.12."
        if architecture.model_type in NEW_ROUTES:
            return f"{self.name} is not known to run a quantized {architecture.class_name}: use --sdk 0.12."
        return None

    def unsupported_scheme(self, scheme: QuantizationConfig) -> str | None:
        if scheme.weights not in self.weights:
            return f"{self.name} has no {scheme.weights} weights: use --sdk 0.12, or --weights int4."
        if scheme.integer_inputs:
            return f"{self.name} ignores int8 activations: use --sdk 0.12, or --activations fp16."
        if scheme.quantizes_cache and not scheme.weight_format.is_float:
            return f"{self.name} drops KV scales unless the weights are fp8: use --sdk 0.12, or --kv-cache fp16."
        return None

    def unsupported_cache(self, architecture: Architecture, weights: str) -> str | None:
        reason = super().unsupported_cache(architecture, weights)
        if not reason and weights != "fp8":
            return f"{self.name} drops KV scales unless the weights are fp8 (--sdk 0.12 keeps them)"
        return reason

    def projection_keys(self, contents: Contents, name: str, shape: Shape, grid: Grid) -> ProjectionKeys:
        keys = super().projection_keys(contents, name, shape, grid)
        if contents.grid.format.is_float or not self.flat_integer_scales:
            return keys
        scales = [f"{name}.scales"]
        architecture = contents.architecture
        if name == architecture.names.in_block(0, next(iter(architecture.blocks[0].projections))):
            scales += keys.scales  # the checkpoint counts as unquantized unless its index names some weight_scale
        return replace(keys, scales=tuple(scales), scale_shape=shape[:1])

    def serving_obstacle(self, class_name: str) -> str | None:
        return f"vLLM does not know the quant_method in the config of a folder for {self.name}"

    def cache_keys(self, attention: str) -> tuple[str, str]:
        return f"{attention}.k_proj.k_scale", f"{attention}.v_proj.v_scale"

    def config_entries(self, contents: Contents) -> dict[str, Any]:
        settings = {"quant_method": OLD_QUANT_METHOD, **contents.scheme.to_dict()}
        return {"dtype": "float32", "torch_dtype": "float32", "quantization_config": settings}

    def limits(self, npu: Npu) -> AttentionLimits:
        return replace(ATOM.limits, partitions=(4096, 32768))


OPTIMUM_0_12 = Optimum(sdk="0.12", newest_tried="0.12.0")
OPTIMUM_0_9 = OldOptimum(sdk="0.9", newest_tried="0.9.3", weights=("int4", "int8", "fp8"))
OPTIMUM_0_8 = OldOptimum(sdk="0.8", newest_tried="0.8.3a0", weights=("int4", "fp8"), flat_integer_scales=True)
