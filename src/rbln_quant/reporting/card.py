"""The model card, README.md, of an output folder."""

import re
from pathlib import Path

from ..formats.checkpoint import CARD
from ..formats.describe import Source
from ..formats.files import write_whole
from ..formats.manifest import target_of
from ..results import Evaluation, Manifest, Origin
from ..scheme import QuantizationConfig
from ..sizes import format_size
from ..targets import FROM_MODEL
from .summaries import error_references
from .usage import next_command, serve_command

_LICENCE_KEYS = ("license", "license_name", "license_link")
_CARD_BYTES = 1 << 20


def origin_of(source: Source) -> Origin:
    """With the base model and the licence, as the Hub and the source's own card give them."""
    import yaml

    folder = source.checkpoint.folder
    text = folder.read(CARD, 0, _CARD_BYTES).decode("utf-8-sig", "replace") if folder.exists(CARD) else ""
    match = re.match(r"\s*---\s*\n(.*?)\n---", text, re.DOTALL)
    try:
        front = yaml.load(match[1], yaml.BaseLoader) if match else None  # all text: a bad date is no error
    except (yaml.YAMLError, RecursionError):
        front = None
    front = front if isinstance(front, dict) else {}
    # A local folder is the base only by another name; its card's base counts if it is a quantization of that base.
    inherited = front.get("base_model") if front.get("base_model_relation") == "quantized" else None
    base = inherited if isinstance(inherited, str) else None
    origin = Origin(
        name=folder.name,
        revision=folder.revision,
        format=source.producer.format,
        size=source.checkpoint.size,
        base_model=folder.name if folder.revision else base,
        licence={
            key: front[key]
            for key in _LICENCE_KEYS
            if isinstance(front.get(key), str) and front[key] not in ("", "null")
        },
    )
    if adapter := source.checkpoint.adapter:
        origin["adapter"] = adapter.record
        origin["base_model"] = adapter.folder.name if adapter.folder.revision else None  # not the base's quantization
    return origin


def _text(value: object) -> str:
    """Markdown that renders as exactly this text."""
    return re.sub(r"([\\`*_\[\]<>&|#!~$])", r"\\\1", " ".join(str(value).split()))


def _quality(manifest: Manifest, evaluation: Evaluation | None) -> str:
    errors = [record["error"] for record in manifest["layers"].values()]
    text = f"Relative error per projection: {sum(errors) / len(errors):.2%} on average, {max(errors):.2%} at worst"
    text += f", measured against {' and '.join(error_references(manifest))}.\n\n"
    if not evaluation:
        return text + "End-to-end quality has not been measured. `rbln-quant evaluate --save` adds it here."
    text += f"Simulated on a CPU, on {evaluation['tokens']} tokens of {_text(Path(evaluation['data']).name)}:\n\n"
    figures = {
        "Perplexity": evaluation["perplexity"],
        "Reference's": evaluation["reference_perplexity"],
        "KL": evaluation["kl"],
        "Top-1 agreement": evaluation["top1"],
        "Cosine to the reference's embeddings": evaluation["cosine"],
    }
    shown = {label: f"{value:.4g}" for label, value in figures.items() if value is not None}
    return text + "\n".join(f"| {' | '.join(row)} |" for row in (shown, ["---"] * len(shown), shown.values()))


def _route(manifest: Manifest) -> str:
    if manifest.get("route") == FROM_MODEL:
        return (
            "\n\nRoute: `from_model`. Compile this folder only with rbln-quant, which builds the model from "
            "optimum-rbln's own quantized layers. The vendor's `from_pretrained` would load it wrongly, so an entry "
            "in config.json makes that call fail with a TypeError, unless a note below says otherwise. The vendor's "
            "Python runs this route on a CPU. That its compiler takes the graph is inferred."
        )
    if manifest.get("route"):
        return "\n\nRoute: optimum-rbln's own `from_pretrained`, which must be given `quantization`, as `compile` does."
    return ""


def write_card(folder: Path, manifest: Manifest, evaluation: Evaluation | None = None) -> None:
    import yaml

    source, scheme = manifest["source"], QuantizationConfig.from_dict(manifest["quantization"])
    base = source["base_model"] or Path(source["name"]).absolute().name
    front: dict[str, object] = {"base_model": base, "base_model_relation": "quantized"} if source["base_model"] else {}
    front |= source["licence"]
    front |= {"pipeline_tag": manifest.get("task", "text-generation"), "tags": ["rbln", "rbln-quant", scheme.weights]}
    licence = source["licence"].get("license_name") or source["licence"].get("license") or "the base model's"
    lines = [next_command("MODEL", manifest)]
    if obstacle := manifest.get("npu_obstacle"):
        lines.append(f"# This runs only in transformers or on a GPU: {' '.join(obstacle.split()).rstrip('.')}.")
    elif flags := target_of(manifest).serve_flags:
        lines[0] += f"    # on a GPU, leave out {flags[0]}"
    elif obstacle := target_of(manifest).serving_obstacle(manifest.get("architecture", "")):
        lines.append(f"# Load MODEL-rbln with optimum-rbln: {obstacle}.")
    else:
        lines.append(serve_command("MODEL-rbln"))
    sections = [
        f"---\n{yaml.safe_dump(front, sort_keys=False, allow_unicode=True)}---",
        f"# {_text(base)}{', quantized' if manifest.get('npu_obstacle') else ' for RBLN NPUs'}",
        f"Made from {_text(base)} by rbln-quant {manifest['rbln_quant_version']}: {scheme} "
        f"({manifest['weights']}, {format_size(manifest['size'])}). Licence: {_text(licence)}. "
        "rbln-quant has not run this model on an NPU.",
        "## Use\n\nMODEL is this folder.\n\n```sh\n" + "\n".join(lines) + "\n```" + _route(manifest),
        f"## Quality\n\n{_quality(manifest, evaluation)}",
        "## Notes\n\n" + ("\n".join(f"- {_text(note)}" for note in manifest["notes"]) or "None."),
    ]
    write_whole(folder / CARD, "\n\n".join(sections) + "\n")
