"""Folds, observers and the solver, held against transformers' own models."""

import json

import pytest
import torch
import transformers
from support import (
    CORPUS,
    FAMILIES,
    LAYER,
    SMALL,
    TEXT,
    edited,
    family_model,
    float_logits,
    random_model,
    relative,
    same_bytes,
    shards,
    tensors,
    token_ids,
)

import rbln_quant
from rbln_quant.calibrate import solving, transforms
from rbln_quant.calibrate.observers import Observer
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.formats.describe import describe
from rbln_quant.quant import matmul
from rbln_quant.quant.formats import FP8, INT8
from rbln_quant.runtime.block import read_float_block
from rbln_quant.runtime.ranks import Ranks
from rbln_quant.runtime.runner import Runner

VARIANTS = {name: (name, {}) for name in FAMILIES} | {
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "tied, odd heads": ("llama", {"tie_word_embeddings": True, "head_dim": 24}),
    "sliding qwen": ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
}


@pytest.fixture(params=VARIANTS)
def variant(request, source):
    family, overrides = VARIANTS[request.param]
    return random_model(source, family, **overrides)


def write_ids(path, ids):
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in ids.tolist()))
    return path


def each_feed(step):
    return lambda layer, _: [step(layer, feed) for feed in layer.spec.feeds]


def fold_a_scale(layer, feed):
    for name in feed.readers:
        layer.projections[name].input_scale = 0.03
    layer.fold_input_scale(feed)


FOLDS = {
    "none": lambda *_: None,
    "residual": transforms.rotate_residual,
    "values": lambda layer, _: transforms.rotate_values(
        layer, transforms.head_rotation(layer.spec.attention.head_dim, 1)
    ),
    "columns": each_feed(transforms.balance_columns),
    "input scale": each_feed(fold_a_scale),
}


@pytest.mark.parametrize("fold", FOLDS)
@torch.no_grad()
def test_folds_keep_the_float_logits(fold, variant):
    source, ids = describe(open_checkpoint(variant)), token_ids(batch=2)
    rotates = fold == "residual" and not source.architecture.has_post_norms
    rotation = transforms.random_rotation(64, 0) if rotates else torch.eye(64)
    runner = Runner(source, torch.device("cpu"))
    hidden = next(runner.embed([{"input_ids": ids}])) @ rotation.T
    for index in range(2):
        layer = read_float_block(source, index)
        FOLDS[fold](layer, rotation)
        hidden = runner.run(runner.build(layer), index, hidden, 0)
    assert relative(runner.logits(hidden.flatten(0, 1) @ rotation), float_logits(variant, ids).flatten(0, 1)) < 2e-5


@pytest.mark.parametrize(
    ("options", "bound"),
    [
        ({"weights": "int4"}, 0.85),
        ({"weights": "int8", "activations": "int8", "static": True}, 0.98),
        ({"weights": "fp8", "activations": "fp8"}, 0.98),
    ],
)
def test_fitting_against_plain_rounding_on_unseen_tokens(options, bound, variant, tmp_path):
    data, ids, errors = write_ids(tmp_path / "ids.jsonl", token_ids(64, 32)), token_ids(64, 8, seed=1), {}
    for effort in ("fast", "balanced"):
        notes = rbln_quant.quantize(variant, tmp_path / effort, effort=effort, data=data, **options)["notes"]
        errors[effort] = relative(rbln_quant.load(tmp_path / effort)(ids).logits, float_logits(variant, ids))
    assert errors["balanced"] < bound * errors["fast"] < 0.7
    skipped = transformers.AutoConfig.from_pretrained(variant).model_type in ("gemma2", "gemma3_text")
    assert any("not rotated" in note for note in notes) == (skipped and options["weights"] != "fp8")


