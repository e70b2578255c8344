"""Perplexity, KL and top-1 agreement under the NPU's rounding, computed one layer at a time."""

import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .data.records import SUFFIXES, Record, read_records, read_text
from .data.windows import batched, spread, token_ids
from .errors import RblnQuantError
from .families import EMBEDDING
from .formats.decode import tiles
from .formats.describe import Source
from .progress import track
from .quant.matmul import product
from .runtime.attention import IMPLEMENTATION
from .runtime.block import read_table, significant
from .runtime.loading import Runnable, load_tokenizer
from .runtime.runner import Runner
from .runtime.states import States, Store

_REFERENCE = "reference"
_LOGIT_VALUES = 1 << 24  # scored at a time


def text_windows(data: str, tokenizer: Any, length: int, count: int) -> list[list[int]]:
    """The text's tokens, with no special ones added, cut into whole windows, of which `count` are used."""
    path = Path(data).expanduser()
    plain = path.is_file() and path.suffix.lower() not in SUFFIXES[2:]
    records = [Record("text", read_text(path), data)] if plain else read_records(data)
    ids = [token for record in records for token in token_ids(record, tokenizer)]
    if len(ids) < length:
        raise RblnQuantError(f"{data} is too little text: {len(ids)} tokens, for windows of {length}. Lower --seq-len.")
    return [ids[start : start + length] for start in spread(range(0, len(ids) - length + 1, length), count)]


def _parts(runnable: Runnable) -> list[str]:
    """The kinds of rounding. Each names a run of the model with that kind and those before it."""
    scheme = runnable.plan.scheme if runnable.plan else None
    on = {"activations": scheme and scheme.activations != "fp16", "kv_cache": scheme and scheme.kv_caches == "fp8"}
    return ["weights", *(part for part in on if on[part])]


def _rotation_back(source: Source, reference: Source) -> Tensor | None:
    """The rotation from a checkpoint's hidden states to the reference's, found from their embeddings."""
    ours, theirs = read_table(source, EMBEDDING), read_table(reference, EMBEDDING)
    parts = spread(tiles(ours.shape), math.ceil(4 * ours.shape[1] / len(tiles(ours.shape)[0])))
    a, b = (torch.cat([table.floats(rows) for rows in parts]) for table in (ours, theirs))
    if torch.equal(a, b):
        return None
    left, _, right = torch.linalg.svd(product(b.T, a.T).double())
    return (left @ right).float()


def _distance(states: States, reference: States, rotation: Tensor | None) -> float:
    """Each token's relative error, averaged, so that a few tokens with huge activations do not decide it."""
    errors = []
    for ours, theirs in zip(states, reference, strict=True):
        ours = ours if rotation is None else product(ours, rotation.to(ours.device))
        errors.append(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-20)).flatten())
    return significant(float(torch.cat(errors).mean()))


def _advance(runner: Runner, module: torch.nn.Module, index: int, states: States) -> None:
    for i, hidden in enumerate(states):
        states[i] = runner.run(module, index, hidden)


