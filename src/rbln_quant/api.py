"""The public functions, one for each command. Heavy imports wait until a function needs them."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .compiler.options import Options, resolve
from .errors import RblnQuantError, UsageError, check_choice, check_count, explained
from .formats.checkpoint import Checkpoint, open_checkpoint
from .formats.describe import describe
from .formats.manifest import EVALUATION, local_manifest, read_manifest, write_json
from .formats.producers import SETTINGS_FILES
from .formats.publishing import check_push, push
from .formats.repository import open_repository
from .formats.staging import check_output
from .planning import Plan, make_plan
from .planning.config import model_config
from .planning.overview import overview
from .recipe import DEFAULT_SEQ_LEN, Recipe
from .reporting.usage import export_call, is_vllm, npu_of
from .scheme import QuantizationConfig
from .sizes import default_memory, parse_size
from .target import DEFAULT_SDK, SDKS, npu_for

PathLike = str | Path
Result = dict[str, Any]


def _memory(max_memory: str | int | None) -> int:
    return default_memory() if max_memory is None else parse_size("--max-memory", max_memory)


@explained
def inspect(
    source: PathLike,
    *,
    weights: str | None = None,
    activations: str | None = None,
    kv_cache: str | None = None,
    npu: str | None = None,
    sdk: str = DEFAULT_SDK,
    layout: str = "optimum",
    revision: str | None = None,
    cache_dir: PathLike | None = None,
    local_files_only: bool = False,
) -> Result:
    """A checkpoint's format, scheme, scales and size, and what `convert` would do with these options."""
    recipe = Recipe("convert", weights, activations, kv_cache, npu, sdk, layout)
    return overview(open_checkpoint(source, revision, cache_dir, local_files_only), recipe)


@explained
def convert(
    source: PathLike,
    output: PathLike,
    *,
    weights: str | None = None,
    activations: str | None = None,
    kv_cache: str | None = None,
    npu: str | None = None,
    sdk: str = DEFAULT_SDK,
    layout: str = "optimum",
    overwrite: bool = False,
    push_to_hub: str | None = None,
    public: bool = False,
    revision: str | None = None,
    cache_dir: PathLike | None = None,
    local_files_only: bool = False,
) -> Result:
    """Make a third-party quantized checkpoint RBLN-ready. Returns the manifest, with `output` added."""
    recipe = Recipe("convert", weights, activations, kv_cache, npu, sdk, layout)
    checkpoint = open_checkpoint(source, revision, cache_dir, local_files_only)
    return _write(checkpoint, output, recipe, overwrite, push_to_hub, public)


@explained
def quantize(
    source: PathLike,
    output: PathLike,
    *,
    weights: str,
    activations: str | None = None,
    kv_cache: str | None = None,
    effort: str | None = None,
    data: PathLike | None = None,
    data_column: str | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    observer: str | None = None,
    static: bool = False,
    seed: int = 0,
    npu: str | None = None,
    sdk: str = DEFAULT_SDK,
    layout: str = "optimum",
    device: str | None = None,
    max_memory: str | int | None = None,
    overwrite: bool = False,
    push_to_hub: str | None = None,
    public: bool = False,
    revision: str | None = None,
    cache_dir: PathLike | None = None,
    local_files_only: bool = False,
) -> Result:
    """Quantize a float model, or requantize a quantized one. Returns the manifest, with `output` added."""
    text = (None if data is None else str(data), data_column, samples, seq_len)
    recipe = Recipe("quantize", weights, activations, kv_cache, npu, sdk, layout, effort, *text, observer, static, seed)
    checkpoint = open_checkpoint(source, revision, cache_dir, local_files_only)
    return _write(checkpoint, output, recipe, overwrite, push_to_hub, public, device, max_memory)


@explained
def calibrate_scales(
    source: PathLike,
    output: PathLike,
    *,
    weights: str | None = None,
    activations: str | None = None,
    kv_cache: str | None = None,
    data: PathLike | None = None,
    data_column: str | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    observer: str | None = None,
    static: bool = False,
    seed: int = 0,
    npu: str | None = None,
    sdk: str = DEFAULT_SDK,
    device: str | None = None,
    max_memory: str | int | None = None,
    overwrite: bool = False,
    push_to_hub: str | None = None,
    public: bool = False,
    revision: str | None = None,
    cache_dir: PathLike | None = None,
    local_files_only: bool = False,
) -> Result:
    """Measure a quantized checkpoint's activation and KV scales. Codes that fit stay as they are."""
    text = (None if data is None else str(data), data_column, samples, seq_len)
    recipe = Recipe(
        "calibrate", weights, activations, kv_cache, npu, sdk, "optimum", None, *text, observer, static, seed
    )
    checkpoint = open_checkpoint(source, revision, cache_dir, local_files_only)
    return _write(checkpoint, output, recipe, overwrite, push_to_hub, public, device, max_memory)


