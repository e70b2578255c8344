"""The places where a model's next token moved most, with what it and the reference would have said."""

from collections import defaultdict
from typing import Any

from torch import Tensor

from ..data.chats import shared_length
from ..data.windows import UNCOUNTED
from ..results import BUILT_IN_KINDS, NextToken, Passage, significant
from .samples import Batch
from .streams import Stream

_KEPT = 2  # of each kind, from different batches
_CONTEXT, _CHOICES = 48, 3  # tokens


class Passages:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._by_kind: dict[str, list[Passage]] = defaultdict(list)

    def _text(self, ids: list[int]) -> str:
        if self._tokenizer is None:
            return "".join(f" {token}" for token in ids)
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def _likeliest(self, stream: Stream, hidden: Tensor, context: list[int]) -> list[NextToken]:
        """Each is decoded after the context, since some tokenizers drop the space that opens a text."""
        top, before, found = stream.runner.logits(hidden[None])[0].softmax(0).topk(_CHOICES), self._text(context), []
        for probability, token in zip(top.values.tolist(), top.indices.tolist(), strict=True):
            text = self._text([*context, token])
            found.append(NextToken(text=text[shared_length(before, text) :], probability=significant(probability)))
        return found

    def see(self, batch: Batch, kls: Tensor, *, number: int, ours: Stream, theirs: Stream) -> None:
        """`kls` are of the batch's tokens that count, and `number` is its place in the streams."""
        kept, kl = self._by_kind[batch.kind], significant(float(kls.max()))
        if kl <= 0 or (len(kept) == _KEPT and kl <= kept[-1]["kl"]):
            return
        row, place = (batch.targets[:, 1:] != UNCOUNTED).nonzero()[kls.argmax()].tolist()
        context = batch.inputs["input_ids"][row, : place + 1][-_CONTEXT:].tolist()
        candidate, reference = (
            self._likeliest(each, each.states[number][row, place], context) for each in (ours, theirs)
        )
        kept.append(
            Passage(
                kind=batch.kind,
                built_in=batch.kind in BUILT_IN_KINDS,
                kl=kl,
                context=self._text(context).strip("\N{REPLACEMENT CHARACTER}"),
                candidate=candidate,
                reference=reference,
            )
        )
        self._by_kind[batch.kind] = _worst_first(kept)[:_KEPT]

    def found(self) -> list[Passage]:
        return _worst_first([passage for kept in self._by_kind.values() for passage in kept])


def _worst_first(passages: list[Passage]) -> list[Passage]:
    return sorted(passages, key=lambda passage: -passage["kl"])
