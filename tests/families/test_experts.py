"""Every mixture of experts through every command, against transformers and the vendor's own class."""

import importlib.util
from collections import Counter

import pytest
import torch
import transformers
from support import (
    REBEL,
    SMALL,
    TEXT,
    edited,
    random_model,
    read_json,
    relative,
    same_bytes,
    tensors,
    token_ids,
)
from tiny_experts import MIXTURES, decoded, distance, loaded, published, stored_as
from tiny_vision import patches

import rbln_quant
from rbln_quant.calibrate.calibration import Calibration
from rbln_quant.formats.decode import Decoder
from rbln_quant.runtime.weights import SpilledWeight, StoredWeight

IDS = token_ids(batch=2)
FP8 = {"weights": "fp8", "layout": "vllm", "kv_cache": "fp8", **SMALL}
IN_TRANSFORMERS = ["qwen3_moe", "qwen2_moe", "mixtral"]
OTHER_STORAGE = {"qwen3_vl_moe": ["transposed", "linears"]}


def notes(result):
    return " ".join(result["notes"])


@pytest.mark.parametrize("family", MIXTURES)
def test_block_fp8_with_an_fp8_cache(family, out, tmp_path):
    source = published(family)
    expected = loaded(source)(IDS).logits
    assert relative(rbln_quant.load(source)(IDS).logits, expected) < 1e-5

    result = rbln_quant.quantize(source, out, **FP8)
    assert result["weights"] == "fp8 per block of 128x128" and "not on an NPU" in notes(result)  # being so small
    assert ("leave them random" in notes(result)) == (family not in IN_TRANSFORMERS)
    oracle = decoded(out, tmp_path / "decoded")
    assert distance(rbln_quant.load(out)(IDS).logits, oracle(IDS).logits) < 1e-3
    assert 0.003 < distance(oracle(IDS).logits, expected) < 0.15

    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    (tmp_path / "ids.jsonl").write_text("".join(f'{{"input_ids": {row}}}\n' for row in IDS.tolist()))
    scores = rbln_quant.evaluate(out, reference=source, data=tmp_path / "ids.jsonl", samples=2, seq_len=IDS.shape[1])
    theirs, ours = (logits[:, :-1].log_softmax(-1) for logits in (expected, oracle(IDS).logits))
    assert scores["kl"] == pytest.approx(float((theirs.exp() * (theirs - ours)).sum(-1).mean()), rel=0.03)

    prompt, tokens = tokenizer("The").input_ids, rbln_quant.generate(out, "The", max_new_tokens=3)["tokens"]
    assert oracle(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == tokens

    for storage in OTHER_STORAGE.get(family, ["stacked", "linears"]):
        rbln_quant.quantize(stored_as(family, storage), tmp_path / storage, **FP8)
        other = tensors(tmp_path / storage)  # which also has a copy of a tied head
        assert all(same_bytes(values, other[name]) for name, values in tensors(out).items())


@pytest.mark.parametrize("weights", ["fp8", "int8"])
@pytest.mark.parametrize("family", IN_TRANSFORMERS)
def test_transformers_loads_the_vllm_layout(family, weights, out):
    rbln_quant.quantize(published(family), out, weights=weights, layout="vllm")
    assert distance(loaded(out)(IDS).logits, rbln_quant.load(out)(IDS).logits) < 0.01


@pytest.mark.parametrize("family", MIXTURES)
def test_fitted_int4_beats_rounding(family, out, tmp_path):
    source, options = published(family), {"weights": "int4", "layout": "vllm"}
    result = rbln_quant.quantize(source, out, **options, samples=8, seq_len=256)
    assert "rotate_residual" in [step["step"] for step in result["steps"]]
    assert distance(rbln_quant.load(out)(IDS).logits, decoded(out, tmp_path / "decoded", bits=4)(IDS).logits) < 1e-4
    rbln_quant.quantize(source, tmp_path / "rounded", **options, effort="fast")
    fitted, rounded = (
        rbln_quant.evaluate(folder, reference=source, data=TEXT, samples=3, seq_len=100)["kl"]
        for folder in (out, tmp_path / "rounded")
    )
    assert fitted < 0.6 * rounded


@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_experts_without_tokens(effort, source, out, tmp_path):
    """Two tokens reach at most four of eight experts, and any other text shows how the rest were treated."""
    random_model(source, "qwen3_moe", num_experts=8, num_experts_per_tok=2, moe_intermediate_size=32)
    options = {"weights": "int8", "layout": "vllm", "kv_cache": "fp8", "samples": 1, "seq_len": 2}
    result = rbln_quant.quantize(source, out, effort=effort, **options)
    counts = [record["tokens"] for name, record in result["layers"].items() if name.endswith("down_proj")]
    assert len(counts) == 16 and sum(counts) == 2 * 2 * 2
    assert f"16 of 16 experts saw fewer than 32 tokens, and {counts.count(0)} of them none" in notes(result)
    ours, theirs = decoded(out, tmp_path / "decoded").state_dict(), loaded(source).state_dict()
    for name in [name for name in theirs if ".experts." in name]:
        assert max(map(relative, ours[name], theirs[name])) < 0.02


def test_calibrate_keeps_the_experts_codes(source, out):
    rbln_quant.quantize(published("mixtral"), source, weights="fp8", layout="vllm")
    result = rbln_quant.calibrate_scales(source, out, layout="vllm", weights="fp8", **SMALL)
    before, after = tensors(source), tensors(out)
    assert result["quantization"]["kv_caches"] == "fp8"
    assert {key.rpartition(".")[2] for key in after.keys() - before.keys()} == {"k_scale", "v_scale"}
    assert all(torch.equal(after[key].float(), before[key].float()) for key in before)


@pytest.mark.parametrize("family", [family for family in MIXTURES if family != "granitemoe"])
def test_optimum_layout_keeps_experts_in_float(family, out, tmp_path):
    source, fitted = published(family), tmp_path / "fitted"
    model = loaded(source)
    rbln_quant.quantize(source, out, weights="int8")
    stored, state = tensors(out), model.state_dict()
    assert stored.keys() >= state.keys()
    assert all(torch.equal(stored[key], state[key]) for key in state if ".experts." in key)

    options = {"activations": "int8", "static": True, "effort": "balanced", "samples": 8, "seq_len": 128}
    rbln_quant.quantize(source, fitted, weights="int8", **options)
    assert distance(loaded(fitted)(IDS).logits, model(IDS).logits) < 0.08
    assert distance(rbln_quant.load(fitted)(IDS).logits, model(IDS).logits) < 0.08

    if importlib.util.find_spec("optimum"):
        assert rbln_quant.compile(fitted, npu=REBEL, dry_run=True)["logit_error"] < 1e-4


def test_rotation_reaches_images_routers_and_float_experts(out):
    source, inputs = published("qwen3_vl_moe"), patches()
    result = rbln_quant.quantize(source, out, weights="int8", activations="int8", effort="balanced", **SMALL)
    assert "rotate_residual" in [step["step"] for step in result["steps"]]
    assert distance(rbln_quant.load(out)(**inputs).logits, loaded(source)(**inputs).logits) < 0.05


@pytest.mark.parametrize("options", [{"weights": "nvfp4"}, {"weights": "fp8", "layout": "vllm", "kv_cache": "fp8"}])
def test_experts_are_read_a_few_at_a_time_and_not_for_each_batch(options, source, out, monkeypatch):
    random_model(source, "qwen3_moe", num_experts=16, num_experts_per_tok=4, moe_intermediate_size=32)
    reads, held, start, process = Counter(), [], Decoder.__init__, Calibration.process

    def counting(self, folder, linear):
        reads[linear.storage.codes.tensor.name] += 1
        start(self, folder, linear)

    def watched(self, block):
        process(self, block)
        held.extend(type(block.projections[name].weight) for name in block.spec.routed)

    monkeypatch.setattr(Decoder, "__init__", counting)
    monkeypatch.setattr(Calibration, "process", watched)
    rbln_quant.quantize(source, out, **options, samples=32, seq_len=512)  # in eight batches
    assert max(count for name, count in reads.items() if ".experts." in name) == 2
    assert set(held) <= {StoredWeight, SpilledWeight}


def test_float_experts_keep_their_dtype(source, out):
    random_model(source, "qwen3_moe", torch.bfloat16, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
    rbln_quant.quantize(source, out, weights="int4", **SMALL)
    assert {values.dtype for name, values in tensors(out).items() if ".experts." in name} == {torch.bfloat16}


def test_stacks_of_block_fp8_are_carried(source, out):
    """As transformers' own fp8 quantizer saves them: `gate_up_proj` beside `gate_up_proj_scale_inv`."""
    sizes = {"hidden_size": 256, "head_dim": 64, "num_experts": 2, "moe_intermediate_size": 128}
    floats = random_model(source / "float", "qwen3_moe", num_hidden_layers=1, num_experts_per_tok=1, **sizes)
    expected = {}

    def change(stored):
        stored.clear()
        stored.update(loaded(floats).state_dict())
        for key in [key for key in stored if "_proj" in key]:
            scale = torch.rand(*stored[key].shape[:-2], *(size // 128 for size in stored[key].shape[-2:])) / 99 + 0.01
            spread = scale.repeat_interleave(128, -1).repeat_interleave(128, -2)
            stored[key], stored[f"{key}_scale_inv"] = (stored[key] / spread).to(torch.float8_e4m3fn), scale
            expected[key] = stored[key].float() * spread

    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    folder = edited(floats, source / "fp8", change, lambda config: config.update(quantization_config=settings))
    rbln_quant.convert(folder, out, layout="vllm")
    state = loaded(out).state_dict()
    assert all(torch.equal(state[key], values) for key, values in expected.items())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda stored, key: stored.pop(key), "down_proj is missing"),
        (lambda stored, key: stored.update({key: stored[key][:3]}), "calls for the shape"),
        (lambda stored, key: stored.update({key: stored[key].mT}), "calls for the shape"),
        (lambda stored, key: stored.update({f"{key}_bias": stored[key][:, :, 0]}), "down_proj_bias"),
        (lambda stored, key: stored[key][2, 5].fill_(torch.nan), "non-finite"),
    ],
)
def test_damaged_stacks_are_refused(damage, message, source, out):
    edited(
        stored_as("mixtral", "stacked"), source, lambda stored: damage(stored, "model.layers.1.mlp.experts.down_proj")
    )
    with pytest.raises(rbln_quant.RblnQuantError, match=message):
        rbln_quant.quantize(source, out, weights="fp8", layout="vllm")


def test_dense_models_get_block_fp8(source, out):
    random_model(source, "llama", hidden_size=256, head_dim=64, intermediate_size=384, initializer_range=0.03)
    result = rbln_quant.quantize(source, out, weights="fp8", layout="vllm")
    assert read_json(out / "config.json")["quantization_config"]["quant_method"] == "compressed-tensors"
    assert "whole blocks" not in notes(result)
    stored, name = tensors(out), "model.layers.0.mlp.up_proj.weight"
    peaks = tensors(source)[name].abs().view(3, 128, 2, 128).amax((1, 3))
    assert torch.equal(stored[f"{name}_scale"], peaks / 448)
    assert distance(loaded(out)(IDS).logits, loaded(source)(IDS).logits) < 0.1
