"""What `plan` found, as a table for a terminal."""

import textwrap
from collections.abc import Iterator

from ..results import Choice, Choices, Placement
from ..sizes import format_size
from ..targets import DEFAULT_LAYOUT
from ..targets.scheme import QuantizationConfig

_WIDTH = 100
_ROW = "{:<2}{:<12}{:<14}{:<7}{:>8}{:>11}{:>11}{:>6}{:>15}"


def _figures(placement: Placement) -> list[object]:
    sizes = [format_size(placement["weights"]), format_size(placement["kv_cache"])]
    return [placement["num_devices"], *sizes, "yes" if placement["fits"] else "no", placement["max_batch_size"]]


def _scheme(choice: Choice) -> list[str]:
    scheme = QuantizationConfig.from_dict(choice["quantization"])
    layout = "" if choice["layout"] == DEFAULT_LAYOUT else f" ({choice['layout']})"
    return [scheme.weights + layout, scheme.activation_words, scheme.kv_caches]


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, break_on_hyphens=False, break_long_words=False)


def planned(result: Choices) -> Iterator[str]:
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
    for refusal in result["not_offered"]:
        yield from _wrapped(f"Not offered: {refusal}")
    yield from _wrapped(f"* Recommended: {result['reason']}" if recommended else result["reason"])
    if recommended:
        yield ""
        yield "Next (--json has the commands for every row):"
        yield from (f"  {line}" for line in recommended["commands"])
