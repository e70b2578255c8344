"""What a comparison comes to, in words and as a table."""

import math
from collections.abc import Iterator, Sequence

from ..results import Candidate, Comparison, Difference, Pair
from ..sizes import format_size
from .summaries import advised, next_lines, scheme_of, with_interval, with_stderr, worst_kind
from .usage import argument, command

_MEASURES = {"kl": "KL", "image_kl": "KL on answers about images", "cosine": "the cosine"}


def beaten_by(name: str, pairs: Sequence[Pair]) -> list[str]:
    winners = (pair["differences"][0]["better"] for pair in pairs if name in (pair["first"], pair["second"]))
    return [winner for winner in winners if winner and winner != name]


def best_of(names: Sequence[str], pairs: Sequence[Pair]) -> str | None:
    winners = [pair["differences"][0]["better"] for pair in pairs]
    return next((name for name in names if winners.count(name) == len(names) - 1), None)


def _gap(difference: Difference) -> str:
    """Its size and its interval, in the direction in which it points."""
    size, interval = difference["difference"], difference["interval"]
    if "p_value" in difference:
        return f"{abs(size):.3g} (exact p = {difference['p_value']:.3g})"
    if interval is None:
        return f"{abs(size):.3g} (one window gives no interval)"
    low, high = sorted(-end if size < 0 else end for end in interval)
    return f"{abs(size):.3g} (95% interval {low:.3g} to {high:.3g})"


def _sentence(pair: Pair, difference: Difference) -> str:
    measure, better = _MEASURES.get(difference["measure"], f"accuracy on {difference['measure']}"), difference["better"]
    if better is None:
        both = f"{pair['first']} and {pair['second']}"
        return f"{both} cannot be told apart by {measure}: they differ by {_gap(difference)}."
    other = pair["second"] if better == pair["first"] else pair["first"]
    return f"{better} is better than {other} in {measure}, by {_gap(difference)}."


def verdict(candidates: Sequence[Candidate], pairs: Sequence[Pair]) -> str:
    """On the two that come closest to the reference."""
    by_cosine = pairs[0]["differences"][0]["measure"] == "cosine"
    ranked = sorted(candidates, key=lambda each: -(each["cosine"] or 0) if by_cosine else each["kl"] or 0)
    names = [each["checkpoint"] for each in ranked]
    pair = next(pair for pair in pairs if {pair["first"], pair["second"]} == set(names[:2]))
    main, *others = pair["differences"]
    sentences = [_sentence(pair, main)]
    sentences += [_sentence(pair, other) for other in others if other["better"] not in (None, main["better"])]
    if len(names) > 2:
        sentences.insert(0, f"{names[0]} and {names[1]} come closest to the reference.")
    return " ".join(sentences)


def smallest_passing(candidates: Sequence[Candidate], *, must_run: bool) -> str | None:
    """By its weights on the devices. Among equals, the one on fewer devices, and then the closer."""
    passing = [each for each in candidates if each["passed"] and (each["num_devices"] or not must_run)]
    passing.sort(
        key=lambda each: (each["weights"], each["num_devices"] or math.inf, each["kl"] or -(each["cosine"] or 0))
    )
    return passing[0]["checkpoint"] if passing else None


def _objections(candidate: Candidate) -> list[str]:
    return candidate["failures"] or [f"it does not run on {candidate['npu']} at this length and batch size"]


def comparison_failures(candidates: Sequence[Candidate], *, choose: bool, chosen: str | None) -> list[str]:
    if chosen:
        return []
    found = {each["checkpoint"]: _objections(each) if choose else each["failures"] for each in candidates}
    return [f"{name}: {failure}" for name, failures in found.items() for failure in failures]


def choice(comparison: Comparison) -> list[str]:
    """Which one was chosen, and why no smaller one was."""
    candidates, name = comparison["candidates"], comparison["chosen"]
    if name is None:
        return ["No candidate passes every gate."] if comparison["choose"] else []
    chosen = next(each for each in candidates if each["checkpoint"] == name)
    lines = [f"{name} is chosen: at {format_size(chosen['weights'])}, it is the smallest that passes every gate."]
    for each in sorted(candidates, key=lambda each: each["weights"]):
        if each["weights"] < chosen["weights"] or not each["passed"]:
            first, *more = _objections(each)
            rest = f", and {len(more)} more" if more else ""
            lines.append(f"{each['checkpoint']} ({format_size(each['weights'])}) fails: {first}{rest}.")
    return lines


def _cells(candidate: Candidate) -> dict[str, str]:
    cells = {"checkpoint": candidate["checkpoint"], "size": format_size(candidate["weights"])}
    cells["devices"] = str(candidate["num_devices"] or "none")
    if candidate["cosine"] is not None:
        cells["cosine"] = f"{candidate['cosine']:.5f}"
    if candidate["kl"] is not None:
        cells |= {"KL (95% interval)": with_interval(candidate), "top-1": f"{candidate['top1']:.1%}"}
    if kind := worst_kind(candidate):
        cells["worst kind"] = f"{candidate['by_kind'][kind]['kl']:.5f} ({kind})"
    if answers := candidate["answers"]:
        cells |= {"end": f"{answers['finished']:.0%}", "loop": f"{answers['looped']:.0%}"}
    if candidate["images"]:
        cells["KL on images"] = with_interval(candidate["images"])
    cells |= {name: with_stderr(task["accuracy"], task["stderr"]) for name, task in candidate["tasks"].items()}
    return cells | {"scheme": scheme_of(candidate["quantization"])}


def _table(rows: list[dict[str, str]]) -> Iterator[str]:
    titles = list(dict.fromkeys(title for row in rows for title in row))
    lines = [titles, *([row.get(title, "") for title in titles] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip()


def compared(result: Comparison) -> Iterator[str]:
    candidates, first = result["candidates"], result["candidates"][0]
    text = "the built-in text" if result["data"] == "built-in" else result["data"]
    yield f"Against {result['reference']}, simulated on {first['tokens']} tokens of {text}:"
    yield ""
    rows = list(map(_cells, candidates))
    if tasks := first["tasks"]:
        theirs = {
            name: with_stderr(task["reference_accuracy"], task["reference_stderr"]) for name, task in tasks.items()
        }
        rows.append({"checkpoint": "the reference", **theirs})
    yield from _table(rows)
    yield ""
    yield (
        f"Size is the weights on the devices. Devices are {first['npu']}, for {result['max_seq_len']} tokens at "
        f"batch size {result['batch_size']}."
    )
    yield ""
    yield from (_sentence(pair, difference) for pair in result["pairs"] for difference in pair["differences"])
    for each in candidates if result["chosen"] is None else ():
        yield from advised(each, f"For {each['checkpoint']}, this would help:")
    if lines := choice(result):
        yield from ["", *lines]
    saved = [each["checkpoint"] for each in candidates if each["saved"]]
    if saved:
        chosen = next(name for name in (result["chosen"], result["best"], saved[0]) if name and name in saved)
        yield from next_lines(command("report", argument(chosen), "-o", "report.html"))
    else:
        yield from next_lines(
            command("generate", argument(result["chosen"] or result["best"] or first["checkpoint"]), "Hello")
        )
