"""The commands that take a model from its source to the devices, as `plan` prints them."""

from pathlib import Path

from ..formats.companions import has_tokenizer
from ..formats.outline import Outline
from ..options.declaration import as_flags
from ..options.groups import GraphOptions, HubOptions
from ..planning.offers import Offer
from ..reporting.usage import argument, command, serve_command
from ..sizing.serving import deployment_of
from ..targets import DEFAULT_LAYOUT


def _folder_for(outline: Outline, label: str) -> str:
    """In the working folder, or beside the source if the working folder is inside that."""
    if outline.folder is None:
        return argument(f"{Path(outline.name).name}-{label}")
    source = outline.folder.resolve()
    parent = source.parent if Path.cwd().is_relative_to(source) else Path()
    return argument(parent / f"{source.name}-{label}")


def _label(offer: Offer) -> str:
    parts = [offer.scheme.weights]
    if offer.scheme.input_format:
        parts.append("a8")
    if offer.scheme.quantizes_cache:
        parts.append("kv8")
    if offer.target.layout != DEFAULT_LAYOUT:
        parts.append(offer.target.layout)
    return "-".join(parts)


def _serve(model: str, outline: Outline, offer: Offer, graph: GraphOptions) -> list[str]:
    if not outline.lacks_weights and not has_tokenizer(outline.checkpoint.folder):
        return []
    return [serve_command(model, *offer.target.serving_flags(offer.contents, deployment_of(graph)))]


def commands_for(outline: Outline, offer: Offer | None, graph: GraphOptions, hub: HubOptions) -> list[str]:
    """Without an offer, for the float model as it is."""
    model, which_model, commands = argument(outline.name), as_flags(hub.part(HubOptions).changed()), []
    compiled = _folder_for(outline, "rbln")
    if offer and offer.job:
        (preset, job), output = offer.job, _folder_for(outline, _label(offer))
        commands.append(command(preset.command, model, "-o", output, *as_flags(job.changed()), *which_model))
        model, which_model, compiled = output, [], f"{output}-rbln"
    if offer and offer.target.compiles_itself:
        return [*commands, *_serve(model, outline, offer, graph)]
    sizes = {name: getattr(graph, name) for name in ("npu", "max_seq_len", "batch_size", "num_devices")}
    flags = [*as_flags(sizes), *which_model]
    return [
        *commands,
        command("compile", model, *flags, "--dry-run"),
        command("compile", model, "-o", compiled, *flags),
    ]
