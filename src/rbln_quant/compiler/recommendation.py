"""Which candidate `plan` recommends, and why. What it says of accuracy is the order in docs/benchmarks.md."""

from ..results import Choice, Placement
from ..sizes import format_size
from ..targets import DEFAULT_LAYOUT
from ..targets.npus import USUAL_DEVICE_COUNTS
from ..targets.scheme import QuantizationConfig


def _devices(placement: Placement) -> str:
    return "1 device" if placement["num_devices"] == 1 else f"{placement['num_devices']} devices"


def _in_words(choice: Choice) -> str:
    scheme = QuantizationConfig.from_dict(choice["quantization"])
    words = f"{scheme.weights} weights"
    if choice["layout"] != DEFAULT_LAYOUT:
        words += f" in the {choice['layout']} layout"
    if scheme.input_format:
        words += f" and {scheme.activations} activations"
    if scheme.quantizes_cache:
        words += f" with an {scheme.kv_caches} KV cache"
    return words


def _nothing_fits(candidates: list[Choice], available: int) -> str:
    nearest = min(candidates, key=lambda choice: choice["weights"] + choice["kv_cache"])
    way_out = "Use more devices, or a shorter --max-seq-len."
    if nearest["weights"] > available:
        way_out = "Use more devices, an NPU with more memory, or a smaller model."
    elif nearest["max_batch_size"]:
        way_out = f"Use more devices, a shorter --max-seq-len, or --batch-size {nearest['max_batch_size']}."
    return (
        f"Nothing fits. On {_devices(nearest)}, even {_in_words(nearest)} need "
        f"{format_size(nearest['weights'] + nearest['kv_cache'])} of each one's {format_size(available)}. {way_out}"
    )


def recommend(
    candidates: list[Choice], unquantized: Placement | None, *, available: int, is_ready: bool
) -> tuple[Choice | None, str]:
    """Of those that need the fewest devices, the first: `candidates` has the most accurate first."""
    fitting = [choice for choice in candidates if choice["fits"]]
    if not fitting:
        return None, _nothing_fits(candidates, available)
    best = min(fitting, key=lambda choice: (choice["num_devices"] not in USUAL_DEVICE_COUNTS, choice["num_devices"]))
    scheme, first = QuantizationConfig.from_dict(best["quantization"]), candidates[0]
    if is_ready:
        return best, f"rbln-quant has already written it with {_in_words(best)}, and it fits {_devices(best)}."

    sentences = [f"Use {_in_words(best)} on {_devices(best)}."]
    if best is first:
        sentences.append("No other scheme is expected to lose less accuracy, and none makes do with fewer devices.")
    else:
        needs = f"need {_devices(first)}" if first["fits"] else f"do not fit {_devices(first)}"
        sentences.append(
            f"Of the schemes that fit so few, it should lose the least accuracy; {_in_words(first)} lose less, "
            f"but {needs}."
        )
    if scheme.weight_format.is_coarse:
        sentences.append("In the benchmarks int4 loses far more than 8 bits do, and fitting it to text is slow.")
    if scheme.quantizes_cache:
        sentences.append("An fp8 cache harms some models much more than others.")
    if unquantized and unquantized["fits"] and unquantized["num_devices"] <= best["num_devices"]:
        sentences.append(f"The float model fits {_devices(unquantized)} too, and loses nothing.")
    sentences.append("The order is that of benchmarks on a small model; `rbln-quant evaluate` measures this one.")
    return best, " ".join(sentences)
