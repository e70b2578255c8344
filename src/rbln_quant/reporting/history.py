"""The runs that led to a folder, and what may be said of them together."""

from statistics import fmean

from ..formats.files import local_path
from ..results import CARRIED, FITTED, FLOAT, RESCALED, ROUNDED, Cost, Manifest, Origin, Run, significant

_WORST = 5
_VERBS: dict[str, str] = {
    CARRIED: "kept the source's codes",
    RESCALED: "moved to another fp8 format",
    ROUNDED: "rounded",
    FITTED: "rounded to fit the calibration data",
    FLOAT: "left in float",
}


def _run_of(manifest: Manifest) -> Run:
    layers, errors = manifest["layers"], dict[str, list[float]]()
    for record in layers.values():
        errors.setdefault(record["treatment"], []).append(record["error"])
    worst = sorted(layers, key=lambda name: -layers[name]["error"])[:_WORST]
    return Run(
        command=str(manifest["recipe"].get("command")),
        rbln_quant_version=manifest["rbln_quant_version"],
        source=manifest["source"],
        stored_as=list(dict.fromkeys(record["source"] for record in layers.values())),
        quantization=manifest["quantization"],
        weights=manifest["weights"],
        recipe=manifest["recipe"],
        steps=manifest["steps"],
        treatments={
            treatment: Cost(count=len(found), mean_error=significant(fmean(found)), worst_error=max(found))
            for treatment, found in errors.items()
        },
        worst={name: layers[name]["error"] for name in worst if layers[name]["error"]},
        calibration=manifest["calibration"],
        notes=manifest["notes"],
        note_records=manifest["note_records"],
    )


def runs_of(manifest: Manifest) -> list[Run]:
    """Oldest first, ending in the one that wrote the manifest."""
    return [*manifest["history"], _run_of(manifest)]


def sources_of(manifest: Manifest) -> list[Origin]:
    return [*(run["source"] for run in manifest["history"]), manifest["source"]]


def original_of(manifest: Manifest) -> Origin:
    return sources_of(manifest)[0]


def came_quantized(manifest: Manifest) -> bool:
    return original_of(manifest)["format"] != "float"


def rounded(run: Run) -> bool:
    return any(cost["worst_error"] or name in (ROUNDED, FITTED) for name, cost in run["treatments"].items())


def is_exact(manifest: Manifest) -> bool:
    """Whether the projections' weights are the original's, which may itself be quantized."""
    return not any(rounded(run) or run["source"].get("edited") for run in runs_of(manifest))


def is_named(origin: Origin, name: str) -> bool:
    """An adapter's name stands for its base with it merged in."""
    known = [origin["name"], origin.get("adapter", {}).get("name")]
    return any(local_path(name).absolute() == local_path(each).absolute() for each in known if each)


def original_words(manifest: Manifest) -> str:
    first = runs_of(manifest)[0]
    original, words = first["source"], first["source"]["name"]
    if original["revision"]:
        words += f" at commit {original['revision'][:10]}"
    if adapter := original.get("adapter"):
        words += f", with an adapter merged in ({adapter['name']})"
    if came_quantized(manifest):
        base = None if adapter or original["revision"] else original["base_model"]
        words += f", which was already quantized{f' from {base}' if base else ''} ({', '.join(first['stored_as'])})"
    return words


def licence_of(manifest: Manifest) -> dict[str, str]:
    """The latest that a card gave: whoever publishes an output may have set another than the original's."""
    return next((source["licence"] for source in reversed(sources_of(manifest)) if source["licence"]), {})


def licence_words(manifest: Manifest) -> str:
    first, *later = (
        each["licence"].get("license_name") or each["licence"].get("license") for each in sources_of(manifest)
    )
    words = first or "not stated in the original's card"
    if others := [name for name in dict.fromkeys(later) if name and name != first]:
        words += f"; a later card says {' and '.join(others)}"
    return words


def changes(run: Run) -> str:
    """What a run did to the weights."""
    parts = ["its source had been edited since rbln-quant wrote it"] if run["source"].get("edited") else []
    for treatment, cost in run["treatments"].items():
        words = f"{cost['count']} projections {_VERBS.get(treatment, treatment)}"
        if cost["worst_error"]:
            words += f" (error {cost['mean_error']:.2%} on average, {cost['worst_error']:.2%} at worst)"
        parts.append(words)
    return "; ".join(parts)


def weights_sentence(manifest: Manifest) -> str:
    """What became of the weights over all the runs."""
    runs = runs_of(manifest)
    lossy = [run for run in runs if rounded(run)]
    if lossy:
        worst = max(cost["worst_error"] for run in lossy for cost in run["treatments"].values())
        if len(lossy) > 1:
            return f"Rounded in {len(lossy)} runs, whose errors add up: at most {worst:.2%} in a projection in one run."
        when = "" if lossy[0] is runs[-1] else f" by an earlier {lossy[0]['command']}"
        again = " again" if came_quantized(manifest) else ""
        return f"Rounded{again}{when}, with at most {worst:.2%} error in a projection."
    if not is_exact(manifest):
        return "A folder was edited between two runs, so the weights may not be the original's."
    if came_quantized(manifest):
        return "The original's quantized weights are kept exactly, and so is whatever they lost from the float model."
    return "The original's weights are kept exactly."
