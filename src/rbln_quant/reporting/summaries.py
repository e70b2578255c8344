"""Each command's result as a few lines for a terminal, ending in the command to run next."""

import shlex
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from ..declaration import flag
from ..results import (
    GATES,
    RECALL,
    Answers,
    Compilation,
    Evaluation,
    Generation,
    Inspection,
    Manifest,
    Measures,
    Placement,
    Quantization,
    Report,
    SchemeCandidate,
    SizingResult,
    Written,
)
from ..sizes import format_size
from ..targets import DEFAULT_LAYOUT, FROM_MODEL
from ..targets.scheme import QuantizationConfig
from . import history
from .usage import (
    argument,
    command,
    compile_command,
    evaluate_command,
    needs_calibration,
    next_commands,
    serve_command,
    verify_command,
)


def row(label: str, value: object) -> str:
    return f"  {label:<13}{value}"


def _tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} ({count})" for name, count in counts.items())


def scheme_of(quantization: Quantization | None) -> str:
    return str(QuantizationConfig.from_dict(quantization)) if quantization else "float"


def next_lines(*lines: str) -> Iterator[str]:
    yield ""
    yield "Next:"
    yield from (f"  {line}" for line in lines)


def inspected(result: Inspection) -> Iterator[str]:
    source, conversion = argument(result["source"]), result["conversion"]
    yield f"{result['source']}: {result['model_type']}, {format_size(result['size'])} in {len(result['files'])} file(s)"
    yield row("format", "float" if result["format"] == "float" else f"{result['format']} ({result['producer']})")
    if scheme := result["scheme"]:
        yield row("weights", _tally(scheme["weights"]))
        yield row("activations", _tally(scheme["activations"]))
        yield row("KV cache", scheme["kv_cache"])
        yield row("scales", _tally(result["scales"] or {}))
    if result["ready"]:
        yield ""
        yield f"Written by rbln-quant: {scheme_of(result['ready'])}."
        yield from next_lines(command("evaluate", source))
    elif conversion:
        yield ""
        yield f"Converting gives {scheme_of(conversion['quantization'])}, {format_size(conversion['size'])}:"
        yield row("projections", _tally(conversion["treatments"]))
        yield from (f"  - {note}" for note in conversion["notes"])
        verb = "calibrate" if needs_calibration(conversion) else "convert"
        yield from next_lines(command(verb, source, "-o", "OUT", *result["options"]))
    elif result["quantize_options"]:
        yield from next_lines(command("quantize", source, "-o", "OUT", *result["quantize_options"]))
    else:
        yield ""
        yield f"Converting would be refused: {result['refused']}"
        yield from next_lines(command("convert", "--help"))


def written(result: Written) -> Iterator[str]:
    output, source = result["output"], result["source"]
    *earlier, run = history.runs_of(result)
    yield f"Wrote {output}: {scheme_of(result['quantization'])}"
    yield row("original", f"{history.original_words(result)}. Licence: {history.licence_words(result)}")
    for each in earlier:
        yield row("earlier", f"{each['command']}: {history.changes(each)}")
    yield row("size", f"{format_size(source['size'])} -> {format_size(result['size'])} on disk")
    for treatment, cost in run["treatments"].items():
        words = ", exactly as in the source" if history.is_exact(result) else ", with no further error"
        if cost["worst_error"]:
            words = f", error {cost['mean_error']:.2%} on average and {cost['worst_error']:.2%} at worst"
        yield row(treatment, f"{cost['count']} projections{words}")
    if data := result["calibration"]:
        yield row("calibrated", f"on {data['tokens']} tokens ({data['data']}), effort {result['recipe']['effort']}")
    if result.get("pushed"):
        yield row("pushed to", result["pushed"])
    if reason := result.get("npu_obstacle"):
        yield row("runs", f"only in transformers or on a GPU: {reason}")
    if result.get("route") == FROM_MODEL:
        yield row("route", "from_model: only `rbln-quant compile` can compile it, not optimum-rbln's from_pretrained")
    if result["export_call"] and not needs_calibration(result):
        yield ""
        yield "The optimum-rbln call that compiles it:"
        yield from (f"  {line}" for line in result["export_call"].split("\n"))
    scoring = [] if needs_calibration(result) else [evaluate_command(output, result)]
    yield from next_lines(*scoring, *next_commands(output, result))


def error_references(manifest: Manifest) -> list[str]:
    """What the projections' errors were measured against."""
    records = manifest["layers"].values()
    return list(dict.fromkeys(record.get("measured_against", "the source as it was read") for record in records))


def with_interval(measures: Measures) -> str:
    if interval := measures.get("kl_interval"):
        return f"{measures['kl']:.5f} ({interval[0]:.5f} to {interval[1]:.5f})"
    return f"{measures['kl']:.5f}"


def with_stderr(accuracy: float | None, stderr: float | None) -> str:
    return f"{accuracy:.1%}" if stderr is None else f"{accuracy:.1%} +- {stderr:.1%}"


