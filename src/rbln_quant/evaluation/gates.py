"""Which of two checkpoints is closer to the reference, and why one fails its gates. A gate covers every measure."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations
from statistics import fmean

import torch
from torch import Tensor

from ..errors import some
from ..notes import Note
from ..options.scoring import ScoringOptions
from ..results import BUILT_IN_KINDS, COSINE_LIMITS, Difference, Pair, Scores
from .answers import ComparedAnswers
from .intervals import Ratio, exact_paired_test, mean_interval
from .metrics import MetricAccumulator, Observed


def _difference(
    measure: str, mean: Tensor, interval: list[float] | None, *, if_lower: str, if_higher: str
) -> Difference:
    better = None
    if interval and interval[1] < 0:
        better = if_lower
    elif interval and interval[0] > 0:
        better = if_higher
    return Difference(measure=measure, difference=float(mean), interval=interval, better=better)


def score_difference(measure: str, scores: Mapping[str, Tensor], *, are_marks: bool = False) -> Difference:
    """Of two checkpoints' scores, of which higher is better. Marks that are right or wrong get the exact test."""
    (first, ours), (second, theirs) = scores.items()
    difference = partial(_difference, measure, (ours - theirs).mean(), if_lower=second, if_higher=first)
    if are_marks and set(torch.cat([ours, theirs]).tolist()) <= {0, 1}:
        p_value, interval = exact_paired_test(ours, theirs)
        return {**difference(interval), "p_value": p_value}
    return difference(mean_interval(ours - theirs, torch.ones_like(ours)))


def _differences(first: str, second: str, observed: Mapping[str, Observed]) -> Iterator[Difference]:
    """The main measure comes first."""
    ours, theirs = observed[first], observed[second]

    if ours.cosines and theirs.cosines:
        yield score_difference("cosine", {first: torch.cat(ours.cosines), second: torch.cat(theirs.cosines)})
    for measure, a, b in (("kl", ours.text, theirs.text), ("image_kl", ours.images, theirs.images)):
        if a.tokens:
            mean, interval = (a.kls - b.kls).sum() / a.counts.sum(), mean_interval(a.kls - b.kls, a.counts)
            yield _difference(measure, mean, interval, if_lower=first, if_higher=second)
    for task, outcome in ours.tasks.items():
        marks = {first: torch.tensor(outcome.by_question), second: torch.tensor(theirs.tasks[task].by_question)}
        yield score_difference(task, marks, are_marks=True)


def pairs(observed: Mapping[str, Observed]) -> list[Pair]:
    found = []
    for first, second in combinations(observed, 2):
        differences = list(_differences(first, second, observed))
        distinguishable = differences[0]["better"] is not None
        found.append(Pair(first=first, second=second, distinguishable=distinguishable, differences=differences))
    return found


NO_WORSE = 1.1  # times the other's loss
_SHOWN_WORSE = "which is measurably worse than --no-worse allows"
_NOISE = 1e-7  # of float32 in one token's loss, so that exact models are equal
_VOIDING = {
    "other_tokenizer": "its tokenizer or processor does not read the data as the reference's does",
    "other_template": "its chat template does not write chats as the reference's does",
    "long_thoughts": "the reference gave too few answers to judge a task by: raise --max-new-tokens",
    "damaged": "its weights are not as they were written",
}


def _failure(code: str, text: str, shared: str | None = None) -> Note:
    return Note(code, text, severity="failure", shared=shared)


def _kl_failures(scores: Scores, limit: float) -> Iterator[Note]:
    """One for all the kinds of text, with the worst first."""
    kls = {kind: measures["kl"] or 0 for kind, measures in scores["by_kind"].items()}
    failing = sorted((kind for kind in kls if kls[kind] > limit), key=lambda kind: -kls[kind])

    def sentence(names: list[str]) -> str:
        where = f" on {names[0]}" if len(kls) > 1 else ""
        others = f", as it is on {some(dict.fromkeys(names[1:]))}" if names[1:] else ""
        return f"KL {kls[failing[0]]:.5f}{where} is above --max-kl {limit}{others}"

    if failing:
        shared = [kind if kind in BUILT_IN_KINDS else "the user's own data" for kind in failing]
        yield _failure("max_kl", sentence(failing), sentence(shared))
    if (images := scores["images"]) and (images["kl"] or 0) > limit:
        yield _failure("max_kl", f"KL {images['kl']:.5f} on answers about images is above --max-kl {limit}")