@pytest.mark.parametrize("effort", ["balanced", "best"])
def test_the_seed_decides_the_bytes(effort, tmp_path):
    for name, seed in {"a": 1, "b": 1, "c": 2}.items():
        rbln_quant.quantize(CORPUS / "base-qwen2", tmp_path / name, weights="int4", effort=effort, seed=seed, **SMALL)
    assert shards(tmp_path / "a") == shards(tmp_path / "b") != shards(tmp_path / "c")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ct-w4a16-group", {"weights": "int4"}),
        ("modelopt-int4-awq", {"weights": "int4", "kv_cache": "fp8"}),
        ("ct-fp8-kv-phi3", {"weights": "int4", "sdk": "0.8"}),
        ("base-qwen2", {"weights": "fp8", "activations": "fp8", "kv_cache": "fp8", "sdk": "0.9"}),
    ],
)
def test_requantizing_and_older_sdks(name, options, out):
    result = rbln_quant.quantize(CORPUS / name, out, effort="balanced", samples=8, seq_len=128, **options)
    assert {record["treatment"] for record in result["layers"].values()} == {"fitted"}
    assert rbln_quant.evaluate(out, reference=CORPUS / name, data=TEXT, **SMALL)["kl"] < 0.005


def test_scales_are_the_peaks_that_transformers_sees(out, tmp_path):
    folder, ids, peaks = family_model("qwen3"), token_ids(64, 4), {}
    options = {"weights": "fp8", "activations": "fp8", "kv_cache": "fp8"}
    rbln_quant.quantize(folder, out, data=write_ids(tmp_path / "ids.jsonl", ids), **options)
    stored, model = tensors(out), transformers.AutoModelForCausalLM.from_pretrained(folder)
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.weight.data = stored[f"{name}.weight"].float() * stored[f"{name}.weight_scale"]
            module.register_forward_pre_hook(
                lambda _, x, key=f"{name}.input_scale": peaks.update({key: x[0].abs().max()})
            )
    for index, cached in enumerate(model(ids).past_key_values.layers):  # after k_norm and RoPE
        peaks |= {
            f"model.layers.{index}.self_attn.{x}_scale": t.abs().max()
            for x, t in zip("kv", (cached.keys, cached.values), strict=True)
        }
    assert len(peaks) == 18
    for key, peak in peaks.items():
        assert stored[key].item() == pytest.approx(peak.item() * FP8.headroom / 448, rel=1e-4), key


@pytest.mark.parametrize(
    ("name", "options", "scheme"),
    [
        ("modelopt-fp8-kv-clamped-qwen3", {}, ("fp8", "fp8", None)),
        ("ct-fp8-dynamic-llama-tied", {}, ("fp8", "fp8", None)),
        ("quark-fp8-kv-fp8mode-qwen2", {"observer": "mse"}, ("fp8", "fp8", None)),
        ("ct-w8a8", {}, ("int8", "fp8", True)),
        ("ct-w8a8", {"static": True, "npu": "RBLN-CA22", "observer": "percentile"}, ("int8", "fp16", None)),
    ],
)
def test_calibrate_keeps_the_codes(name, options, scheme, out):
    result = rbln_quant.calibrate_scales(CORPUS / name, out, **SMALL, **options)
    assert tuple(result["quantization"].get(key) for key in ("activations", "kv_caches", "dynamic")) == scheme
    ours, theirs = tensors(out), tensors(CORPUS / name)
    assert all(same_bytes(ours[key], theirs[key]) for key in theirs if key.endswith("_proj.weight"))
    assert all(0 < ours[key] < 0.1 for key in ours if key.endswith((".k_scale", ".v_scale")))
    assert rbln_quant.evaluate(out, reference=CORPUS / name, data=TEXT, **SMALL)["kl"] < 0.01


def test_int8_activations_are_static_where_biases_break_dynamic_ones(out):
    result = rbln_quant.calibrate_scales(CORPUS / "autoround-gptq-asym-qwen2", out, activations="int8", **SMALL)
    assert "dynamic" not in result["quantization"]
    assert {value.item() for key, value in tensors(out).items() if key.endswith("input_scale")} == {1}