def _spread(result: Evaluation) -> Iterator[str]:
    if percentiles := result.get("kl_percentiles"):
        names = ("maximum", "99.9", "99", "95", "90", "median", "10", "1")
        yield row("percentiles", ", ".join(f"{name}: {percentiles[name]:.3g}" for name in names))
    if stretches := result.get("by_position"):
        yield row("by position", ", ".join(f"{each['start']}+: {each['kl']:.3g}" for each in stretches))


def _tasks(result: Evaluation) -> Iterator[str]:
    for name, task in result.get("tasks", {}).items():
        figures = f"{name}: {with_stderr(task['accuracy'], task['stderr'])} on {task['samples']} questions"
        if task["reference_accuracy"] is not None:
            figures += f"; the reference has {with_stderr(task['reference_accuracy'], task['reference_stderr'])}"
        yield row("task", figures)


def worst_kind(result: Evaluation) -> str | None:
    """None unless there are several to tell apart."""
    kls = {kind: measures["kl"] for kind, measures in result["by_kind"].items() if measures["kl"] is not None}
    return max(kls, key=kls.__getitem__) if len(kls) > 1 else None


def gates_of(result: Mapping[str, Any]) -> list[str]:
    return [f"{flag(name)} {result[name]}" for name in GATES if result[name] is not None]


def answer_rows(answers: Answers) -> list[tuple[str, str, str]]:
    """Each measure that was taken, with the model's figure and the reference's."""
    figures = [
        ("end", "{:.0%}", answers["finished"], answers["reference_finished"]),
        ("loop", "{:.0%}", answers["looped"], answers["reference_looped"]),
        ("tokens, on average", "{:.0f}", answers["length"], answers["reference_length"]),
        ("tool call parses", "{:.0%}", answers["tool_calls_parsed"], answers["reference_tool_calls_parsed"]),
        ("tool call is the reference's", "{:.0%}", answers["tool_calls_matched"], None),
        ("same as the reference's", "{:.0%}", answers["identical"], None),
        ("tokens before they part, median", "{:.0f}", answers["first_difference"], None),
    ]
    return [
        (label, form.format(ours), "" if theirs is None else form.format(theirs))
        for label, form, ours, theirs in figures
        if ours is not None
    ]


def _recall_and_answers(result: Evaluation) -> Iterator[str]:
    if recall := result["recall"]:
        figures = f"{recall['recalled']:.0%} of {recall['facts']} facts, across {recall['length']} tokens"
        if recall["reference_recalled"] is not None:
            figures += f"; the reference has {recall['reference_recalled']:.0%}"
        if cost := (result["by_kind"][RECALL]["kl_by_source"] or {}).get("kv_cache"):
            figures += f"; the KV cache adds KL {cost:.5f}"
        yield row("recall", figures)
    if answers := result["answers"]:
        yield row("answers", f"{answers['prompts']}, of up to {answers['max_new_tokens']} tokens")
        for label, ours, theirs in answer_rows(answers):
            yield row("", f"{label}: {ours}; the reference has {theirs}" if theirs else f"{label}: {ours}")
    for passage in [each for each in result["passages"] if each["built_in"] or result["share_text"]][:1]:
        ours, theirs = (
            f"{said[0]['text']!r} ({said[0]['probability']:.0%})"
            for said in (passage["candidate"], passage["reference"])
        )
        yield row("moved most", f"after {passage['context'][-40:]!r} it says {ours}, and the reference {theirs}")


def advised(result: Evaluation, title: str) -> Iterator[str]:
    if result["advice"]:
        yield from ["", title, *(f"  - {line}" for line in result["advice"])]


def evaluated(result: Evaluation) -> Iterator[str]:
    yield f"{result['checkpoint']}: {scheme_of(result['quantization'])}, simulated on {result['tokens']} tokens"
    if result["perplexity"] is not None:
        yield row("perplexity", f"{result['perplexity']:.3f}")
    if result["cosine"] is not None:
        yield row(
            "cosine", f"{result['cosine']:.5f} to the reference's embeddings, {result['worst_cosine']:.5f} at worst"
        )
    if result["kl_by_source"]:
        yield row("reference", f"{result['reference_perplexity']:.3f}")
        yield row(
            "KL",
            f"{with_interval(result)} nats per token{', with a 95% interval' if result.get('kl_interval') else ''}",
        )
        yield from _spread(result)
        yield row("top-1", f"{result['top1']:.1%} agreement")
        yield row("KL added by", ", ".join(f"{part} {kl:.5f}" for part, kl in result["kl_by_source"].items()))
    if images := result.get("images"):
        figures = f"KL {with_interval(images)}, " if images["kl"] is not None else ""
        yield row("images", f"{figures}perplexity {images['perplexity']:.3f}, on {images['tokens']} tokens of answers")
    if len(result["by_kind"]) > 1:
        for kind, measures in result["by_kind"].items():
            kl = "" if measures["kl"] is None else f"KL {with_interval(measures)}, "
            yield row("of which", f"{kind}: {kl}perplexity {measures['perplexity']:.3f}")
    yield from _recall_and_answers(result)
    yield from _tasks(result)
    if layers := result["layers"]:
        errors = [0.0] + [layer["error"] for layer in layers]
        growth = sorted(range(len(layers)), key=lambda i: errors[i] - errors[i + 1])[:3]
        yield row("grows most", ", ".join(f"layer {i} ({errors[i]:.1%} -> {errors[i + 1]:.1%})" for i in growth))
    if gates := gates_of(result):
        yield row("gate", f"{'passed' if result['passed'] else 'FAILED'} ({', '.join(gates)})")
    folder = argument(result["checkpoint"])
    page = [command("report", folder, "-o", "report.html")] if result["saved"] else []
    if not result["passed"]:
        yield from advised(result, "This would help:")
        yield from next_lines(*page, command("quantize", "--help"))
    elif result["npu"]:
        yield from next_lines(*page, compile_command(folder, result["npu"], "--dry-run"))
    elif result["perplexity"] is None:
        yield from next_lines(*page, command("inspect", folder))
    else:
        yield from next_lines(*page, command("generate", folder, "Hello"))