_BROKEN_KL = 1  # fails a gate on any other measure; plain rounding to four bits stays below it
_ROUNDING = 1e-9  # of a share, so that a drop at the very limit passes
_LARGE_DROP = 25  # points; without a limit, so much fails even where the answers are too few to rule out chance


def _task_failures(scores: Scores, limit: float | None) -> Iterator[Note]:
    for name, task in scores["tasks"].items():
        theirs = task["reference_accuracy"] or 0
        figures = f"on {name} it scores {task['accuracy']:.1%} against the reference's {theirs:.1%}"
        if limit is not None and theirs - task["accuracy"] > limit / 100 + _ROUNDING:
            yield _failure("task_drop", f"{figures}, a larger drop than --max-task-drop {limit}")
        elif limit is None and task["dropped"]:
            yield _failure("task_drop", f"{figures}, a larger drop than chance explains (--max-task-drop sets a limit)")


def answer_faults(answers: ComparedAnswers, limit: float | None) -> Iterator[str]:
    """Without a limit, a share fails if it is measurably worse than the reference's, or worse by far."""
    ours, theirs = (
        {name: torch.tensor(marks).double() for name, marks in answers.marks(replies).items()}
        for replies in (answers.ours, answers.theirs)
    )
    most = (_LARGE_DROP if limit is None else limit) / 100 + _ROUNDING
    words = {
        "finished": "answers end",
        "looped": "answers loop",
        "parsed": "answers to prompts with tools have a call that parses",
    }
    for name in (name for name in words if len(theirs[name])):
        better, worse = (ours[name], theirs[name]) if name == "looped" else (theirs[name], ours[name])
        drop = score_difference(name, {"expected": better, "found": worse}, are_marks=True)
        if drop["difference"] > most or (limit is None and drop["better"] == "expected"):
            yield f"{ours[name].mean():.0%} of its {words[name]}, against {theirs[name].mean():.0%} of the reference's"
    if answers.matched and 1 - fmean(answers.matched) > most:
        yield f"only {fmean(answers.matched):.0%} of its tool calls are the reference's"
    if answers.theirs:
        change = score_difference("length", {"ours": ours["length"], "reference": theirs["length"]})
        if change["better"] and abs(change["difference"]) > max(most, _LARGE_DROP / 100) * theirs["length"].mean():
            yield (
                f"its answers have {ours['length'].mean():.0f} tokens, against the reference's "
                f"{theirs['length'].mean():.0f}"
            )


def _answer_notes(answers: ComparedAnswers, limit: float | None, *, is_judged: bool) -> Iterator[Note]:
    for fault in answer_faults(answers, limit):
        if is_judged:
            yield _failure("answers", fault)
        else:
            yield Note("answers", f"{fault[0].upper()}{fault[1:]}.", severity="warning")


