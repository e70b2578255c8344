"""The commands and calls that take an output further. Paths are quoted, so they stay text wherever they are pasted."""

import json
import shlex
from pathlib import Path

from ..declaration import as_flags
from ..formats.files import local_path
from ..options.groups import JobOptions
from ..output.manifest import target_of
from ..results import Manifest, Noted, Settings
from ..targets import npu_for
from ..targets.scheme import QuantizationConfig
from .history import original_of

_UNFIT_SCALES = ("placeholder_scales", "keys_before_rope", "scales_before_adapter")


def command(*words: object) -> str:
    return shlex.join(["rbln-quant", *map(str, words)])


def argument(path: object) -> str:
    """A path that cannot be taken for an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def npu_of(manifest: Manifest) -> str:
    return manifest["recipe"].get("npu") or npu_for(QuantizationConfig.from_dict(manifest["quantization"])).example


def _beside(folder: str, label: str) -> str:
    """Beside the folder, also where that is `.`."""
    if Path(folder).name in ("", ".."):
        folder = str(Path(folder).resolve())
    return f"{folder.rstrip('/')}-{label}"


def compile_command(folder: str, npu: str, *more: str) -> str:
    return command("compile", argument(folder), "-o", argument(_beside(folder, "rbln")), "--npu", npu, *more)


def evaluate_command(folder: str, manifest: Manifest) -> str:
    """Against the original model, so that every run's loss counts."""
    original = original_of(manifest)
    words = ["--reference", argument(original["name"])]
    if adapter := original.get("adapter"):
        words += ["--adapter", argument(adapter.get("name"))]
    line = command("evaluate", argument(folder), *words, "--save")
    if not original["revision"] and not local_path(original["name"]).exists():
        line += "    # the original is not at that path here: give its place"
    return line


def serve_command(folder: str, *flags: str) -> str:
    return shlex.join(["vllm", "serve", argument(folder), *flags])


def verify_command(folder: str) -> str:
    return command("verify", argument(folder), "--url", "http://localhost:8000") + "    # once the server is up"


def bench_command(url: str, model: str, folder: str, max_length: int) -> str:
    """A load test with random tokens. `model` is the server's word, so it is joined to its flag."""
    lengths = ["--random-input-len", min(1024, max_length // 2), "--random-output-len", min(128, max_length // 4)]
    words = ["--base-url", url, f"--model={model}", "--tokenizer", argument(folder), "--dataset-name", "random"]
    return shlex.join(
        map(str, ["vllm", "bench", "serve", *words, *lengths, "--num-prompts", 64, "--max-concurrency", 8])
    )


def needs_calibration(holder: Noted) -> bool:
    """Whether scales were carried over that are known not to fit."""
    return any(record["code"] in _UNFIT_SCALES for record in holder["note_records"])


def _calibrate_command(folder: str, manifest: Manifest) -> str:
    """For the same scheme and runtime."""
    scheme, asked = manifest["quantization"], {key: manifest["recipe"].get(key) for key in ("npu", "sdk", "layout")}
    job = JobOptions(
        activations=scheme["activations"],
        kv_cache=scheme["kv_caches"],
        **{key: value for key, value in asked.items() if value},
    )
    written = QuantizationConfig.from_dict(scheme)
    static = ["--static"] if written.integer_inputs and written.static_activations else []
    return command(
        "calibrate", argument(folder), "-o", argument(_beside(folder, "calibrated")), *as_flags(job.changed()), *static
    )


def next_commands(folder: str, manifest: Manifest) -> list[str]:
    """What takes an output towards the NPU, if anything does."""
    if needs_calibration(manifest) and "compiled" not in manifest:
        return [_calibrate_command(folder, manifest)]
    if not target_of(manifest).compiles_itself and "compiled" not in manifest:
        return [compile_command(folder, npu_of(manifest))]
    return [] if manifest.get("serving_obstacle") else [serve_command(folder, *manifest.get("serving_flags", []))]


def export_call(folder: str, architecture: str, options: Settings) -> str:
    """The optimum-rbln call that `compile` makes."""
    settings = "".join(f"    {key!r}: {value!r},\n" for key, value in options.items())
    name, output = f"RBLN{architecture}", _beside(folder, "rbln")
    return (
        f"from optimum.rbln import {name}\n"
        f"{name}.from_pretrained({json.dumps(folder, ensure_ascii=False)}, export=True, rbln_config={{\n{settings}}})"
        f".save_pretrained({json.dumps(output, ensure_ascii=False)})"
    )
