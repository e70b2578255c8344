"""Evaluations and comparisons with chosen figures, as `--save` leaves them."""

import json
from itertools import combinations

from support import CORPUS


def measures(kl, interval=None):
    return {
        "tokens": 8192,
        "windows": 16,
        "perplexity": 14.8,
        "reference_perplexity": 13.9,
        "kl": kl,
        "kl_interval": interval,
        "kl_percentiles": {"maximum": 60 * kl, "99": 9 * kl, "median": kl / 2, "minimum": 0.0},
        "top1": 0.91,
        "kl_by_source": {"weights": kl},
    }


def task(accuracy):
    scores = {"accuracy": accuracy, "stderr": 0.01, "reference_accuracy": 0.5, "reference_stderr": 0.01}
    return {"metric": "acc", "samples": 2500, **scores}


def evaluation(kl=0.01, interval=(0.009, 0.011), **changes):
    return {
        **measures(kl, interval),
        **dict.fromkeys(("images", "cosine", "worst_cosine", "max_kl", "min_cosine")),
        "by_position": [{"start": 64 * n, "stop": 64 * n + 64, "kl": kl, "kl_by_source": {}} for n in range(8)],
        "tasks": {"lambada_openai": task(0.49)},
        "layers": [],
        "notes": [],
        "checkpoint": "out",
        "reference": str(CORPUS / "base-llama"),
        "data": "built-in",
        "quantization": {"format": "rbln", "weights": "int8", "activations": "fp16", "kv_caches": "fp16"},
        "npu": "RBLN-CA22",
        "passed": True,
        "saved": True,
    } | changes


def pair(first, second):
    gap = first["kl"] - second["kl"]
    better = None if abs(gap) < 0.0003 else min(first, second, key=lambda each: each["kl"])["checkpoint"]
    differences = [
        {"measure": "kl", "difference": gap, "interval": [gap - 0.0003, gap + 0.0003], "better": better},
        {"measure": "lambada_openai", "difference": 0.0, "interval": [-0.01, 0.01], "better": None},
    ]
    names = {"first": first["checkpoint"], "second": second["checkpoint"]}
    return {**names, "distinguishable": bool(better), "differences": differences}


def comparison(names, kls, sizes):
    candidates = [
        evaluation(kl, [0.9 * kl, 1.2 * kl], checkpoint=name, size=int(size), weights=int(size), num_devices=1)
        for name, kl, size in zip(names, kls, sizes, strict=True)
    ]
    return {
        "reference": candidates[0]["reference"],
        "data": "built-in",
        "max_seq_len": 8192,
        "batch_size": 1,
        "candidates": candidates,
        "pairs": [pair(*two) for two in combinations(candidates, 2)],
        "best": None,
        "verdict": f"{names[0]} and {names[1]} come closest to the reference.",
        "failures": [],
        "passed": True,
        "notes": [],
    }


def save(folder, scores, compared=None):
    (folder / "rbln_quant_evaluation.json").write_text(json.dumps(scores))
    if compared:
        (folder / "rbln_quant_comparison.json").write_text(json.dumps(compared))