def test_a_zero_kv_scale_is_never_written(source, refused):
    edited("fbgemm-fp8", source, lambda stored: stored[LAYER + "self_attn.v_proj.weight"].zero_())
    refused(["calibrate", source, "--activations", "fp16", "--samples", 1], LAYER + "self_attn", "all zero")


def test_observers_against_direct_computation():
    values = torch.randn(1_000_000, generator=torch.Generator().manual_seed(0)) ** 3

    def scale(method):
        observer = Observer("x", INT8, method)
        for part in values.split(300_000):
            observer.see(part)
        return observer.choose_scale(Ranks())[0] / INT8.headroom

    def error(step):
        return float(((values / step).round().clamp(-128, 127) * step - values).square().sum())

    assert scale("minmax") * 127 == pytest.approx(float(values.abs().max()))
    assert scale("percentile") * 127 == pytest.approx(float(values.abs().quantile(0.99999)), rel=0.03)
    assert error(scale("mse")) < 1.02 * min(error(step) for step in torch.linspace(0.2, 1, 30) * scale("minmax"))


def test_eight_tokens_are_enough_to_finish(out):
    result = rbln_quant.quantize(CORPUS / "base-llama", out, weights="int4", samples=1, seq_len=8)
    assert "8 tokens are few" in " ".join(result["notes"])
    assert relative(rbln_quant.load(out)(token_ids()).logits, float_logits(CORPUS / "base-llama", token_ids())) < 0.2
    assert not torch.equal(*(tensors(f)["model.embed_tokens.weight"] for f in (out, CORPUS / "base-llama")))


def test_a_fit_to_few_tokens_is_damped_more_and_says_so(out, monkeypatch):
    dampings, prepare, most = [], solving.Solver.prepare, {}

    def watched(hessians, dtype, damping, name):
        dampings.append(float(damping))
        return prepare(hessians, dtype, damping, name)

    monkeypatch.setattr(solving.Solver, "prepare", watched)
    for samples in (32, 1):
        result = rbln_quant.quantize(
            family_model("llama"), out, weights="int4", samples=samples, seq_len=64, overwrite=True
        )
        assert any("damped more" in note for note in result["notes"]) == (samples == 1)
        most[samples] = max(dampings)
    assert most[1] > 5 * most[32]


@pytest.mark.parametrize(("data", "suggested"), [(TEXT, True), (["builtin", TEXT], False)])
def test_the_mix_is_suggested_for_a_single_source(data, suggested, out):
    notes = rbln_quant.quantize(CORPUS / "base-llama", out, weights="int4", data=data, **SMALL)["notes"]
    assert any("add --data builtin" in note for note in notes) == suggested


def test_the_largest_activation_lies_on_the_fp8_grid():
    observer, values = Observer("x", FP8, "minmax"), torch.tensor([0.3, -2917.0])
    observer.see(values)
    scale, _ = observer.choose_scale(Ranks())
    assert float((values[1] / scale).to(torch.float8_e4m3fn)) * scale == pytest.approx(-2917, rel=1e-6)


@pytest.mark.parametrize(("weights", "same"), [("int4", False), ("int8", True)])
def test_bf16_products_serve_only_coarse_schemes_and_cost_them_little(weights, same, tmp_path, monkeypatch):
    source, errors, ids = family_model("llama"), [], token_ids(64, 8)
    monkeypatch.setattr(matmul, "_SMALL", 0)
    for name, has_bf16 in {"float32": False, "bf16": True}.items():
        monkeypatch.setattr(matmul, "_HAS_BF16", has_bf16)
        rbln_quant.quantize(source, tmp_path / name, weights=weights, effort="balanced", samples=16, seq_len=64)
        errors.append(relative(rbln_quant.load(tmp_path / name)(ids).logits, float_logits(source, ids)))
    assert (shards(tmp_path / "float32") == shards(tmp_path / "bf16")) == same
    assert errors[1] == pytest.approx(errors[0], rel=0.1)
