"""The `from_model` route and the families' own rules, against the real optimum-rbln."""

import json
import subprocess
import sys
from functools import cache

import pytest
import torch
import transformers
from support import ATOM, CORPUS, REBEL, ROOT, SMALL, change_json, edited, read_json
from tiny_models import tiny
from tiny_vision import VISION_MODELS, random_vision_model, tiny_vision

import rbln_quant
from rbln_quant.compiler.dry_run import _image_inputs, _sample_image
from rbln_quant.families import Architecture
from rbln_quant.targets import SDKS
from rbln_quant.targets.compile_rules import rbln_config, resolve
from rbln_quant.targets.graph import GraphOptions
from rbln_quant.targets.memory import memory

SDK = SDKS["0.12"]
OWN_LOADER = ("qwen2_vl", "qwen3_vl", "qwen3_vl_moe")
FROM_MODEL = [name for name in VISION_MODELS if name not in OWN_LOADER]
FROM_MODEL += ["text phi", "text opt", "text qwen3_5", "text gemma4"]


def model(name):
    return tiny(name.removeprefix("text "))[0] if name.startswith("text ") else tiny_vision(name)


@cache
def int8(name):
    return rbln_quant.quantize(model(name), CORPUS / f"route {name}", weights="int8")


def folder_of(name):
    return CORPUS / int8(name)["output"]


def architecture_of(folder, **text):
    config = read_json(folder / "config.json")
    return Architecture(config | {"text_config": config["text_config"] | text} if text else config)


def plain_call(folder, quantization_at):
    """The options that `compile` would use, with `quantization` at the top, beside the decoder's options, or absent."""
    architecture = architecture_of(folder)
    graph, _ = resolve(GraphOptions(npu=ATOM), architecture, scheme=None, sdk=SDK)
    options = rbln_config(graph, SDK, scheme=None, architecture=architecture)
    decoder = options.get("language_model") or options.get("text_model") or options
    if quantization_at:
        {"top": options, "decoder": decoder}[quantization_at]["quantization"] = {"weights": "int8"}
    return str(folder), architecture.class_name, options


def test_the_vendors_plain_export_fails_on_a_folder_that_it_would_load_wrongly(tmp_path):
    """Without its quantization_config, a folder needs no compressed-tensors, whose absence is an error of its own."""

    def bare(config):
        del config["quantization_config"]

    def unguarded(config):
        bare(config)
        del config["text_config"]["n_layer"]

    calls = [plain_call(edited(folder_of("llava"), tmp_path / "unguarded", config=unguarded), "decoder")]
    for name in FROM_MODEL:
        place = None if name == "text gemma4" else "decoder"  # whose quantized loader fails before the guard is read
        calls.append(plain_call(edited(folder_of(name), tmp_path / name, config=bare), place))
    calls += [plain_call(folder_of(name), place) for name in ("llava", "qwen2_5_vl") for place in (None, "top")]
    (tmp_path / "calls.json").write_text(json.dumps(calls))
    printed = subprocess.check_output([sys.executable, ROOT / "tests/vendor_plain_export.py", tmp_path / "calls.json"])
    control, *endings = json.loads(printed.splitlines()[-1])
    assert control == "exported"
    assert len(endings) == len(calls) - 1 and "exported" not in endings
    assert all(ending.startswith("TypeError") for ending in endings[: len(FROM_MODEL)]), endings  # the guard's doing


def test_the_route_is_named_and_no_wrong_call_is_suggested():
    for name, route in (("llava", "from_model"), ("qwen3_vl", "from_pretrained")):
        assert read_json(folder_of(name) / "rbln_quant.json")["route"] == route
        assert f"`{route}`" in (folder_of(name) / "README.md").read_text().partition("Route:")[2][:40]
    assert int8("llava")["export_call"] is None
    assert "Nothing in this folder stops" in (folder_of("text gemma4") / "README.md").read_text()
    assert "'visual': {'max_seq_len': 4096" in int8("qwen3_vl")["export_call"]


