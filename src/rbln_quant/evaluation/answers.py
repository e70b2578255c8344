"""Greedy answers to the same prompts, and how a model's differ from the reference's."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from ..data.chats import shared_length
from ..data.columns import spelled
from ..data.prompts import Prompt, tool_names
from ..data.tokenizer import generation_settings
from ..notes import Note
from ..progress import track
from ..results import AnswerPair, Answers
from ..runtime.loading import ModelLoader
from .thoughts import without_thoughts
from .tool_calls import Call, tool_calls

_BATCH, _BATCH_TOKENS = 64, 1 << 15  # the most sequences that are answered together, and their most tokens
_RUN, _SHORTEST_LOOP, _REPEATED = 4, 16, 0.75
_EXAMPLES = 4  # to built-in prompts, and as many to the user's


@dataclass(frozen=True)
class Reply:
    tokens: list[int]  # without the one that ended it
    finished: bool
    calls: list[Call]

    @property
    def loops(self) -> bool:
        """It does not end, and most runs of tokens in its second half have come before."""
        if self.finished or len(self.tokens) < _SHORTEST_LOOP:
            return False
        runs = [tuple(self.tokens[start : start + _RUN]) for start in range(len(self.tokens) - _RUN + 1)]
        first, second = runs[: len(runs) // 2], runs[len(runs) // 2 :]
        return len(set(second) - set(first)) < (1 - _REPEATED) * len(second)


def _batches(prompts: Sequence[Prompt], new_tokens: int) -> Iterator[list[int]]:
    """Their numbers. The longest come first, and each with its like, since padding costs as much as text."""
    left = sorted(range(len(prompts)), key=lambda number: -len(prompts[number].ids))
    while left:
        size = max(1, min(_BATCH, _BATCH_TOKENS // (len(prompts[left[0]].ids) + new_tokens)))
        yield left[:size]
        left = left[size:]


def most_cached_tokens(prompts: Sequence[Prompt], new_tokens: int) -> int:
    sizes = (len(batch) * (len(prompts[batch[0]].ids) + new_tokens) for batch in _batches(prompts, new_tokens))
    return max(sizes, default=0)


def _generate(model: Any, prompts: list[list[int]]) -> list[list[int]]:
    width, padding = max(map(len, prompts)), model.generation_config.pad_token_id
    ids = torch.tensor([[padding] * (width - len(each)) + each for each in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in prompts], device=model.device)
    return model.generate(input_ids=ids, attention_mask=mask)[:, width:].tolist()


def answer(
    loader: ModelLoader, prompts: Sequence[Prompt], tokenizer: Any, *, new_tokens: int, device: torch.device
) -> list[Reply]:
    """With no penalty on repetition, whatever the model's own settings, since that would hide what rounding did."""
    ends, replies = generation_settings(loader.source, tokenizer)["eos_token_id"], {}
    with loader.whole(device) as model:
        model.generation_config = transformers.GenerationConfig(
            do_sample=False, max_new_tokens=new_tokens, eos_token_id=ends or None, pad_token_id=ends[0] if ends else 0
        )
        title = f"Answering with {loader.source.checkpoint.folder.name}"
        for numbers in track(list(_batches(prompts, new_tokens)), title, unit="step"):
            for number, tokens in zip(numbers, _generate(model, [prompts[each].ids for each in numbers]), strict=True):
                length = next((place for place, token in enumerate(tokens) if token in ends), len(tokens))
                said = tokenizer.decode(tokens[:length], clean_up_tokenization_spaces=False)
                answered = without_thoughts(tokenizer.decode(prompts[number].ids), said, tokenizer)
                calls = tool_calls(answered, tool_names(prompts[number].chat.tools))
                replies[number] = Reply(tokens[:length], finished=length < len(tokens), calls=calls)
    return [replies[number] for number in range(len(prompts))]


def _share(marks: Sequence[float]) -> float | None:
    return statistics.fmean(marks) if marks else None


