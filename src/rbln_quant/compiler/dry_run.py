"""The dry run: the simulator, and beside it the vendor's own loader, graph and `generate` over our operators."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from ..errors import RblnQuantError
from ..runtime.loading import Runnable
from .interpreter import Interpreter
from .options import FLASH, Options
from .simulator import Simulator

_STEPS = 4
# Relative L2 error of the logits. With an fp8 cache, a last-bit difference can flip a key's rounding.
TOLERANCE = {"fp16": 1e-3, "fp8": 5e-2}


def _prompts(options: Options, vocabulary: int) -> list[list[int]]:
    """Seeded token ids of different lengths, which spill into a second chunk where there is one."""
    longest = min((options.prefill_chunk_size or 0) + 9, (options.max_seq_len or 0) - _STEPS)
    random = torch.Generator().manual_seed(0)
    lengths = [max(1, longest - 7 * slot) for slot in range(options.batch_size or 1)]
    return [torch.randint(1, vocabulary, (length,), generator=random).tolist() for length in lengths]


def _simulate(simulator: Simulator, prompts: list[list[int]], tokens: list[list[int]] | None) -> torch.Tensor:
    """Logits [batch, steps, vocabulary], along `tokens` or else greedily."""
    logits = [torch.cat([simulator.prefill(prompt, slot) for slot, prompt in enumerate(prompts)])]
    for step in range(_STEPS - 1):
        logits.append(simulator.decode([row[step] for row in tokens] if tokens else logits[-1].argmax(-1).tolist()))
    return torch.stack(logits, 1)


def dry_run(
    runnable: Runnable | None, options: Options, interpreter: Interpreter, request: dict[str, Any]
) -> tuple[list[str], float | None]:
    """What was checked, and the error of the vendor's logits against the simulator's if both ran."""
    checked, prompts = [], _prompts(options, runnable.source.architecture.vocabulary) if runnable else []
    tokens = theirs = None
    if interpreter.version:
        if options.attn_impl == FLASH:  # only the real compiler can size the cache by itself
            per_sequence = (options.max_seq_len or 0) // (options.kvcache_block_size or 1)
            request = request | {
                "options": request["options"] | {"kvcache_num_blocks": per_sequence * (options.batch_size or 1)}
            }
        with tempfile.TemporaryDirectory() as folder:
            file, devices = Path(folder) / "logits.safetensors", options.num_devices or 1
            answer = interpreter.run(
                "dry_run", **request, devices=devices, prompts=prompts, steps=_STEPS, logits=str(file)
            )
            tokens, theirs = answer["tokens"], load_file(file)["logits"].clone() if prompts else None
        checked.append(f"optimum-rbln {interpreter.version} loads the model, and its graphs run over our operators")
    if runnable is None:
        return checked, None

    sizes = (options.max_seq_len or 0, options.prefill_chunk_size or 0, options.batch_size or 1)
    simulator = Simulator(runnable, *sizes, options.kvcache_partition_len, options.use_attention_mask)
    if not _simulate(simulator, prompts, tokens).isfinite().all():
        raise RblnQuantError("The simulator's logits are not finite. Check the scales with `rbln-quant evaluate`.")
    checked.append("the simulator gives finite logits through chunked prefill and decode")
    if theirs is None:
        return checked, None

    simulator.round_inputs(False)  # the vendor's layers clamp their inputs but never round them
    ours = _simulate(simulator, prompts, tokens)
    error = float(((theirs - ours).norm(dim=-1) / ours.norm(dim=-1)).max())
    tolerance = TOLERANCE[runnable.plan.scheme.kv_caches if runnable.plan else "fp16"]
    if not error <= tolerance:
        raise RblnQuantError(
            f"The logits of optimum-rbln {interpreter.version} differ from the simulator's by {error:.2g}, where at "
            f"most {tolerance} is expected. The SDK would compile another model than this checkpoint describes: "
            "do not compile it. See docs/verification.md for the known causes."
        )
    return [*checked, f"the vendor's generate matches the simulator's logits to {error:.1e}"], error