def gate_notes(
    scores: Scores, observed: Observed, notes: Iterable[Note], options: ScoringOptions, *, is_first: bool
) -> Iterator[Note]:
    """The failures. Bad answers get a warning where there is no gate."""
    is_judged = options.judges(is_first=is_first)
    if options.has_gate:
        yield from (_failure(note.code, _VOIDING[note.code]) for note in notes if note.code in _VOIDING)
    if is_judged:
        yield from _task_failures(scores, options.max_task_drop)
    if observed.answers:
        yield from _answer_notes(observed.answers, options.max_answer_drop, is_judged=is_judged)
    worst = max(measures["kl"] or 0 for measures in (scores, scores["images"]) if measures)
    if options.max_kl is not None:
        yield from _kl_failures(scores, options.max_kl)
    elif options.has_limit and worst > _BROKEN_KL:
        yield _failure("max_kl", f"its KL, {worst:.5f}, is above {_BROKEN_KL}, which --max-kl changes")
    cosine = scores["cosine"]
    if cosine is None:
        return
    if options.min_cosine is not None and cosine < options.min_cosine:
        yield _failure("min_cosine", f"the cosine, {cosine:.5f}, is below --min-cosine {options.min_cosine}")
    elif options.min_cosine is None and options.has_limit and cosine < COSINE_LIMITS[-1]:
        text = f"the cosine of its embeddings, {cosine:.5f}, is below {COSINE_LIMITS[-1]}, which --min-cosine changes"
        yield _failure("min_cosine", text)


def _window_kls(tally: MetricAccumulator) -> Tensor:
    return tally.kls.clamp(min=0) + _NOISE * tally.counts


def _ratio_failures(ours: Observed, theirs: Observed) -> Iterator[tuple[str, Ratio, str]]:
    """Each source must be shown to be within the limit. A built-in kind, with few windows, only not beyond it."""
    losses = _losses(ours)
    for measure, other in _losses(theirs).items():
        ratio = Ratio.of(losses[measure], other) if measure in losses else None
        if ratio and (cause := ratio_failure(ratio)):
            yield measure, ratio, cause
    for kind, tally in ours.by_kind.items():
        if kind in BUILT_IN_KINDS and tally.tokens:
            ratio = Ratio.of(_window_kls(tally), _window_kls(theirs.by_kind[kind]))
            if ratio.is_shown_above(NO_WORSE):
                yield f"KL on {kind}", ratio, _SHOWN_WORSE


def _losses(observed: Observed) -> dict[str, Tensor]:
    """For each measure, every window's sum."""
    own = [tally for kind, tally in observed.by_kind.items() if kind not in BUILT_IN_KINDS]
    tallies = {f"KL on text {number}": each for number, each in enumerate(own, 1)}
    tallies = {
        name: each for name, each in (tallies | {"KL on the built-in text": observed.built_in}).items() if each.tokens
    }
    if len(tallies) == 1:
        tallies = {"KL": tallies.popitem()[1]}
    tallies["KL on answers about images"] = observed.images
    losses = {name: _window_kls(each) for name, each in tallies.items() if each.tokens}
    if observed.cosines:
        losses["cosine distance"] = (1 - torch.cat(observed.cosines).double()).clamp(min=0) + 10 * _NOISE
    return losses


def ratio_failure(ratio: Ratio) -> str | None:
    """None only if the interval shows the ratio to be within the limit."""
    needed = ratio.windows_to_decide(NO_WORSE)
    if needed and needed <= ratio.windows:
        return None if ratio.value < NO_WORSE else _SHOWN_WORSE
    undecided = f"and too few windows ({ratio.windows}) were scored to show that it is within a tenth"
    return (
        f"{undecided}: about {needed} would decide --no-worse (--samples)"
        if needed
        else f"{undecided}: it is at the very limit"
    )


def no_worse_failures(observed: Mapping[str, Observed], pairs: Sequence[Pair]) -> Iterator[Note]:
    """Of the first checkpoint."""
    first, *others = observed
    for other in others:
        for measure, ratio, cause in _ratio_failures(observed[first], observed[other]):
            text, shared = (
                f"its {measure} is {ratio.value:.3g} times that of {name}, {cause}"
                for name in (other, "another candidate")
            )
            yield _failure("no_worse", text, shared)
    for pair in pairs[: len(others)]:
        for each in pair["differences"]:
            if each["measure"] in observed[first].tasks and each["better"] == pair["second"]:
                text, shared = (
                    f"it is measurably worse on {each['measure']} than {name}, against --no-worse"
                    for name in (pair["second"], "another candidate")
                )
                yield _failure("no_worse", text, shared)
