"""Whether a server's answers are those of a folder's model, and where the two part.

It runs twice: in float32, and with every result rounded to bfloat16. The distance between those two is what honest
16-bit arithmetic does to this model on these tokens, with every fp8 rounding that it flips.
"""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..data.chats import Chat, UnusableChat, rendered
from ..data.tokenizer import load_tokenizer
from ..errors import RblnQuantError
from ..options.commands import VerifyOptions
from ..progress import track
from ..results import Agreement, Answer, Recording, significant
from ..runtime.device import float32_arithmetic, resolve_device
from ..runtime.loading import ModelLoader
from ..runtime.ranks import Ranks
from ..runtime.runner import Runner
from ..runtime.states import States, Store
from .metrics import not_finite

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
    model: ModelLoader, answers: dict[int, tuple[Answer, list[int]]], *, device: torch.device, memory: int
) -> list[Replayed]:
    """`answers` has each prompt's answer and token ids, by its number."""
    runner, found = Runner(model.source, device), []
    batches = [{"input_ids": torch.tensor([ids + answer["tokens"][:-1]])} for answer, ids in answers.values()]
    with tempfile.TemporaryDirectory(prefix="rbln-quant-") as folder:
        store = Store(Path(folder), memory, device)
        exact = States(store, runner.embed(batches))
        rounded = States(store, exact)
        for index in track(range(model.source.architecture.layers), "Running the layers"):
            module = runner.build(model.block(index), dynamic=model.dynamic)
            runner.advance(module, index, exact, runner.run_experts(module, index, exact, Ranks()))
            with _Bfloat16():
                runner.advance(module, index, rounded, runner.run_experts(module, index, rounded, Ranks()))

        for batch, (number, (answer, ids)) in enumerate(answers.items()):
            logits = [runner.logits(states[batch][0, len(ids) - 1 :]).cpu() for states in (exact, rounded)]
            logs, others = (x.log_softmax(-1).clamp(min=_LOWEST) for x in (logits[0], logits[1].bfloat16().float()))
            if not (logs.isfinite().all() and others.isfinite().all()):
                raise not_finite("simulator's logits")
            gaps, noise = torch.tensor(list(_distances(logs, others, answer["top"]))).T
            chosen = logs.gather(1, torch.tensor(answer["tokens"])[:, None])[:, 0]
            found.append(Replayed(answer, number, ids, gaps=gaps, noise=noise, chosen=chosen, best=logs.argmax(-1)))
    return found


_ONE_ANSWER = 2.5  # times the tolerance, since a mean over one answer's few tokens varies more
_SHOWN = 12  # tokens of text before the place where the two part
_CAUSES = {
    "all": "it has other weights or scales, another quantization of them, or another config",
    "text": "it has other weights, or mixes up the requests of a batch",
    "chat": "it has another chat template, or mixes up the requests of a batch",
    "long": "its RoPE settings, its sliding window or its KV cache differ",
}


@dataclass
class Findings:
    agreement: dict[str, Agreement] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)  # which hold no text of the prompts or answers
    details: list[str] = field(default_factory=list)  # which do


def _prompt_ids(answer: Answer, tokenizer: Any, time: datetime) -> list[int]:
    """As the folder's own tokenizer and template make them."""
    request = answer["request"]
    if answer["kind"] != "chat":
        prompt = request["prompt"]
        return prompt if isinstance(prompt, list) else tokenizer(prompt, verbose=False).input_ids
    chat = Chat(
        request["messages"],
        request.get("tools"),
        {**request.get("chat_template_kwargs", {}), "strftime_now": time.strftime},
    )
    try:
        text = rendered(chat, tokenizer, prompting=True)
    except UnusableChat as error:
        raise RblnQuantError(f"The server answered a chat that this folder cannot read: {error}.") from None
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids


def _first_difference(ours: list[int], theirs: list[int]) -> int:
    pairs = enumerate(zip(ours, theirs, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(ours), len(theirs)))


