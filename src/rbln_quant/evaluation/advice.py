"""What would help a model that failed a gate, from what was measured of it."""

import statistics
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from ..notes import Note
from ..options.groups import EFFORTS
from ..quant.formats import INT8
from ..results import BUILT_IN_KINDS, RECALL, Manifest, Measures, Scores
from ..runtime.loading import ModelLoader
from ..targets.graph import GraphOptions
from ..targets.memory import fewest_devices
from ..targets.scheme import QuantizationConfig

_OUT_OF_LINE = 1.5  # times the median, of a kind of text or of what a layer adds to the error
_WORTH_SAYING = 0.2  # of the KL, for one kind of rounding
_WITHOUT = {"activations": ("the activations", "--activations fp16"), "kv_cache": ("the KV cache", "--kv-cache fp16")}


def _advice(text: str, shared: str | None = None) -> Note:
    return Note("advice", text, severity="advice", shared=shared)


def _worst(scores: Scores) -> Measures:
    return max([scores, *scores["by_kind"].values(), scores["images"] or scores], key=lambda each: each["kl"] or 0)


def _on_rounding(worst: Measures, manifest: Manifest | None) -> Iterator[Note]:
    kl, by_source = worst["kl"] or 0, worst["kl_by_source"] or {}
    for part, cost in sorted(by_source.items(), key=lambda item: -item[1]):
        if cost <= _WORTH_SAYING * kl:
            return
        share = f"costs {min(1, cost / kl):.0%} of the worst KL"
        if part in _WITHOUT:
            what, flag = _WITHOUT[part]
            yield _advice(f"Rounding {what} {share}. With {flag}, that would be about {max(0, kl - cost):.3g}.")
            continue
        effort = manifest["recipe"].get("effort") if manifest else None
        more = dict(pairwise(EFFORTS)).get(str(effort))
        way_out = f" Quantize the float model with --effort {more}, which fits them better." if more else ""
        yield _advice(f"Rounding the weights {share}.{way_out}")


def _on_text(scores: Scores) -> Iterator[Note]:
    kls = {kind: measures["kl"] or 0 for kind, measures in scores["by_kind"].items() if kind != RECALL}
    if len(kls) < 2:
        return
    worst = max(kls, key=kls.__getitem__)
    usual = statistics.median(kl for kind, kl in kls.items() if kind != worst)
    if kls[worst] > _OUT_OF_LINE * usual > 0:
        text, shared = (
            f"KL on {name} is {kls[worst] / usual:.1f} times that on the other kinds. Fit to other text like it too: "
            "quantize with --data builtin --data FILE."
            for name in (worst, worst if worst in BUILT_IN_KINDS else "one kind of text")
        )
        yield _advice(text, shared)


def _on_layers(scores: Scores, model: ModelLoader) -> Iterator[Note]:
    """A layer's share is of the squared error, since independent errors add in squares."""
    errors = [0.0, *(layer["error_by_source"]["weights"] ** 2 for layer in scores["layers"])]
    growth = {index: max(0.0, after - before) for index, (before, after) in enumerate(pairwise(errors))}
    if len(growth) < 2 or not any(growth.values()):
        return
    usual, architecture = statistics.median_low(growth.values()), model.source.architecture
    worst = [
        index for index in sorted(growth, key=growth.__getitem__)[::-1][:2] if growth[index] > _OUT_OF_LINE * usual
    ]
    if not worst:
        return
    share = sum(growth[index] for index in worst) / sum(growth.values())
    flags = " ".join(f"--keep-float '{architecture.names.in_block(index, '*')}'" for index in worst)
    found = f"The weights of layer {' and '.join(map(str, worst))} add {share:.0%} of the hidden states' error"
    if reason := model.target.unsupported_float(architecture):
        yield _advice(f"{found}, but {reason} and {flags}.")
    else:
        yield _advice(f"{found}. Leave them in float with {flags}.")


def _on_scheme(model: ModelLoader, scheme: QuantizationConfig, graph: GraphOptions) -> Iterator[Note]:
    architecture, format = (model.contents or model.source).architecture, scheme.weight_format
    larger = format.beside or (INT8 if format.is_coarse or not architecture.has_experts else None)
    if larger == format or (larger and model.target.unsupported_weights(architecture, larger)):
        larger = None
    if larger is None and model.target.unsupported_weights(architecture, None):
        return
    bigger = replace(scheme, weights=larger.name, activations="fp16", dynamic=False) if larger else None
    now, then = (fewest_devices(graph, architecture, each, model.target) for each in (scheme, bigger))
    name = f"--weights {larger}" if larger else "the float model"
    where = f"{graph.npu} for {graph.max_seq_len} tokens at batch size {graph.batch_size or 1}"
    if then is None:
        yield _advice(f"The next more accurate scheme is {name}, which does not fit {where}.")
    else:
        yield _advice(
            f"The next more accurate scheme is {name}. It needs {then} of {where}, and this one {now or 'more'}."
        )


def advice(scores: Scores, model: ModelLoader, manifest: Manifest | None, graph: GraphOptions) -> Iterator[Note]:
    if model.scheme is None:
        return
    worst = _worst(scores)
    yield from _on_rounding(worst, manifest)
    if not worst["kl"] or (worst["kl_by_source"] or {})["weights"] > _WORTH_SAYING * worst["kl"]:
        yield from _on_text(scores)
        yield from _on_layers(scores, model)
        yield from _on_scheme(model, model.scheme, graph)
