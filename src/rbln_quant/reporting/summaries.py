"""Each command's result as a few lines for a terminal, ending in the command to run next."""

import shlex
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..results import Compilation, Evaluation, Generation, Inspection, Manifest, Report, RunResult, Written
from ..scheme import Quantization, QuantizationConfig
from ..sizes import format_size
from ..targets import FROM_MODEL
from .usage import argument, command, compile_command, next_command, serve_command


def _row(label: str, value: object) -> str:
    return f"  {label:<13}{value}"


def _tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} ({count})" for name, count in counts.items())


def _scheme(quantization: Quantization | None) -> str:
    return str(QuantizationConfig.from_dict(quantization)) if quantization else "float"


def _next(*lines: str) -> Iterator[str]:
    yield ""
    yield "Next:"
    yield from (f"  {line}" for line in lines)


def inspected(result: Inspection) -> Iterator[str]:
    source, conversion = argument(result["source"]), result["conversion"]
    yield f"{result['source']}: {result['model_type']}, {format_size(result['size'])} in {len(result['files'])} file(s)"
    yield _row("format", "float" if result["format"] == "float" else f"{result['format']} ({result['producer']})")
    if scheme := result["scheme"]:
        yield _row("weights", _tally(scheme["weights"]))
        yield _row("activations", _tally(scheme["activations"]))
        yield _row("KV cache", scheme["kv_cache"])
        yield _row("scales", _tally(result["scales"] or {}))
    if result["ready"]:
        yield ""
        yield f"Written by rbln-quant: {_scheme(result['ready'])}."
        yield from _next(command("evaluate", source, "--data", "TEXT.txt"))
    elif conversion:
        yield ""
        yield f"Converting gives {_scheme(conversion['quantization'])}, {format_size(conversion['size'])}:"
        yield _row("projections", _tally(conversion["treatments"]))
        yield from (f"  - {note}" for note in conversion["notes"])
        yield from _next(command("convert", source, "-o", "OUT", *result["options"]))
    elif result["quantize_options"]:
        yield from _next(command("quantize", source, "-o", "OUT", *result["quantize_options"]))
    else:
        yield ""
        yield f"Converting would be refused: {result['refused']}"
        yield from _next(command("convert", "--help"))


def written(result: Written) -> Iterator[str]:
    output, source = result["output"], result["source"]
    records = result["layers"].values()
    yield f"Wrote {output}: {_scheme(result['quantization'])}"
    yield _row("size", f"{format_size(source['size'])} -> {format_size(result['size'])} on disk")
    for treatment in dict.fromkeys(record["treatment"] for record in records):
        errors = [record["error"] for record in records if record["treatment"] == treatment]
        cost = f", error {sum(errors) / len(errors):.2%} on average and {max(errors):.2%} at worst"
        yield _row(treatment, f"{len(errors)} projections" + (cost if max(errors) else ", exactly"))
    if data := result["calibration"]:
        yield _row("calibrated", f"on {data['tokens']} tokens ({data['data']}), effort {result['recipe']['effort']}")
    if result.get("pushed"):
        yield _row("pushed to", result["pushed"])
    if obstacle := result.get("npu_obstacle"):
        yield _row("runs", f"only in transformers or on a GPU: {obstacle}")
    if result.get("route") == FROM_MODEL:
        yield _row("route", "from_model: only `rbln-quant compile` can compile it, not optimum-rbln's from_pretrained")
    if result["export_call"]:
        yield ""
        yield "The optimum-rbln call that compiles it:"
        yield from (f"  {line}" for line in result["export_call"].split("\n"))
    reference = ["--reference", argument(source["name"])]
    if adapter := source.get("adapter"):
        reference += ["--adapter", argument(str(adapter["name"]))]
    check = command("evaluate", argument(output), *reference, "--data", "TEXT.txt", "--save")
    yield from _next(check, next_command(output, result))


def error_references(manifest: Manifest) -> list[str]:
    """What the projections' errors were measured against."""
    records = manifest["layers"].values()
    return list(dict.fromkeys(record.get("measured_against", "the source as it was read") for record in records))


def gate_failure(result: Evaluation) -> str:
    if result["kl"] is not None and result["max_kl"] is not None and result["kl"] > result["max_kl"]:
        return f"KL {result['kl']:.5f} is above --max-kl {result['max_kl']}"
    if (images := result.get("images")) and result["max_kl"] is not None:
        return f"KL {images['kl']:.5f} on answers about images is above --max-kl {result['max_kl']}"
    return f"the cosine, {result['cosine']:.5f}, is below --min-cosine {result['min_cosine']}"


