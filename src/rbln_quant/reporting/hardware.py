"""What is said of an output and the NPUs: where it fits, what only hardware could confirm, and what it did confirm."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ..families import Architecture
from ..output.manifest import target_of
from ..results import DeviceMemory, Manifest, Recorded, Selftest, Speed, Verification
from ..targets import FROM_MODEL, Npu, Optimum
from ..targets.scheme import QuantizationConfig
from .summaries import next_lines, row
from .usage import argument, command


@dataclass(frozen=True, kw_only=True)
class Workload:
    max_seq_len: int
    batch_size: int
    num_devices: int | None  # the fewest that hold it, if any number does
    memory: DeviceMemory | None
    notes: list[str]


@dataclass(frozen=True)
class Fit:
    npu: Npu
    workloads: list[Workload] = field(default_factory=list)
    reason: str | None = None


def _route_inferences(sdk: Optimum, architecture: Architecture) -> Iterator[str]:
    route = sdk.route(architecture)
    if architecture.sees_images:
        yield "That the image encoder compiles on one device beside the decoder is inferred from the SDK's settings."
    if route.eager_fault:
        yield f"That this family needs flash attention is inferred: run as Python, {route.eager_fault}."
    if route.causal_full_layers:
        yield "That the compiler takes causal full-attention layers over an image, as `compile` sets them, is inferred."
    if "phases" in route.decoder_options(0):
        yield "The SDK would let a prompt's tokens see later ones. That `compile` prevents this is inferred."
    if route.prefills_at_once:
        yield "How the NPU lets a prompt's tokens see each other is inferred from related operators."
    if architecture.has_experts or route.split:
        yield "What the NPU's operators for experts or linear attention compute is inferred from the SDK's calls."


def unverified(manifest: Manifest, architecture: Architecture | None) -> Iterator[str]:
    """Those points of docs/verification.md that bear on this output."""
    scheme, target = QuantizationConfig.from_dict(manifest["quantization"]), target_of(manifest)
    yield "The NPU computes in 16 bits, and the simulator in 32. Only `rbln-quant verify` measures a server."
    if reason := manifest.get("npu_obstacle"):
        yield f"This folder cannot run on an NPU at all: {reason}."
        return
    if target.compiles_itself:
        yield "vllm-rbln compiles this layout itself. Its Python runs the layout on a CPU, but no compiler has seen it."
    elif "compiled" not in manifest:
        skipped = ", and the vendor's own fp8 test is skipped" if scheme.weight_format.is_float else ""
        yield f"The vendor's closed compiler has not seen this folder{skipped}."
    if manifest.get("route") == FROM_MODEL and "compiled" not in manifest:
        yield "It takes the from_model route, built from the SDK's own layers. That the compiler takes it is inferred."
    if scheme.weight_format.for_experts:
        yield f"What the NPU's operator for {scheme.weights} experts computes is inferred from the vendor's calls."
    elif scheme.weight_format.is_coarse:
        yield "That the NPU's int4 codes run from -8 to 7 is inferred from the vendor's source."
    if scheme.input_format:
        yield f"The NPU may round and clip {scheme.activations} activations otherwise than the simulator does."
    if scheme.quantizes_cache:
        yield "How the NPU scales and rounds the fp8 KV cache is inferred from the vendor's source."
    if architecture and any(attention.latent for attention in architecture.attentions):
        yield "What the NPU's operators for latent attention compute is inferred from the vendor's calls."
    if architecture and isinstance(target, Optimum):
        yield from _route_inferences(target, architecture)


def speed_words(speed: Speed) -> str:
    rate = f", then {speed['tokens_per_second']:.1f} tokens a second" if speed["tokens_per_second"] else ""
    return f"{speed['time_to_first_token']:.3f} s to the first token{rate}, for one short request"


def recorded(result: Recorded) -> Iterator[str]:
    yield f"Wrote {result['recording']}: the server's answers to {result['prompts']} prompts. Nothing is scored yet."
    yield row("speed", speed_words(result["speed"]))
    yield row("load test", result["bench_command"])
    line = command("verify", "FOLDER", "--recording", argument(result["recording"]))
    yield from next_lines(f"{line}    # where the folder is, as it was before any compiling")


def verified(result: Verification) -> Iterator[str]:
    yield f"The server {'computes' if result['passed'] else 'does NOT compute'} the model of {result['checkpoint']}."
    for kind, found in result["agreement"].items():
        yield row(
            kind,
            f"{found['gap']:.4f} nats from the simulator, where bfloat16 gives {found['noise']:.4f}; top-1 "
            f"{found['top1']:.1%}, on {found['tokens']} tokens after prompts of up to {found['longest_prompt']}",
        )
    yield row("speed", speed_words(result["speed"]))
    yield from (f"  - {detail}" for detail in result["details"])
    page = [command("report", argument(result["checkpoint"]), "-o", "report.html")] if result["saved"] else []
    if lines := [*page, *filter(None, [result["bench_command"]])]:
        yield from next_lines(*lines)


def selftested(result: Selftest) -> Iterator[str]:
    versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items() if version)
    yield f"{result['npu']}, with {versions}:"
    for claim in result["claims"]:
        status = claim["status"] if claim["status"] == "holds" or not claim["needed"] else claim["status"].upper()
        aside = "" if claim["needed"] else " No default relies on this."
        yield f"  {status:<9}{claim['name']}: {claim['statement']} ({claim['detail']}){aside}"
    yield f"Wrote {result['output']}, which can go with a bug report."