def generated(result: Generation) -> Iterator[str]:
    end = "the model's end token" if result["stopped_by"] == "eos" else "the length limit"
    yield ""
    yield f"{len(result['tokens'])} tokens, up to {end}."
    yield from next_lines(command("evaluate", argument(result["checkpoint"])))


def _options(settings: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in settings.items():
        if key in ("quantization", "npu", "create_runtimes"):
            continue
        if isinstance(value, dict):
            yield from _options(value, f"{key}.")
        else:
            yield f"{prefix}{key}={value}"


def compiled(result: Compilation) -> Iterator[str]:
    verb = "Dry run of" if result["dry_run"] else "Compiled"
    yield f"{verb} {result['checkpoint']} for {result['npu']}: {scheme_of(result['quantization'])}"
    yield row("route", result["route"])
    yield row("options", ", ".join(_options(result["options"])) or "the vendor's defaults")
    if memory := result["memory"]:
        used = f"{format_size(memory['weights'])} weights + {format_size(memory['kv_cache'])} KV cache"
        yield row("per device", f"{used}, of {format_size(memory['available'])}")
    yield from (row("checked", line) for line in result["checked"])
    yield from (row("not checked", line) for line in result["not_checked"])
    if result["dry_run"]:
        yield "No .rbln file was written."
        yield from next_lines(compile_command(result["checkpoint"], result["npu"], *result["flags"]))
    else:
        yield f"Wrote {result['output']}."
        if result["serving_obstacle"]:
            yield f"Load it with optimum-rbln. It cannot be served as it is: {result['serving_obstacle']}."
        else:
            yield from next_lines(serve_command(str(result["output"])), verify_command(result["checkpoint"]))


def reported(result: Report) -> Iterator[str]:
    yield f"Wrote {result['output']}: {result['verdict']}"
    if comparison := result.get("comparison"):
        yield row("compared", comparison)
    yield from (f"  - {warning}" for warning in result.get("warnings", []))
    yield from next_lines(shlex.join(["python", "-m", "webbrowser", result["url"]]))


_WIDTH = 100
_ROW = "{:<2}{:<14}{:<14}{:<7}{:>8}{:>11}{:>11}{:>6}{:>15}"


def _figures(placement: Placement) -> list[object]:
    sizes = [format_size(placement["weights"]), format_size(placement["kv_cache"])]
    devices, replicas = placement["num_devices"], placement["replicas"]
    return [
        devices if replicas == 1 else f"{replicas} x {devices}",
        *sizes,
        "yes" if placement["fits"] else "no",
        placement["max_batch_size"],
    ]


def _scheme(choice: SchemeCandidate) -> list[str]:
    scheme = QuantizationConfig.from_dict(choice["quantization"])
    layout = "" if choice["layout"] == DEFAULT_LAYOUT else f" ({choice['layout']})"
    return [scheme.weights + layout, scheme.activation_words, scheme.kv_caches]


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, break_on_hyphens=False, break_long_words=False)


def planned(result: SizingResult) -> Iterator[str]:
    recommended = result["recommended"]
    yield f"{result['source']}: {result['architecture']}"
    yield (
        f"{result['max_seq_len']} tokens at batch size {result['batch_size']}, on {result['npu']} devices of "
        f"{format_size(result['available'])}. Sizes are per device."
    )
    yield ""
    yield _ROW.format("", "scheme", "activations", "cache", "devices", "weights", "KV cache", "fits", "largest batch")
    if result["unquantized"]:
        yield _ROW.format("", "float", "fp16", "fp16", *_figures(result["unquantized"]))
    for choice in result["candidates"]:
        yield _ROW.format("*" if choice == recommended else "", *_scheme(choice), *_figures(choice))
    yield ""
    if any(each and each["replicas"] > 1 for each in (result["unquantized"], *result["candidates"])):
        yield "N x D is N replicas on D devices each. The largest batch is that of one replica."
    for refusal in result["not_offered"]:
        yield from _wrapped(f"Not offered: {refusal}")
    yield from _wrapped(f"* Recommended: {result['reason']}" if recommended else result["reason"])
    if recommended:
        yield ""
        yield "Next (--json has the commands for every row):"
        yield from (f"  {line}" for line in recommended["commands"])
