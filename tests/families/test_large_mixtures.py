"""Latent attention, sinks and four-bit experts through every command, against transformers."""

import importlib.util
import shlex
from pathlib import Path

import pytest
import torch
import transformers
from served_models import simulated
from support import ATOM, REBEL, SMALL, TEXT, edited, read_json, relative, same_bytes, tensors, token_ids
from tiny_experts import LARGE, decoded, distance, large, loaded, published, stored_as
from tiny_models import MINISTRAL3_ROPE, outputs, tiny

import rbln_quant
from rbln_quant import RblnQuantError
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.formats.describe import describe
from rbln_quant.options.groups import JobOptions
from rbln_quant.pipeline.estimate import estimate
from rbln_quant.planning import QUANTIZE, make_plan

IDS = token_ids(150, batch=2)  # past a window, an indexer's reach and a prefill chunk
IN_NVFP4 = [family for family in LARGE if family != "gpt_oss"]
needs_sdk = pytest.mark.skipif(not importlib.util.find_spec("optimum"), reason="optimum-rbln pins transformers")


def kl(folder, source):
    return rbln_quant.evaluate(folder, reference=source, data=TEXT, samples=4, seq_len=128)["kl"]


@pytest.mark.parametrize("family", LARGE)
def test_the_float_model_is_transformers_own(family):
    source = large(family)
    expected, ids = loaded(source)(IDS).logits, IDS[0].tolist()
    model = rbln_quant.load(source)
    assert distance(model(IDS).logits, expected) < 1e-5
    assert distance(simulated(source, ids[:140], ids[140:]), expected[0, 139:]) < 1e-5

    padded = {"input_ids": IDS, "attention_mask": (torch.arange(150) >= torch.tensor([[0], [9]])).long()}
    settings = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(**padded, **settings), loaded(source).generate(**padded, **settings))


def test_latent_attention_never_holds_all_its_scores():
    length, source = 1536, large("deepseek_v3")
    with torch.profiler.profile(profile_memory=True, record_shapes=True) as seen:
        rbln_quant.evaluate(source, data=token_ids(length).tolist(), seq_len=length)
    shapes = [shape for event in seen.events() for shape in event.input_shapes]
    assert [256, length] in [shape[-2:] for shape in shapes] and [length, length] not in [each[-2:] for each in shapes]


@pytest.mark.parametrize("chunk", [16, 64])  # below and above the number of keys that it picks
def test_an_indexer_in_chunks_picks_the_same_keys(chunk, monkeypatch):
    monkeypatch.setattr("rbln_quant.runtime.indexer._QUERY_CHUNK", chunk)
    source = large("deepseek_v32")
    expected = loaded(source)(IDS).logits
    assert distance(rbln_quant.load(source)(IDS, use_cache=False).logits, expected) < 1e-5
    scores = rbln_quant.evaluate(source, data=IDS.tolist(), seq_len=IDS.shape[1])
    loss = torch.nn.functional.cross_entropy(expected[:, :-1].flatten(0, 1), IDS[:, 1:].flatten())
    assert scores["perplexity"] == pytest.approx(float(loss.exp()), rel=1e-4)


@pytest.mark.parametrize("family", LARGE)
def test_four_bit_experts(family, out, tmp_path):
    source, weights = large(family), "mxfp4" if family == "gpt_oss" else "nvfp4"
    result = rbln_quant.quantize(source, out, weights=weights, effort="fast", npu=REBEL)
    assert result["quantization"]["weights"] == weights and not result["serving_obstacle"]
    oracle = decoded(out, tmp_path / "decoded")(IDS).logits
    assert distance(rbln_quant.load(out)(IDS).logits, oracle) < 1e-4

    (tmp_path / "ids.jsonl").write_text("".join(f'{{"input_ids": {row}}}\n' for row in IDS.tolist()))
    scores = rbln_quant.evaluate(out, reference=source, data=tmp_path / "ids.jsonl", seq_len=IDS.shape[1])
    theirs, ours = (logits[:, :-1].log_softmax(-1) for logits in (loaded(source)(IDS).logits, oracle))
    assert scores["kl"] == pytest.approx(float((theirs.exp() * (theirs - ours)).sum(-1).mean()), rel=0.03)

    rbln_quant.convert(out, tmp_path / "again")
    again = tensors(tmp_path / "again")
    assert all(same_bytes(values, again[name]) for name, values in tensors(out).items())
    rbln_quant.quantize(source, tmp_path / "fitted", weights=weights, samples=16, seq_len=256)
    assert kl(tmp_path / "fitted", source) < 0.9 * kl(out, source)