def _faults(ours: Reply, theirs: Reply | None) -> list[str]:
    found = []
    if ours.loops and not (theirs and theirs.loops):
        found.append("it loops")
    elif not ours.finished and (not theirs or theirs.finished):
        found.append("it does not end")
    if theirs and ours.calls != theirs.calls:
        found.append("its tool call differs" if ours.calls else "it has no tool call that parses")
    return found


@dataclass(frozen=True)
class ComparedAnswers:
    prompts: Sequence[Prompt]
    ours: Sequence[Reply]
    theirs: Sequence[Reply]  # empty without a reference

    def marks(self, replies: Sequence[Reply]) -> dict[str, list[float]]:
        """For each prompt to which a measure applies."""
        with_tools = [reply for reply, prompt in zip(replies, self.prompts, strict=False) if prompt.chat.tools]
        return {
            "finished": [float(reply.finished) for reply in replies],
            "looped": [float(reply.loops) for reply in replies],
            "parsed": [float(bool(reply.calls)) for reply in with_tools],
            "length": [float(len(reply.tokens)) for reply in replies],
        }

    @property
    def matched(self) -> list[float]:
        pairs = zip(self.ours, self.theirs, strict=False)
        return [float(ours.calls == theirs.calls) for ours, theirs in pairs if ours.calls or theirs.calls]

    def _pair(self, number: int, tokenizer: Any) -> AnswerPair:
        prompt, ours, theirs = self.prompts[number], self.ours[number], self.theirs[number] if self.theirs else None
        candidate, reference = (tokenizer.decode(each.tokens) if each else "" for each in (ours, theirs))
        shared = shared_length(candidate, reference)
        return AnswerPair(
            built_in=prompt.built_in,
            prompt=spelled(prompt.chat.messages[-1]["content"]),
            shared=candidate[:shared],
            candidate=candidate[shared:],
            reference=reference[shared:] if theirs else None,
            faults=_faults(ours, theirs),
        )

    def _examples(self, tokenizer: Any) -> list[AnswerPair]:
        """Those with faults, and then those that part soonest."""
        pairs = [self._pair(number, tokenizer) for number in range(len(self.prompts))]
        pairs.sort(key=lambda pair: (-len(pair["faults"]), pair["candidate"] == pair["reference"], len(pair["shared"])))
        own, built_in = ([pair for pair in pairs if pair["built_in"] == which] for which in (False, True))
        return own[:_EXAMPLES] + built_in[:_EXAMPLES]

    def measures(self, tokenizer: Any, new_tokens: int) -> Answers:
        ours, theirs = self.marks(self.ours), self.marks(self.theirs)
        pairs = [(a.tokens, b.tokens) for a, b in zip(self.ours, self.theirs, strict=False)]
        partings = [shared_length(a, b) for a, b in pairs if a != b]
        return Answers(
            prompts=len(self.prompts),
            max_new_tokens=new_tokens,
            finished=statistics.fmean(ours["finished"]),
            reference_finished=_share(theirs["finished"]),
            looped=statistics.fmean(ours["looped"]),
            reference_looped=_share(theirs["looped"]),
            length=statistics.fmean(ours["length"]),
            reference_length=_share(theirs["length"]),
            tool_prompts=len(ours["parsed"]),
            tool_calls_parsed=_share(ours["parsed"]),
            reference_tool_calls_parsed=_share(theirs["parsed"]),
            tool_calls_matched=_share(self.matched),
            identical=_share([a == b for a, b in pairs]),
            first_difference=statistics.median(partings) if partings else None,
            examples=self._examples(tokenizer),
        )

    def notes(self) -> Iterator[Note]:
        """On what the reference's answers leave untested."""
        marks = self.marks(self.theirs)
        if marks["finished"] and statistics.fmean(marks["finished"]) < 0.5:
            yield Note("long_answers", "Most of the reference's answers were cut off too. Raise --max-new-tokens.")
        if marks["parsed"] and not any(marks["parsed"]):
            yield Note("no_calls", "The reference made no tool call that parses, so tool calls went untested.")
