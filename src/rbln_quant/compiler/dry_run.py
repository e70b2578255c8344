"""The dry run: the simulator, and beside it the vendor's own loader and graph over our operators."""

import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from ..errors import RblnQuantError
from ..families import Architecture
from ..formats.checkpoint import Checkpoint
from ..options.groups import FLASH, GraphOptions
from ..runtime.loading import Runnable
from .interpreter import Export, Interpreter
from .simulator import Simulator

_STEPS = 4
_MOST_SEQUENCES = 4  # more would show nothing new, and each one fills its part of the cache
# Relative L2 error of the outputs. With an fp8 cache, a last-bit difference can flip a key's rounding.
TOLERANCE = {"fp16": 1e-3, "fp8": 5e-2}

Rows = list[list[int]]


@dataclass
class Findings:
    checked: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    error: float | None = None  # of the vendor's outputs against the simulator's, if both ran


def _prompts(graph: GraphOptions, architecture: Architecture) -> Rows:
    """Seeded token ids that spill into a second chunk where there is one. Their lengths differ if they are decoded."""
    longest = min((graph.prefill_chunk_size or 0) + 9, (graph.max_seq_len or 0) - _STEPS)
    shorter = 0 if architecture.headless else 7
    random = torch.Generator().manual_seed(0)
    lengths = [max(1, longest - shorter * slot) for slot in range(graph.batch_size or 1)]
    return [torch.randint(1, architecture.vocabulary, (length,), generator=random).tolist() for length in lengths]


def _simulate(simulator: Simulator, prompts: Rows, tokens: Rows | None) -> Tensor:
    """Logits [batch, steps, vocabulary], along `tokens` or else greedily. Without a head, the last hidden states."""
    if simulator.headless:
        return torch.stack([simulator.prefill(ids, slot, every_position=True) for slot, ids in enumerate(prompts)])
    logits = [torch.cat([simulator.prefill(ids, slot) for slot, ids in enumerate(prompts)])]
    for step in range(_STEPS - 1):
        chosen = [row[step] for row in tokens] if tokens else logits[-1].argmax(-1).tolist()
        logits.append(simulator.decode(chosen))
    return torch.stack(logits, 1)


def _run_vendor(
    interpreter: Interpreter, export: Export, *, graph: GraphOptions, prompts: Rows
) -> tuple[Rows, Tensor | None]:
    """The tokens that the vendor's model chose, and its outputs."""
    settings = dict(export["options"])
    if graph.attn_impl == FLASH:  # only the real compiler can size the cache by itself
        per_sequence = (graph.max_seq_len or 0) // (graph.kvcache_block_size or 1)
        settings["kvcache_num_blocks"] = per_sequence * (graph.batch_size or 1)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "outputs.safetensors"
        run = {"devices": graph.num_devices or 1, "prompts": prompts, "steps": _STEPS, "outputs": str(file)}
        answer = interpreter.run("dry_run", {**export, "options": settings, **run})
        return answer["tokens"], load_file(file)["outputs"].clone() if prompts else None


def dry_run(
    checkpoint: Checkpoint | None, graph: GraphOptions, *, interpreter: Interpreter, export: Export
) -> Findings:
    """`checkpoint` is None for a model that the simulator cannot run."""
    runnable, findings = Runnable.as_stored(checkpoint) if checkpoint else None, Findings()
    if runnable and (graph.batch_size or 1) > _MOST_SEQUENCES:
        findings.not_checked.append(f"the graphs at batch size {graph.batch_size}: they ran at {_MOST_SEQUENCES}")
        graph = replace(graph, batch_size=_MOST_SEQUENCES)
        export = {**export, "options": export["options"] | {"batch_size": _MOST_SEQUENCES}}
    prompts = _prompts(graph, runnable.source.architecture) if runnable else []
    tokens, theirs = None, None
    if interpreter.version:
        tokens, theirs = _run_vendor(interpreter, export, graph=graph, prompts=prompts)
        findings.checked.append(
            f"optimum-rbln {interpreter.version} loads the model, and its graphs run over our operators"
        )
    else:
        findings.not_checked.append("the vendor's loader and graph: optimum-rbln is not installed (see --sdk-python)")
    if runnable is None:
        findings.not_checked.append("the logits: the simulator runs only the families that can be quantized")
    findings.not_checked.append("the closed compiler, and the model on an NPU")
    if runnable is None:
        return findings

    simulator = Simulator(
        runnable,
        length=graph.max_seq_len or 0,
        chunk=graph.prefill_chunk_size or 0,
        batch=graph.batch_size or 1,
        partition=graph.kvcache_partition_len,
        masked=graph.use_attention_mask,
    )
    outputs = "hidden states" if simulator.headless else "logits"
    if not _simulate(simulator, prompts, tokens).isfinite().all():
        raise RblnQuantError(f"The simulator's {outputs} are not finite. Check the scales with `rbln-quant evaluate`.")
    phases = "chunked prefill" if simulator.headless else "chunked prefill and decode"
    findings.checked.append(f"the simulator gives finite {outputs} through {phases}")
    if theirs is None:
        return findings

    simulator.round_inputs(False)  # the vendor's layers clamp their inputs but never round them
    ours = _simulate(simulator, prompts, tokens)
    findings.error = error = float(((theirs - ours).norm(dim=-1) / ours.norm(dim=-1)).max())
    tolerance = TOLERANCE[runnable.kv_cache]
    if not error <= tolerance:
        raise RblnQuantError(
            f"The {outputs} of optimum-rbln {interpreter.version} differ from the simulator's by {error:.2g}, where "
            f"at most {tolerance} is expected. The SDK would compile another model than this checkpoint describes: "
            "do not compile it. See docs/verification.md for the known causes."
        )
    call = "forward pass" if simulator.headless else "generate"
    findings.checked.append(f"the vendor's {call} matches the simulator's {outputs} to {error:.1e}")
    return findings