@pytest.mark.parametrize("family", IN_NVFP4)
def test_block_fp8_keeps_the_published_names(family, out, tmp_path):
    source = large(family)
    rbln_quant.quantize(source, out, weights="fp8", npu=REBEL)
    assert {key for key in tensors(out) if not key.endswith("_scale_inv")} == tensors(source).keys()
    assert distance(rbln_quant.load(out)(IDS).logits, decoded(out, tmp_path / "decoded")(IDS).logits) < 1e-4

    result = rbln_quant.quantize(out, tmp_path / "nvfp4", weights="nvfp4", **SMALL)
    treatments = {".experts." in name: set() for name in result["layers"]}
    for name, record in result["layers"].items():
        treatments[".experts." in name].add(record["treatment"])
    assert treatments == {True: {"fitted"}, False: {"carried"}}


@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v32", "axk2"])
def test_integers_for_a_gpu_are_fitted_through_latent_attention(family, out, tmp_path):
    rbln_quant.quantize(large(family), out, weights="int4", samples=16, seq_len=256)
    rbln_quant.quantize(large(family), tmp_path / "rounded", weights="int4", effort="fast")
    assert kl(out, large(family)) < 0.8 * kl(tmp_path / "rounded", large(family))


def with_draft_layer(folder):
    def change(stored):
        stored.update(
            {key.replace("layers.1.", "layers.2."): 0.5 * v for key, v in stored.items() if "layers.1." in key}
        )
        extras = {"enorm": [256], "hnorm": [256], "shared_head.norm": [256], "eh_proj": [256, 512]}
        extras |= {"embed_tokens": [264, 256], "shared_head.head": [264, 256]}
        stored.update({f"model.layers.2.{name}.weight": torch.randn(shape) for name, shape in extras.items()})

    return edited(large("deepseek_v3"), folder, change, lambda config: config.update(num_nextn_predict_layers=1))


@pytest.mark.parametrize("options", [{"weights": "fp8"}, {"weights": "nvfp4", **SMALL}])
def test_draft_layers_are_kept_and_not_run(options, source, out):
    before = tensors(with_draft_layer(source))
    result = rbln_quant.quantize(source, out, **options)
    after = tensors(out)
    assert after.keys() >= before.keys() and read_json(out / "config.json")["num_nextn_predict_layers"] == 1
    for name in ("model.layers.2.eh_proj.weight", "model.norm.weight", "lm_head.weight"):
        assert torch.equal(after[name], before[name])
    assert result["layers"]["model.layers.2.mlp.experts.0.up_proj"]["treatment"] == "rounded"
    assert distance(rbln_quant.load(out)(IDS).logits, loaded(large("deepseek_v3"))(IDS).logits) < 0.2
    assert len(rbln_quant.evaluate(out, reference=source, data=TEXT, **SMALL)["layers"]) == 2


def test_minimaxs_published_rotary_dim_is_followed(source, out):
    def as_published(config):
        config.pop("partial_rotary_factor", None)
        config.pop("rope_parameters")
        config.update(rotary_dim=32, rope_theta=5e6)

    edited(large("minimax_m2"), source, config=as_published)
    expected = loaded(large("minimax_m2"))(IDS).logits
    assert distance(rbln_quant.load(source)(IDS).logits, expected) < 1e-5
    result = rbln_quant.quantize(source, out, weights="fp8", kv_cache="fp8", **SMALL)
    assert len(result["kv_cache"]) == 2 and distance(loaded(out, ("_scale",))(IDS).logits, expected) < 0.15


@pytest.mark.parametrize("setting", [{"scoring_func": "softmax"}, {"moe_layer_freq": 2}, {"rope_interleave": False}])
def test_a_setting_on_which_the_runtimes_differ_is_refused(setting, source, out):
    edited(large("deepseek_v3"), source, config=lambda config: config.update(setting))
    with pytest.raises(RblnQuantError, match=next(iter(setting))):
        rbln_quant.quantize(source, out, weights="fp8")


@needs_sdk
def test_gpt_oss_is_taken_as_published(source, out, tmp_path):
    rbln_quant.quantize(large("gpt_oss"), source, weights="mxfp4", effort="fast")
    assert rbln_quant.compile(source, npu=ATOM, dry_run=True)["logit_error"] < 1e-4
    (source / "rbln_quant.json").unlink()
    result = rbln_quant.compile(source, npu=REBEL, dry_run=True, batch_size=2)
    assert result["logit_error"] < 1e-4 and "quantization" not in result["options"]
    assert [line.split()[1] for line in rbln_quant.plan(source, npu=ATOM)["recommended"]["commands"]] == ["compile"] * 2

    state = {name: values.bfloat16() for name, values in loaded(source).state_dict().items() if "_proj" in name[-5:]}
    edited(large("gpt_oss"), tmp_path / "tuned", lambda stored: stored.update(state))  # which left the experts alone
    rbln_quant.quantize(tmp_path / "tuned", out, weights="mxfp4", effort="fast")
    assert relative(rbln_quant.load(out)(IDS).logits, rbln_quant.load(source)(IDS).logits) < 1e-6


def test_gpt_oss_in_any_other_format_is_refused(out):
    with pytest.raises(RblnQuantError, match="--weights mxfp4"):
        rbln_quant.compile(large("gpt_oss"), npu=ATOM, dry_run=True)
    with pytest.raises(RblnQuantError, match="--weights mxfp4"):
        rbln_quant.quantize(large("gpt_oss"), out, weights="int8")
    assert "mxfp4" in rbln_quant.inspect(large("gpt_oss"))["quantize_options"]