def _same_prompts(
    recording: Recording, tokenizer: Any, findings: Findings, *, server_writes_chats: bool
) -> dict[int, tuple[Answer, list[int]]]:
    """The answers to prompts that both sides read alike."""
    same, time = {}, datetime.fromisoformat(recording["time"])
    for number, answer in enumerate(recording["answers"], 1):
        theirs = answer["prompt_ids"]
        if theirs and answer["kind"] == "chat" and server_writes_chats:
            same[number] = (answer, theirs)
            continue
        # A template may write the date, which is another in the server's time zone.
        readings = (_prompt_ids(answer, tokenizer, time + timedelta(days)) for days in (0, -1, 1))
        alike = next((ids for ids in readings if len(ids) == answer["prompt_tokens"] and theirs in (None, ids)), None)
        if alike is not None:
            same[number] = (answer, alike)
            continue
        ours = _prompt_ids(answer, tokenizer, time)
        counts = f"it reads prompt {number} as {answer['prompt_tokens']} tokens, and this folder as {len(ours)}"
        if theirs:
            counts += f", which part at token {_first_difference(ours, theirs) + 1}"
        if answer["kind"] != "chat":
            raise RblnQuantError(
                f"The server has another model's tokenizer: {counts}. Check --url and --model, or give the folder "
                "that it serves."
            )
        if not findings.failures:
            findings.failures.append(f"the server has another chat template: {counts}")
            findings.details.append(f"This folder's template gives {tokenizer.decode(ours)!r}.")
            findings.details += [f"The server's gives {tokenizer.decode(theirs)!r}."] if theirs else []
    return same


def _agreement(answers: list[Replayed]) -> Agreement:
    tokens = torch.tensor([token for each in answers for token in each.answer["tokens"]])
    return Agreement(
        prompts=len(answers),
        longest_prompt=max(len(each.prompt_ids) for each in answers),
        tokens=len(tokens),
        gap=significant(float(torch.cat([each.gaps for each in answers]).mean())),
        noise=significant(float(torch.cat([each.noise for each in answers]).mean())),
        top1=significant(float((torch.cat([each.best for each in answers]) == tokens).float().mean())),
    )


def _parting(each: Replayed, limit: float, tokenizer: Any) -> tuple[str, str]:
    """The first token that is further off than the limit: without any text, and with it."""
    place, tokens = int((each.gaps > limit).byte().argmax()), each.answer["tokens"]
    where = f"token {place + 1} of the answer to prompt {each.number} ({each.answer['kind']})"
    before, token = tokenizer.decode((each.prompt_ids + tokens[:place])[-_SHOWN:]), tokens[place]
    theirs = each.answer["top"][place].get(str(token), torch.nan)
    return f"they part at {where}, by {each.gaps[place]:.3g} nats", (
        f"After {before!r}, the server says {tokenizer.decode([token])!r} with a log-probability of {theirs:.3f}. The "
        f"simulator gives that {each.chosen[place]:.3f}, and would say {tokenizer.decode([int(each.best[place])])!r}."
    )


def agreement(model: ModelLoader, recording: Recording, options: VerifyOptions) -> Findings:
    tokenizer, findings = load_tokenizer(model.source), Findings()
    by_server = model.source.architecture.spec.server_writes_chats
    prompts = _same_prompts(recording, tokenizer, findings, server_writes_chats=by_server)
    if not prompts:
        return findings
    answers = replay(model, prompts, device=resolve_device(options.device), memory=options.memory)
    findings.agreement["all"] = whole = _agreement(answers)
    for kind in dict.fromkeys(each.answer["kind"] for each in answers):
        findings.agreement[kind] = _agreement([each for each in answers if each.answer["kind"] == kind])

    def limit(each: Replayed) -> float:
        return options.tolerance * max(float(each.noise.mean()), whole["noise"])

    apart = [each for each in answers if each.gaps.mean() > _ONE_ANSWER * limit(each)]
    if whole["gap"] <= options.tolerance * whole["noise"] and not apart:
        return findings
    kinds = {each.answer["kind"] for each in apart}
    first = apart[0] if apart else max(answers, key=lambda each: float(each.gaps.mean()) / limit(each))
    scope, shown = (kinds.pop(), _agreement(apart)) if len(kinds) == 1 else ("all", whole)
    place, detail = _parting(first, min(_ONE_ANSWER * limit(first), 0.99 * float(first.gaps.max())), tokenizer)
    findings.failures.append(
        f"on {shown['prompts']} of {whole['prompts']} prompts the server is {shown['gap']:.3g} nats from the "
        f"simulator, where 16-bit arithmetic explains {shown['noise']:.3g}, and {place}. Probably {_CAUSES[scope]}"
    )
    findings.details.append(detail)
    return findings
