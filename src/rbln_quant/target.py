"""What the NPUs and each release of the vendor's software accept. docs/verification.md says how each fact is known."""

import re
from dataclasses import dataclass

from .errors import RblnQuantError, UsageError
from .scheme import QuantizationConfig

# The SDK quantizes every linear with one of these names, and nothing else. It has no ignore list.
QUANTIZED_NAMES = frozenset({"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"})
COMPILED_MARKER = "rbln_config.json"
CHUNK_MULTIPLE = 64

LAYOUTS = ("optimum", "vllm")
VLLM_GROUP_SIZES = (128, 64)
VLLM_BLOCK = (128, 128)


@dataclass(frozen=True)
class AttentionLimits:
    eager_length: int
    partitions: tuple[int, int]  # smallest and largest
    default_partition: int
    default_chunk: int
    window_and_chunk: int  # a sliding window plus the prefill chunk may not exceed this


@dataclass(frozen=True)
class Npu:
    family: str
    example: str
    fp8: bool
    memory: int  # bytes of DRAM per device
    limits: AttentionLimits


ATOM = Npu("ATOM", "RBLN-CA22", False, 16 << 30, AttentionLimits(32768, (1024, 32768), 16384, 128, 32768))
REBEL = Npu("REBEL", "RBLN-CR03", True, 144 << 30, AttentionLimits(16384, (1024, 16384), 8192, 512, 32767))
_OLD_LIMITS = AttentionLimits(32768, (4096, 32768), 16384, 128, 32768)


@dataclass(frozen=True)
class Sdk:
    """One release line of optimum-rbln."""

    name: str
    weights: tuple[str, ...]
    # Before 0.12: one fp8 scale per tensor, no int8 activations, fp8 KV only beside fp8 weights,
    # KV scales kept on k_proj and v_proj, and the model's dtype taken from whichever tensor loads first.
    legacy: bool
    device_option: str
    int_scale_name: str = "weight_scale"
    missing_families: tuple[str, ...] = ()

    def limits(self, npu: Npu) -> AttentionLimits:
        return _OLD_LIMITS if self.legacy else npu.limits

    def family_options(self, model_type: object, chunk: int | None) -> dict[str, object]:
        """Since 0.12, a class with a mask and position ids prefills bidirectionally unless it has an image phase."""
        if self.legacy or str(model_type) not in MASKED_FAMILIES or chunk is None:
            return {}
        phases = ["prefill", "image_prefill", "decode"]  # as inside the multimodal model, which is fed embeddings
        return {"phases": phases, "image_prefill_chunk_size": chunk, "use_inputs_embeds": True}

    def objection(self, scheme: QuantizationConfig) -> str | None:
        """Why this release cannot run the scheme, with a way out."""
        if scheme.weights not in self.weights:
            return f"SDK {self.name} has no {scheme.weights} weights: use --sdk 0.12, or --weights int4."
        if self.legacy and scheme.activations == "int8":
            return f"SDK {self.name} ignores int8 activations: use --sdk 0.12, or --activations fp16."
        if self.legacy and scheme.kv_caches == "fp8" and scheme.weights != "fp8":
            return f"SDK {self.name} drops KV scales unless the weights are fp8: use --sdk 0.12, or --kv-cache fp16."
        return None


SDKS = {
    "0.12": Sdk("0.12", ("int4", "int8", "fp8"), False, "num_devices"),
    "0.9": Sdk("0.9", ("int4", "int8", "fp8"), True, "tensor_parallel_size", missing_families=("gemma2",)),
    "0.8": Sdk("0.8", ("int4", "fp8"), True, "tensor_parallel_size", "scales", ("gemma2",)),
}
DEFAULT_SDK = "0.12"

# What the vendor's class for a family insists on, whatever is asked: a mask with position ids, and this chunk.
MASKED_FAMILIES = {"gemma3_text": 256}


def sdk_for_version(version: str) -> Sdk:
    """The newest known release line that is not newer than an installed version."""
    number = tuple(int(part) for part in re.findall(r"\d+", version)[:2])
    return next((sdk for name, sdk in SDKS.items() if number >= tuple(map(int, name.split(".")))), SDKS["0.8"])


def npu_named(name: str) -> Npu:
    match = re.fullmatch(r"RBLN-C([AR])\d+", name) if isinstance(name, str) else None
    if not match:
        raise UsageError(
            f"--npu must be a name such as {ATOM.example} (ATOM) or {REBEL.example} (REBEL), not {name!r}."
        )
    return ATOM if match[1] == "A" else REBEL


def npu_for(scheme: QuantizationConfig) -> Npu:
    """The NPU to name in examples."""
    return REBEL if "fp8" in (scheme.weights, scheme.activations, scheme.kv_caches) else ATOM


def check_npu(name: str, scheme: QuantizationConfig) -> None:
    if not npu_named(name).fp8 and npu_for(scheme).fp8:
        raise RblnQuantError(
            f"{name} is an ATOM NPU and has no fp8, but the scheme is {scheme}. Convert with --npu {name} and "
            f"no fp8 option to get int8 weights and an fp16 KV cache, or target a REBEL NPU ({REBEL.example})."
        )