def test_ministral_3_as_published_becomes_a_mistral_within_its_first_context(source, out):
    text, _ = tiny("ministral3")

    def change(stored):
        stored.update({f"language_model.{key}": stored.pop(key) for key in list(stored)})
        stored["vision_tower.ln_pre.weight"] = torch.ones(8)

    def nest(config):
        inner = {key: config.pop(key) for key in list(config)}
        config.update(model_type="mistral3", architectures=["Mistral3ForConditionalGeneration"], text_config=inner)
        config.update(vision_config={"model_type": "pixtral"})

    result = rbln_quant.quantize(edited(text, source, change, nest), out, weights="int8")
    assert any("vision_tower.ln_pre.weight" in note for note in result["notes"])
    assert relative(outputs(out, IDS), outputs(text, IDS)) < 0.06
    first_context = MINISTRAL3_ROPE["original_max_position_embeddings"]
    assert transformers.AutoConfig.from_pretrained(out).max_position_embeddings == first_context
    assert rbln_quant.plan(out, npu=ATOM)["max_seq_len"] == first_context
    with pytest.raises(RblnQuantError, match="scales its queries"):
        rbln_quant.plan(source, npu=ATOM, max_seq_len=2 * first_context)


def test_plan_keeps_the_codes_of_four_bit_experts(source, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rbln_quant.quantize(large("deepseek_v3"), source, weights="nvfp4", effort="fast")
    (source / "rbln_quant.json").unlink()
    command = shlex.split(rbln_quant.plan(source, npu=REBEL)["recommended"]["commands"][0])
    assert command[1] == "convert" and cli(*command[1:]).exit_code == 0
    written = tensors(Path(command[command.index("-o") + 1]))
    assert all(same_bytes(values, written[name]) for name, values in tensors(source).items() if ".experts." in name)


def test_a_dense_layer_that_is_not_whole_blocks_wide_is_served_in_float(out, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = large("deepseek_v2", intermediate_size=320)
    with pytest.raises(RblnQuantError, match=r"Add --keep-float mlp\.gate_proj --keep-float mlp\.down_proj"):
        rbln_quant.quantize(source, out, weights="nvfp4", npu=REBEL)
    command = shlex.split(rbln_quant.plan(source, npu=REBEL)["recommended"]["commands"][0])
    assert "vllm serve" in cli(*command[1:]).stdout
    layers = read_json(Path(command[command.index("-o") + 1]) / "rbln_quant.json")["layers"]
    kept = {name for name, record in layers.items() if record["treatment"] == "float"}
    assert kept == {f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")}


def test_minimaxs_draft_layers_are_dropped_with_a_note(source, out):
    def with_draft(stored):
        stored["model.layers.2.input_layernorm.weight"] = torch.ones(256)

    edited(large("minimax_m2"), source, with_draft, lambda config: config.update(num_mtp_modules=1))
    assert any("model.layers.2." in note for note in rbln_quant.quantize(source, out, weights="fp8")["notes"])


@needs_sdk
def test_qwen3_vl_moes_published_fp8_goes_to_its_only_served_layout(source, out):
    expected = {}

    def change(stored):
        for key in [key for key in stored if ".experts." in key]:
            scale = torch.rand(len(stored[key]), *(-(-size // 128) for size in stored[key].shape[1:])) / 999 + 0.001
            spread = scale.repeat_interleave(128, 1).repeat_interleave(128, 2)
            spread = spread[:, : stored[key].shape[1], : stored[key].shape[2]]
            stored[key], stored[f"{key}_scale_inv"] = (stored[key] / spread).to(torch.float8_e4m3fn), scale
            expected[key] = (stored[key].float() * spread).mT

    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    edited(stored_as("qwen3_vl_moe", "transposed"), source, change, lambda c: c.update(quantization_config=settings))
    result = rbln_quant.convert(source, out)
    assert result["recipe"]["layout"] == "optimum" and not result["serving_obstacle"]
    assert all(torch.equal(tensors(out)[key], values) for key, values in expected.items())
    assert distance(loaded(out)(IDS).logits, loaded(published("qwen3_vl_moe"))(IDS).logits) < 0.1
    assert rbln_quant.compile(out, npu=REBEL, dry_run=True)["logit_error"] < 1e-4


def test_the_estimate_covers_a_wide_dense_layer():
    def working(layers):
        source = describe(
            open_checkpoint(
                large("deepseek_v2", intermediate_size=2048, num_hidden_layers=layers, moe_intermediate_size=768)
            )
        )
        plan = make_plan(source, QUANTIZE, JobOptions(weights="fp8", effort="balanced", layout="vllm"))
        return estimate(plan, tokens=2048, ranks=1, threads=1, max_memory=1 << 40).working

    assert working(2) >= working(1)