def evaluated(result: Evaluation) -> Iterator[str]:
    yield f"{result['checkpoint']}: {_scheme(result['quantization'])}, simulated on {result['tokens']} tokens"
    if result["perplexity"] is not None:
        yield _row("perplexity", f"{result['perplexity']:.3f}")
    if result["cosine"] is not None:
        yield _row(
            "cosine", f"{result['cosine']:.5f} to the reference's embeddings, {result['worst_cosine']:.5f} at worst"
        )
    if result["kl_by_source"]:
        yield _row("reference", f"{result['reference_perplexity']:.3f}")
        yield _row("KL", f"{result['kl']:.5f} nats per token")
        yield _row("top-1", f"{result['top1']:.1%} agreement")
        yield _row("KL added by", ", ".join(f"{part} {kl:.5f}" for part, kl in result["kl_by_source"].items()))
    if images := result.get("images"):
        figures = f"KL {images['kl']:.5f}, " if images["kl"] is not None else ""
        yield _row("images", f"{figures}perplexity {images['perplexity']:.3f}, on {images['tokens']} tokens of answers")
    if layers := result["layers"]:
        errors = [0.0] + [layer["error"] for layer in layers]
        growth = sorted(range(len(layers)), key=lambda i: errors[i] - errors[i + 1])[:3]
        yield _row("grows most", ", ".join(f"layer {i} ({errors[i]:.1%} -> {errors[i + 1]:.1%})" for i in growth))
    limits = {"--max-kl": result["max_kl"], "--min-cosine": result["min_cosine"]}
    if gates := [f"{name} {limit}" for name, limit in limits.items() if limit is not None]:
        yield _row("gate", f"{'passed' if result['passed'] else 'FAILED'} ({', '.join(gates)})")
    folder = argument(result["checkpoint"])
    page = [command("report", folder, "-o", "report.html")] if result["saved"] else []
    if not result["passed"]:
        yield from _next(command("quantize", "--help") + "    # more bits, more --effort or better --data")
    elif result["npu"]:
        yield from _next(*page, compile_command(folder, result["npu"], "--dry-run"))
    elif result["perplexity"] is None:
        yield from _next(*page, command("inspect", folder))
    else:
        yield from _next(*page, command("generate", folder, "Hello"))


def generated(result: Generation) -> Iterator[str]:
    end = "the model's end token" if result["stopped_by"] == "eos" else "the length limit"
    yield ""
    yield f"{len(result['tokens'])} tokens, up to {end}."
    yield from _next(command("evaluate", argument(result["checkpoint"]), "--data", "TEXT.txt"))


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
    yield f"{verb} {result['checkpoint']} for {result['npu']}: {_scheme(result['quantization'])}"
    yield _row("route", result["route"])
    yield _row("options", ", ".join(_options(result["options"])) or "the vendor's defaults")
    if memory := result["memory"]:
        used = f"{format_size(memory['weights'])} weights + {format_size(memory['kv_cache'])} KV cache"
        yield _row("per device", f"{used}, of {format_size(memory['available'])}")
    yield from (_row("checked", line) for line in result["checked"])
    yield from (_row("not checked", line) for line in result["not_checked"])
    if result["dry_run"]:
        yield "No .rbln file was written."
        yield from _next(compile_command(result["checkpoint"], result["npu"], *result["flags"]))
    else:
        yield f"Wrote {result['output']}."
        if result["serving_obstacle"]:
            yield f"Load it with optimum-rbln's from_pretrained: {result['serving_obstacle']}."
        else:
            yield from _next(serve_command(str(result["output"])))


def reported(result: Report) -> Iterator[str]:
    yield f"Wrote {result['output']}: {result['verdict']}"
    yield from _next(shlex.join(["python", "-m", "webbrowser", result["url"]]))


def ran(result: RunResult) -> Iterator[str]:
    for step in result["steps"]:
        yield _row(step["step"], "up to date" if step["skipped"] else "done")
    last = result["steps"][-1]
    yield ""
    others: dict[str, Callable[[Any], Iterator[str]]] = {"evaluate": evaluated, "compile": compiled, "report": reported}
    yield from others.get(last["step"], written)(last["result"])