@pytest.mark.parametrize(
    ("name", "scheme", "tolerance"),
    [
        ("text qwen3_5", {"weights": "fp8", "activations": "fp8", "kv_cache": "fp8"}, 0.05),
        ("idefics3", {"weights": "int8", "activations": "int8"}, 1e-4),
        ("qwen2_5_vl", {"weights": "int8", "activations": "int8", "static": True}, 1e-4),
    ],
)
def test_from_model_with_quantized_activations(name, scheme, tolerance, out):
    rbln_quant.quantize(model(name), out, **scheme, **SMALL)
    result = rbln_quant.compile(out, npu=REBEL, dry_run=True, batch_size=2, prefill_chunk_size=64, num_devices=2)
    assert result["route"] == "from_model" and result["logit_error"] < tolerance


def test_a_float_vision_model_takes_the_vendors_loader(source):
    random_vision_model(source, *VISION_MODELS["llava"][:2], dtype=torch.bfloat16)
    result = rbln_quant.compile(source, npu=ATOM, dry_run=True, batch_size=5, attn_impl="flash_attn")
    assert result["route"] == "from_pretrained" and result["logit_error"] < 1e-4
    assert "with an image" in result["checked"][-1]


def test_from_model_refuses_a_tower_with_a_missing_tensor(source):
    def without_a_bias(stored):
        del stored["model.multi_modal_projector.linear_1.bias"]

    change_json(edited(folder_of("llava"), source, without_a_bias) / "rbln_quant.json", checksums={})
    with pytest.raises(rbln_quant.RblnQuantError, match=r"linear_1\.bias"):
        rbln_quant.compile(source, npu=ATOM, dry_run=True)


@pytest.mark.parametrize(
    ("name", "options", "text", "phrase"),
    [
        ("qwen3_5", {"attn_impl": "eager"}, {}, "drop --attn-impl"),
        ("gemma3", {"prefill_chunk_size": 128}, {}, "chunks of one image"),
        ("llava", {"max_image_tokens": 64}, {}, "drop --max-image-tokens"),
        ("qwen2_vl", {"max_image_tokens": 2048}, {}, "above --max-seq-len"),
        ("paligemma", {"max_seq_len": 1024}, {"model_type": "gemma2", "sliding_window": 512}, "within its 512"),
        ("gemma4", {}, {"use_bidirectional_attention": None}, "attend to each other"),
    ],
)
def test_a_familys_rules(name, options, text, phrase):
    with pytest.raises(rbln_quant.RblnQuantError, match=phrase):
        resolve(GraphOptions(npu=ATOM, **options), architecture_of(model(name), **text), scheme=None, sdk=SDK)


def test_what_the_sdk_cannot_run_is_refused_before_the_work(refused, source):
    refused(["quantize", model("llava"), "--weights", "int8", "--sdk", "0.9"], "--sdk 0.12")
    refused(["quantize", model("text gemma4"), "--weights", "fp8", "--kv-cache", "fp8"], "Gemma 4's cache")


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_vl", "gemma3", "gemma4", "idefics3", "llava", "llava_next"])
def test_memory_counts_a_full_size_tower(name):
    model_type, settings, _ = VISION_MODELS[name]
    text = json.loads(json.dumps(settings["text_config"]))
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config={"patch_size": 16})
    if name.startswith("qwen"):  # whose tower has the decoder's width as a setting of its own
        setattr(config.vision_config, "hidden_size" if name == "qwen2_vl" else "out_hidden_size", 64)
    with torch.device("meta"):
        values = transformers.AutoModelForImageTextToText.from_config(config).named_parameters()
    outside = [p.numel() for key, p in values if not any(word in key for word in ("language_", "text_", "lm_head"))]
    architecture = Architecture(json.loads(config.to_json_string()))
    one, two = (memory(GraphOptions(npu=ATOM, num_devices=n), architecture, None)["weights"] for n in (1, 2))
    assert 2 * two - one == pytest.approx(2 * sum(outside), rel=0.15)


def test_the_sample_image_suits_several_tiles():
    settings = VISION_MODELS["llava_next"][1] | {"image_grid_pinpoints": [[96, 64], [32, 64]]}
    config = transformers.AutoConfig.for_model("llava_next", **json.loads(json.dumps(settings)))
    image = _sample_image(Architecture(config.to_dict()), None)
    features = transformers.AutoModel.from_config(config).get_image_features(**_image_inputs(image, [])).pooler_output
    assert len(features[0]) == len(image.tokens) == 16 + 4 * 9
