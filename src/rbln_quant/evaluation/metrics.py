"""What scoring keeps of a model, as a few sums or an embedding for each window, and the measures made of them."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..data.windows import UNCOUNTED
from ..errors import RblnQuantError
from ..formats.companions import SentenceModules
from ..notes import Note
from ..results import Measures, PositionBucket, Recall
from .intervals import kl_interval, percentiles
from .passages import Passages
from .streams import ScoredModel, Stream, added

if TYPE_CHECKING:
    from .answers import ComparedAnswers
    from .tasks import Outcome

_LOGIT_VALUES = 1 << 24  # scored at a time
_STRETCHES = 8


def not_finite(what: str) -> RblnQuantError:
    return RblnQuantError(f"The {what} are not finite on this text. Check the checkpoint's scales and the reference.")


def by_token(parts: dict[str, Stream], reference: Stream | None, batch: int, targets: Tensor) -> dict[str, Tensor]:
    """The losses, top-1 agreement, and each kind of rounding's KL, for the tokens that count."""
    counted, whole = targets[:, 1:] != UNCOUNTED, list(parts)[-1]
    step = max(1, _LOGIT_VALUES // parts[whole].runner.source.architecture.vocabulary)
    streams = {"reference": reference, **parts} if reference else {whole: parts[whole]}
    hidden = {name: stream.states[batch][:, :-1][counted].split(step) for name, stream in streams.items()}
    found = defaultdict(list)
    for piece, wanted in enumerate(targets[:, 1:][counted].split(step)):
        logs = {name: stream.runner.logits(hidden[name][piece]).log_softmax(-1) for name, stream in streams.items()}
        wanted = wanted[:, None].to(logs[whole].device)
        found["loss"].append(-logs[whole].gather(1, wanted)[:, 0])
        found["right"].append(logs[whole].argmax(-1) == wanted[:, 0])
        if reference:
            theirs = logs["reference"]
            found["reference_right"].append(theirs.argmax(-1) == wanted[:, 0])
            found["reference_loss"].append(-theirs.gather(1, wanted)[:, 0])
            found["top1"].append(logs[whole].argmax(-1) == theirs.argmax(-1))
            chances = theirs.exp()
            for part in parts:
                found[part].append((theirs - logs[part]).mul_(chances).sum(-1))
    return {name: torch.cat(values).cpu().double() for name, values in found.items()}


@dataclass
class MetricAccumulator:
    """One model on one kind of input. It grows by a number for each token, and a few for each window."""

    parts: list[str]  # the kinds of rounding; each has those before it too
    tokens: int = 0
    # Plain arrays, since many small tensors that live long keep the heap from reusing the space between them.
    _sums: dict[str, array] = field(default_factory=lambda: defaultdict(lambda: array("d")))  # by window
    _by_position: dict[str, Tensor] = field(default_factory=dict)
    _token_kls: array = field(default_factory=lambda: array("f"))

    def _add_by_position(self, name: str, values: Tensor) -> None:
        both = [self._by_position.get(name, values[:0]), values]
        self._by_position[name] = pad_sequence(both).sum(1)

    def add(self, found: dict[str, Tensor], targets: Tensor) -> None:
        counted = targets[:, 1:] != UNCOUNTED
        if not all(values.isfinite().all() for values in found.values()):
            raise not_finite("logits")
        self.tokens += int((targets != UNCOUNTED).sum())
        self._sums["count"].extend(counted.sum(1).tolist())
        for name, values in found.items():
            laid_out = values.new_zeros(counted.shape).masked_scatter(counted, values)
            self._sums[name].extend(laid_out.sum(1).tolist())
            if name in self.parts:
                self._add_by_position(name, laid_out.sum(0))
        if self.parts[-1] in found:
            self._add_by_position("count", counted.sum(0).double())
            self._token_kls.extend(found[self.parts[-1]].tolist())

    def _by_window(self, name: str) -> Tensor:
        return torch.tensor(self._sums[name], dtype=torch.float64)

    @property
    def counts(self) -> Tensor:
        return self._by_window("count")

    @property
    def kls(self) -> Tensor:
        """Each window's sum."""
        return self._by_window(self.parts[-1])

    def _mean(self, name: str) -> Tensor:
        return self._by_window(name).sum() / self.counts.sum()

    def measures(self) -> Measures:
        measures = no_measures(self.tokens, len(self.counts))
        measures["perplexity"] = float(self._mean("loss").exp())
        if self._token_kls:
            measures["reference_perplexity"] = float(self._mean("reference_loss").exp())
            measures["kl"] = max(0.0, float(self._mean(self.parts[-1])))
            measures["kl_interval"] = kl_interval(self.kls, self.counts)
            measures["kl_percentiles"] = percentiles(torch.tensor(self._token_kls))
            measures["top1"] = float(self._mean("top1"))
            measures["kl_by_source"] = added({part: float(self._mean(part)) for part in self.parts})
        return measures

    def by_position(self) -> list[PositionBucket]:
        """A token's position is that of the last one that it is predicted from."""
        if not self._by_position:
            return []
        length, stretches = len(self._by_position[self.parts[-1]]), []
        for start, stop in pairwise(sorted({length * n // _STRETCHES for n in range(_STRETCHES + 1)})):
            count = self._by_position["count"][start:stop].sum()
            if not count:  # in chats, where only the answers are scored
                continue
            means = {part: float(self._by_position[part][start:stop].sum() / count) for part in self.parts}
            stretches.append(
                PositionBucket(start=start, stop=stop, kl=max(0.0, means[self.parts[-1]]), kl_by_source=added(means))
            )
        return stretches


@dataclass
class RecallTally:
    """A fact is recalled if each token of it is the likeliest, so that greedy decoding would give it."""

    by_fact: MetricAccumulator  # in which each fact takes the place of a window, as they are many and independent
    _marks: dict[str, list[bool]] = field(default_factory=lambda: defaultdict(list))
    _length: int = 0

    def add(self, found: dict[str, Tensor], targets: Tensor) -> None:
        counted = targets != UNCOUNTED
        sizes = (counted & ~counted.roll(1, 1))[counted].cumsum(0).unique_consecutive(return_counts=True)[1].tolist()
        facts = pad_sequence(targets[counted].split(sizes), batch_first=True, padding_value=UNCOUNTED)
        self.by_fact.add(found, F.pad(facts, (1, 0), value=UNCOUNTED))
        self._length = targets.shape[1]
        for name in found.keys() & {"right", "reference_right"}:
            self._marks[name] += [bool(fact.all()) for fact in found[name].split(sizes)]

    def measures(self) -> Recall | None:
        ours, theirs = self._marks["right"], self._marks["reference_right"]
        if not ours:
            return None
        return Recall(
            facts=len(ours),
            length=self._length,
            recalled=fmean(ours),
            reference_recalled=fmean(theirs) if theirs else None,
        )


def no_measures(tokens: int, windows: int) -> Measures:
    return Measures(
        tokens=tokens,
        windows=windows,
        perplexity=None,
        reference_perplexity=None,
        kl=None,
        kl_interval=None,
        kl_percentiles=None,
        top1=None,
        kl_by_source=None,
    )


def _pool(hidden: Tensor, mode: str) -> Tensor:
    """[batch, tokens, channels] without padding, to [batch, channels]."""
    length = hidden.shape[1]
    match mode:
        case "lasttoken":
            return hidden[:, -1]
        case "cls":
            return hidden[:, 0]
        case "max":
            return hidden.amax(1)
        case "mean_sqrt_len_tokens":
            return hidden.sum(1) / length**0.5
        case "weightedmean":
            weights = torch.arange(1, length + 1, device=hidden.device)
            return (hidden * weights[:, None]).sum(1) / weights.sum()
    return hidden.mean(1)


def _embeddings(stream: Stream, modes: Sequence[str]) -> Tensor:
    batches = []
    for hidden in map(stream.runner.last_hidden_state, stream.states):
        batches.append(torch.cat([_pool(hidden, mode) for mode in modes], dim=1))
    return torch.cat(batches)


def cosines(stream: Stream, reference: Stream, modes: Sequence[str]) -> Tensor:
    return F.cosine_similarity(_embeddings(stream, modes), _embeddings(reference, modes)).cpu()


@dataclass
class Observed:
    """One model's figures for each window and question, in the same order for every model, so that they pair up."""

    subject: ScoredModel
    modules: SentenceModules | None  # if its embeddings are compared
    text: MetricAccumulator
    images: MetricAccumulator
    by_kind: dict[str, MetricAccumulator]  # of the text
    built_in: MetricAccumulator  # its kinds together, but for recall
    passages: Passages
    recall: RecallTally
    answers: "ComparedAnswers | None" = None
    notes: list[Note] = field(default_factory=list)
    cosines: list[Tensor] = field(default_factory=list)
    tasks: dict[str, "Outcome"] = field(default_factory=dict)
