"""Whether an output will be served, and with which flags. Everything that prints `vllm serve` asks here."""

from dataclasses import replace

from ..errors import RblnQuantError
from ..families import Architecture
from ..formats.checkpoint import CONFIG
from ..formats.companions import has_tokenizer
from ..formats.repository import Folder
from ..results import FLOAT, Manifest, Serving
from ..targets import REBEL, Contents, Deployment, Optimum, Target
from ..targets.graph import GraphOptions
from ..targets.memory import fewest_devices, preferred_counts
from ..targets.npus import CHUNK_MULTIPLE
from ..targets.scheme import QuantizationConfig
from .manifest import grid_of, target_of

NO_TOKENIZER = "it has no tokenizer files, which a server needs. Copy the base model's into it"
_LENGTH_STEP = 1024


def deployment_of(graph: GraphOptions) -> Deployment:
    return Deployment(
        max_seq_len=graph.max_seq_len or 0, num_devices=graph.num_devices or 1, batch_size=graph.batch_size
    )


def served_counts(graph: GraphOptions, contents: Contents, target: Target) -> list[int]:
    """The counts of devices on which the target serves the graph's length, in the order in which they are tried."""
    deployment, counts = deployment_of(graph), preferred_counts(contents.architecture, target)
    return [n for n in counts if not target.unsupported_deployment(contents, replace(deployment, num_devices=n))]


def fewest_serving(graph: GraphOptions, contents: Contents, target: Target) -> int | None:
    """The fewest devices that both hold the model and serve it."""
    counts = served_counts(graph, contents, target)
    return fewest_devices(graph, contents.architecture, contents.scheme, target, among=counts)


def _default_lengths(architecture: Architecture) -> list[int]:
    """As for `compile`: the model's own up to a limit, and halved while it does not fit."""
    longest = min(architecture.context, REBEL.limits.eager_length)
    step = _LENGTH_STEP if longest >= 2 * _LENGTH_STEP else 2 * CHUNK_MULTIPLE
    lengths = [longest // step * step, longest // step * step // 2, longest // step * step // 4]
    return [length for length in lengths if length] or [longest]


def _native_serving(contents: Contents, target: Target) -> tuple[str | None, list[str]]:
    """The reason, or else the flags for one sequence on the fewest devices."""
    graphs = [GraphOptions(npu=REBEL.example, max_seq_len=n) for n in _default_lengths(contents.architecture)]
    for graph in graphs:
        if devices := fewest_serving(graph, contents, target):
            return None, target.serving_flags(contents, replace(deployment_of(graph), num_devices=devices))
    reason = target.unsupported_deployment(contents, deployment_of(graphs[0]))
    return reason or "it is too large for every number of devices on which vllm-rbln can split it", []


def serving(contents: Contents, target: Target, folder: Folder) -> Serving:
    """`folder` holds the tokenizer that the output has, or will have."""
    npu_obstacle, flags = target.unsupported_on_npu(contents), list[str]()
    if target.compiles_itself and not npu_obstacle:
        npu_obstacle, flags = _native_serving(contents, target)
    reason = npu_obstacle or target.serving_obstacle(contents.architecture.class_name)
    if not reason and not has_tokenizer(folder):
        reason = NO_TOKENIZER
    return Serving(npu_obstacle=npu_obstacle, serving_obstacle=reason, serving_flags=[] if reason else flags)


def written_contents(manifest: Manifest, architecture: Architecture) -> Contents:
    """Of a folder that rbln-quant wrote, from its manifest and its config alone."""
    scheme = QuantizationConfig.from_dict(manifest["quantization"])
    kept = {name for name, record in manifest["layers"].items() if record["treatment"] == FLOAT}
    return Contents(
        target_of(manifest).takes(architecture).with_float(kept), scheme, grid_of(manifest), tied=architecture.tied
    )


def written_architecture(folder: Folder) -> Architecture | None:
    """From the config alone, since a compiled folder has no tensors."""
    try:
        return Architecture(folder.json(CONFIG)) if folder.exists(CONFIG) else None
    except (RblnQuantError, AttributeError, KeyError, TypeError):
        return None


def with_current_serving(manifest: Manifest, folder: Folder) -> Manifest:
    """What an earlier release recorded may be wrong, and the folder may have been given a tokenizer since."""
    target, architecture = target_of(manifest), written_architecture(folder)
    is_compiled = architecture and "compiled" in manifest
    if is_compiled and isinstance(target, Optimum) and target.served_config(config := folder.json(CONFIG)) != config:
        reason = f"vLLM refuses its {CONFIG}. Replace int-quantized with pack-quantized there"
        return {**manifest, "serving_obstacle": reason}
    if architecture:
        return {**manifest, **serving(written_contents(manifest, architecture), target, folder)}
    return {**manifest, "serving_obstacle": f"its {CONFIG} is missing, or describes no model that is known"}