def _write(
    checkpoint: Checkpoint,
    output: PathLike,
    recipe: Recipe,
    overwrite: bool,
    repo: str | None,
    public: bool,
    device: str | None = None,
    max_memory: str | int | None = None,
) -> Result:
    folder, memory = Path(output).expanduser(), _memory(max_memory)
    plan = make_plan(describe(checkpoint), recipe)
    check_output(folder, checkpoint.folder.path if checkpoint.local else None, overwrite)
    check_push(repo, public, overwrite)
    if not checkpoint.local:  # planned again, now that the scales' values can be read
        plan = make_plan(describe(checkpoint.download(SETTINGS_FILES)), recipe)

    from .pipeline.run import run_pipeline

    manifest, leads = run_pipeline(plan, folder, overwrite, device, memory)
    pushed = push(folder, repo, public) if repo and leads else None
    experts = bool(plan.source.architecture.family.experts)
    return {
        "output": str(folder),
        "export_call": _export_call(plan, folder),
        "pushed": pushed,
        "experts": experts,
    } | manifest


def _export_call(plan: Plan, folder: Path) -> str | None:
    if plan.recipe.layout == "vllm":
        return None
    try:
        asked = Options(plan.recipe.npu or npu_for(plan.scheme).example)
        options, _ = resolve(asked, plan.source.architecture, plan.scheme, plan.sdk)
    except RblnQuantError:  # there are no valid defaults; `compile` says why
        return None
    config = model_config(plan.source)
    settings = options.for_sdk(plan.sdk, plan.scheme, config["model_type"])
    return export_call(str(folder), config["architectures"][0], settings)


@explained
def load(
    source: PathLike,
    *,
    layers: int | None = None,
    quantization: QuantizationConfig | dict[str, Any] | None = None,
    revision: str | None = None,
    cache_dir: PathLike | None = None,
    local_files_only: bool = False,
) -> Any:
    """A float32 transformers model with quantized linears and KV scales in place, or only its first `layers`.

    A producer's checkpoint is loaded as `convert` would write it: by default, or for `quantization`.
    """
    check_count("layers", layers)
    checkpoint = open_checkpoint(source, revision, cache_dir, local_files_only)

    from .runtime.loading import Runnable

    if quantization is None:
        return Runnable.as_stored(checkpoint).load(layers)
    scheme = (
        quantization if isinstance(quantization, QuantizationConfig) else QuantizationConfig.from_dict(quantization)
    )
    return Runnable.as_scheme(checkpoint, scheme).load(layers)


def check_evaluation(samples: int | None, seq_len: int | None, max_kl: float | None, has_reference: bool) -> None:
    check_count("--samples", samples)
    check_count("--seq-len", seq_len, 2)
    if max_kl is not None and not has_reference:
        raise UsageError("--max-kl needs --reference, the model to measure KL from.")
    if max_kl is not None and not 0 <= max_kl < math.inf:
        raise UsageError(f"--max-kl must be a number of at least 0, not {max_kl}.")


@explained
def evaluate(
    checkpoint: PathLike,
    *,
    data: PathLike,
    reference: PathLike | None = None,
    samples: int = 16,
    seq_len: int | None = None,
    max_kl: float | None = None,
    save: bool = False,
    device: str | None = None,
    max_memory: str | int | None = None,
    revision: str | None = None,
    reference_revision: str | None = None,
    cache_dir: PathLike | None = None,
    local_files_only: bool = False,
) -> Result:
    """Perplexity, KL and top-1 agreement under simulated NPU arithmetic. `passed` is false if KL exceeds `max_kl`."""
    check_evaluation(samples, seq_len, max_kl, reference is not None)
    opened = open_checkpoint(checkpoint, revision, cache_dir, local_files_only)
    manifest = read_manifest(opened.folder)
    if save and (manifest is None or opened.folder.revision):
        raise RblnQuantError(
            f"--save writes only into a local folder that rbln-quant wrote, which {checkpoint} is not."
        )
    original = None
    if reference is not None:
        if manifest and str(reference) == manifest["source"].get("name"):
            reference_revision = reference_revision or manifest["source"].get("revision")
        original = describe(open_checkpoint(reference, reference_revision, cache_dir, local_files_only))

    from .evaluation import evaluate_model
    from .reporting.card import write_card
    from .runtime.device import resolve_device
    from .runtime.loading import Runnable

    model = Runnable.as_stored(opened)
    original = original and describe(original.checkpoint.download(SETTINGS_FILES))
    length = seq_len or min(DEFAULT_SEQ_LEN, model.source.architecture.context)
    scores = evaluate_model(model, original, str(data), samples, length, resolve_device(device), _memory(max_memory))
    result = {
        "checkpoint": str(checkpoint),
        "reference": None if reference is None else str(reference),
        "data": str(data),
        "quantization": model.plan and model.plan.scheme.to_dict(),
        "npu": npu_of(manifest) if manifest and not is_vllm(manifest) else None,
        "max_kl": max_kl,
        "passed": max_kl is None or scores["kl"] <= max_kl,
        "saved": save,
    } | scores
    if save and manifest:
        write_json(opened.folder.path / EVALUATION, result)
        write_card(opened.folder.path, manifest, result)
    return result