def _scores(runners: dict[str, Runner], streams: dict[str, States], batches: list[Tensor]) -> dict[str, Tensor]:
    """For each stream, the mean negative log-likelihood, KL from the reference, and top-1 agreement with it."""
    heads = {runner: runner.head() for runner in set(runners.values())}
    sums = {name: torch.zeros(3, dtype=torch.float64) for name in streams}
    step = max(1, _LOGIT_VALUES // next(iter(heads)).source.architecture.vocabulary)
    for i, ids in enumerate(track(batches, "Scoring", unit="step")):
        hidden = {name: states[i][:, :-1].flatten(0, 1).split(step) for name, states in streams.items()}
        for j, targets in enumerate(ids[:, 1:].flatten().split(step)):
            logs = {name: heads[runners[name]](parts[j]).log_softmax(-1) for name, parts in hidden.items()}
            p = logs.get(_REFERENCE, logs["weights"])
            chances, best = p.exp(), p.argmax(-1)
            for name, q in logs.items():
                likelihood = q.gather(1, targets[:, None].to(q.device)).sum()
                sums[name] += torch.stack(
                    [-likelihood, (p - q).mul_(chances).sum(), (q.argmax(-1) == best).sum()]
                ).cpu()
    return {name: total / sum(ids[:, 1:].numel() for ids in batches) for name, total in sums.items()}


@torch.no_grad()
def evaluate_model(
    model: Runnable, reference: Source | None, data: str, count: int, length: int, device: torch.device, memory: int
) -> dict[str, Any]:
    """`reference` runs in float32 with its weights decoded exactly, and no activation or KV rounding."""
    ours, parts = model.source.architecture, _parts(model)
    if reference and reference.architecture.vocabulary != ours.vocabulary:
        raise RblnQuantError(
            f"The reference has {reference.architecture.vocabulary} tokens and the checkpoint {ours.vocabulary}, "
            "so they are different models. Give the checkpoint's own source as --reference."
        )
    try:
        tokenizer = load_tokenizer(model.source.checkpoint)
    except RblnQuantError:
        if not reference:
            raise
        tokenizer = load_tokenizer(reference.checkpoint)
    batches = batched(text_windows(data, tokenizer, length, count))
    if not all(ids.min() >= 0 and ids.max() < ours.vocabulary for ids in batches):
        raise RblnQuantError(f"{data} has token ids outside the model's {ours.vocabulary}. Tokenize it for this model.")

    runners = dict.fromkeys(parts, runner := Runner(model.source, device))
    depth, alike, rotation, layers = ours.layers, False, None, []
    if reference:
        theirs = reference.architecture
        capped = theirs.config.get("attn_logit_softcapping")  # only eager attention applies it
        runners[_REFERENCE] = Runner(reference, device, "eager" if capped else IMPLEMENTATION)
        depth, alike = max(depth, theirs.layers), (theirs.layers, theirs.hidden) == (ours.layers, ours.hidden)
        rotation = _rotation_back(model.source, reference) if alike else None

    with tempfile.TemporaryDirectory(prefix="rbln-quant-") as folder:
        store = Store(Path(folder), memory, device)
        streams = {name: States(store, map(r.embedder(batches), batches)) for name, r in runners.items()}
        for index in track(range(depth), "Evaluating"):
            if reference and index < len(reference.layers):
                module = runners[_REFERENCE].build(Runnable(reference).layer(index))
                _advance(runners[_REFERENCE], module, index, streams[_REFERENCE])
            if index >= ours.layers:
                continue
            layer = model.layer(index)
            for part in reversed(parts):  # each kind of rounding is taken away once its run is done
                _advance(runner, runner.build(layer, model.dynamic and part != "weights"), index, streams[part])
                layer.kv_scales = None
                for projection in layer.projections.values() if part == "activations" else ():
                    projection.input_scale = None
            if alike:
                errors = {part: _distance(streams[part], streams[_REFERENCE], rotation) for part in parts}
                layers.append({"layer": index, "error": errors[parts[-1]], "error_by_source": _added(errors)})
        scores = _scores(runners, streams, batches)

    if not all(score.isfinite().all() for score in scores.values()):
        raise RblnQuantError(f"The logits are not finite on {data}. Check the checkpoint's scales and the reference.")
    final = scores[parts[-1]]
    return {
        "tokens": sum(ids.numel() for ids in batches),
        "perplexity": float(final[0].exp()),
        "reference_perplexity": float(scores[_REFERENCE][0].exp()) if reference else None,
        "kl": max(0.0, float(final[1])) if reference else None,
        "top1": float(final[2]) if reference else None,
        "kl_by_source": _added({part: float(scores[part][1]) for part in parts}) if reference else None,
        "layers": layers,
    }


def _added(totals: dict[str, float]) -> dict[str, float]:
    """What each kind of rounding adds to those before it."""
    before = [0.0, *totals.values()]
    return {part: significant(total - earlier) for (part, total), earlier in zip(totals.items(), before, strict=False)}
