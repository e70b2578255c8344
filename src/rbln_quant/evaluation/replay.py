"""The simulator's log-probabilities along a server's own tokens, a layer at a time.

It runs twice: in float32, and with every result rounded to bfloat16. The distance between those two is what honest
16-bit arithmetic does to this model on these tokens, with every fp8 rounding that it flips.
"""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..progress import track
from ..results import Answer
from ..runtime.device import float32_arithmetic
from ..runtime.loading import Runnable
from ..runtime.runner import Runner
from ..runtime.states import States, Store
from .tally import not_finite

_LOWEST = -50.0  # log-probability that is told from a lower one; vLLM sends -9999 for none


class _Bfloat16(TorchFunctionMode):
    """Rounds each new float32 tensor. Real bfloat16 products would take a hundred times as long on many CPUs."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_new = isinstance(result, Tensor) and result._base is None and not any(result is each for each in args)
        return result.bfloat16().float() if is_new and result.dtype == torch.float32 else result


@dataclass(frozen=True)
class Replayed:
    """One answer. The tensors have a value for each of its tokens."""

    answer: Answer
    number: int  # of its prompt, from 1
    prompt_ids: list[int]
    gaps: Tensor  # the server's mean distance from the simulator, over the server's top tokens
    noise: Tensor  # the same for the simulator in bfloat16
    chosen: Tensor  # the simulator's log-probability of the server's token
    best: Tensor  # the simulator's own likeliest token


def _distances(logs: Tensor, others: Tensor, top: list[dict[str, float]]) -> Iterator[tuple[float, float]]:
    for ours, rounded, step in zip(logs, others, top, strict=True):
        ids, theirs = list(map(int, step)), torch.tensor(list(step.values())).clamp(min=_LOWEST)
        yield float((theirs - ours[ids]).abs().mean()), float((rounded[ids] - ours[ids]).abs().mean())


@float32_arithmetic()
@torch.no_grad()
def replay(
    model: Runnable, answers: dict[int, tuple[Answer, list[int]]], *, device: torch.device, memory: int
) -> list[Replayed]:
    """`answers` has each prompt's answer and token ids, by its number."""
    runner, found = Runner(model.source, device), []
    batches = [{"input_ids": torch.tensor([ids + answer["tokens"][:-1]])} for answer, ids in answers.values()]
    with tempfile.TemporaryDirectory(prefix="rbln-quant-") as folder:
        store = Store(Path(folder), memory, device)
        exact = States(store, runner.embed(batches))
        rounded = States(store, exact)
        for index in track(range(len(model.source.blocks)), "Running the layers"):
            module = runner.build(model.block(index), dynamic=model.dynamic)
            for batch in range(len(batches)):
                exact[batch] = runner.run(module, index, exact[batch], batch)
                hidden = rounded[batch]
                with _Bfloat16():
                    hidden = runner.run(module, index, hidden, batch)
                rounded[batch] = hidden

        for batch, (number, (answer, ids)) in enumerate(answers.items()):
            logits = [runner.logits(states[batch][0, len(ids) - 1 :]).cpu() for states in (exact, rounded)]
            logs, others = (x.log_softmax(-1).clamp(min=_LOWEST) for x in (logits[0], logits[1].bfloat16().float()))
            if not (logs.isfinite().all() and others.isfinite().all()):
                raise not_finite("simulator's logits")
            gaps, noise = torch.tensor(list(_distances(logs, others, answer["top"]))).T
            chosen = logs.gather(1, torch.tensor(answer["tokens"])[:, None])[:, 0]
            found.append(Replayed(answer, number, ids, gaps=gaps, noise=noise, chosen=chosen, best=logs.argmax(-1)))
    return found