@explained
def generate(
    checkpoint: PathLike,
    prompt: str,
    *,
    max_new_tokens: int = 64,
    chat: bool = False,
    temperature: float = 0.0,
    seed: int = 0,
    stream: Callable[[str], object] | None = None,
    device: str | None = None,
    revision: str | None = None,
    cache_dir: PathLike | None = None,
    local_files_only: bool = False,
) -> Result:
    """Continue a prompt in the simulator, greedily at temperature 0. `stream` is called with each new piece of text."""
    check_count("--max-new-tokens", max_new_tokens)
    check_count("--seed", seed, 0)
    if not 0 <= temperature < math.inf:
        raise UsageError(f"--temperature must be at least 0, not {temperature}.")
    opened = open_checkpoint(checkpoint, revision, cache_dir, local_files_only)

    from .compiler.generation import generate_text
    from .runtime.device import resolve_device
    from .runtime.loading import Runnable

    settings = (max_new_tokens, chat, temperature, seed, resolve_device(device), stream)
    return {"checkpoint": str(checkpoint)} | generate_text(Runnable.as_stored(opened), prompt, *settings)


@explained
def compile(
    checkpoint: PathLike,
    output: PathLike | None = None,
    *,
    npu: str,
    dry_run: bool = False,
    max_seq_len: int | None = None,
    batch_size: int | None = None,
    num_devices: int | None = None,
    attn_impl: str | None = None,
    kvcache_partition_len: int | None = None,
    kvcache_block_size: int | None = None,
    prefill_chunk_size: int | None = None,
    use_attention_mask: bool = False,
    sdk: str | None = None,
    sdk_python: PathLike | None = None,
    overwrite: bool = False,
    revision: str | None = None,
    cache_dir: PathLike | None = None,
    local_files_only: bool = False,
) -> Result:
    """Check the options, then have the SDK compile into `output`. A dry run writes nothing and needs no compiler."""
    from .compiler.handoff import compile_checkpoint

    cache = (kvcache_partition_len, kvcache_block_size, prefill_chunk_size)
    options = Options(npu, max_seq_len, batch_size, num_devices, attn_impl, *cache, use_attention_mask)
    check_choice("--sdk", sdk, SDKS)
    if output is None and not dry_run:
        raise UsageError("compile needs an output folder (-o), or --dry-run.")
    folder = None if dry_run or output is None else Path(output).expanduser()
    opened = open_checkpoint(checkpoint, revision, cache_dir, local_files_only)
    return compile_checkpoint(opened, folder, options, sdk, sdk_python, overwrite)


@explained
def report(checkpoint: PathLike, output: PathLike, *, overwrite: bool = False) -> Result:
    """Write one self-contained HTML page on a folder that rbln-quant wrote."""
    from .reporting.page import is_report, render, verdict

    folder, page = Path(checkpoint).expanduser(), Path(output).expanduser()
    manifest = local_manifest(folder)
    if not manifest or not manifest["quantization"]:
        raise RblnQuantError(
            f"{checkpoint} is not a local folder that convert, quantize or calibrate wrote, so there is nothing to "
            "report on. `rbln-quant inspect` describes any checkpoint."
        )
    if page.exists() and not (overwrite or is_report(page)):
        raise RblnQuantError(f"{page} exists and is not a report. Pass --overwrite, or choose another name.")
    files = open_repository(folder)
    evaluation = files.json(EVALUATION) if files.exists(EVALUATION) else None
    html = render(str(checkpoint), manifest, evaluation)
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(html, encoding="utf-8", errors="replace")
    return {"output": str(page), "url": page.resolve().as_uri(), "verdict": verdict(manifest, evaluation)[1]}
