"""Damaged input ends with status 1, a message that names the cause, and no output."""

import json
import math
import random
import shutil
import struct

import pytest
import torch
from support import CORPUS, LAYER, Q_PROJ, edited, random_model, read_json

import rbln_quant

SHARDED, INDEX = "ct-fp8-ignore-sharded-qwen2", "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("model.safetensors", lambda data: data[:-100], "truncated"),
        ("model.safetensors", lambda data: data[:200], "truncated"),
        ("model.safetensors", lambda data: b"", "truncated"),
        ("model.safetensors", lambda data: data + b"x", "trailing"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
        ("model.safetensors", lambda data: b"<!doctype html><title>404</title>", "not a safetensors"),
        ("model.safetensors", lambda data: struct.pack("<Q", 1 << 40) + data[8:], "limit"),
        ("model.safetensors", lambda data: data.replace(b'"shape":[128]', b'"shape":[129]', 1), "shape"),
        ("tokenizer.json", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("config.json", lambda data: data[:-5], "JSON"),
        ("config.json", lambda data: b"[]", "JSON object"),
        ("config.json", lambda data: b"[" * 100_000, "JSON"),
    ],
)
def test_damaged_files(file, damage, cause, source, refused):
    path = edited("ct-fp8-kv", source) / file
    path.write_bytes(damage(path.read_bytes()))
    refused(["convert", source], file, cause)


def test_oversized_json(source, refused):
    with (edited("ct-fp8-kv", source) / "config.json").open("ab") as file:
        file.truncate(200_000_000)
    refused(["convert", source], "config.json", "limit")


def test_pickles_are_never_loaded(source, refused):
    (edited("ct-fp8-kv", source) / "model.safetensors").rename(source / "pytorch_model.bin")
    refused(["convert", source], "pytorch_model.bin", "pickle")


@pytest.mark.parametrize(
    ("entry", "phrases"),
    [
        ({"lm_head.weight": "absent.safetensors"}, ["absent.safetensors", "missing"]),
        ({"ghost.weight": "model-00001-of-00005.safetensors"}, ["ghost.weight"]),
        ({"lm_head.weight": "../source/model-00001-of-00005.safetensors"}, ["outside"]),
        ({"lm_head.weight": 3}, ["weight_map"]),
    ],
)
def test_bad_indexes(entry, phrases, source, refused):
    shutil.copytree(CORPUS / SHARDED, source)
    (source / INDEX).write_text(json.dumps({"weight_map": read_json(source / INDEX)["weight_map"] | entry}))
    refused(["convert", source], INDEX, *phrases)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("ct-fp8-kv", f"{Q_PROJ}.weight", math.nan),
        ("ct-fp8-kv", f"{Q_PROJ}.weight_scale", math.inf),
        ("ct-fp8-kv", f"{Q_PROJ}.weight_scale", 0),
        ("ct-fp8-kv", f"{Q_PROJ}.input_scale", -1),
        ("ct-fp8-kv", "model.layers.1.self_attn.k_scale", 0),
        ("ct-fp8-kv", "model.embed_tokens.weight", math.nan),
        ("ct-fp8-kv", "model.norm.weight", math.inf),
        ("ct-fp8-block", f"{Q_PROJ}.weight", math.nan),
        ("ct-mxfp4", f"{Q_PROJ}.weight_scale", 255),
        ("ct-nvfp4", f"{Q_PROJ}.weight_global_scale", 0),
        ("ct-w4a16-actorder", f"{Q_PROJ}.weight_g_idx", 99),
        ("ct-w4a16-group", f"{Q_PROJ}.weight_shape", 7),
        ("autoround-gptq-sym", f"{Q_PROJ}.qzeros", 0),
        ("autoawq-gemm", f"{Q_PROJ}.scales", math.nan),
        ("quark-int8", f"{Q_PROJ}.weight_zero_point", 3),
        ("modelopt-int8-sq", f"{Q_PROJ}.pre_quant_scale", math.nan),
        (SHARDED, LAYER + "mlp.down_proj.weight", math.inf),
    ],
)
def test_bad_values(name, key, value, source, refused):
    refused(["convert", edited(name, source, lambda stored: stored[key].view(-1)[-1:].fill_(value))], key)


@pytest.mark.parametrize("options", [["int8"], ["int4", "--effort", "fast"], ["int4", "--samples", 1]])
def test_a_float_model_with_a_nan(options, source, refused):
    edited("base-llama", source, lambda stored: stored[f"{Q_PROJ}.weight"][3, 5:6].fill_(math.nan))
    refused(["quantize", source, "--weights", *options], Q_PROJ, "non-finite")


@pytest.mark.parametrize(
    "key", [f"{Q_PROJ}.weight_scale", f"{Q_PROJ}.weight", f"{Q_PROJ}.bias", "lm_head.weight", "model.norm.weight"]
)
def test_missing_tensors(key, source, refused):
    refused(["convert", edited("quark-fp8-kv-fp8mode-qwen2", source, lambda stored: stored.pop(key))], key, "missing")


@pytest.mark.parametrize("key", [f"{Q_PROJ}.lora_A.weight", f"{Q_PROJ}.bias"])
def test_tensors_that_would_be_dropped(key, source, refused):
    refused(["convert", edited("ct-fp8-kv", source, lambda stored: stored.update({key: torch.ones(128)}))], key)


@pytest.mark.parametrize(
    ("name", "settings", "phrase"),
    [
        ("ct-fp8-kv", {"intermediate_size": 512}, "contradicts"),
        ("ct-fp8-kv", {"num_hidden_layers": 1}, "model.layers.1"),
        ("ct-fp8-kv", {"num_hidden_layers": 3}, "model.layers.2"),
        ("ct-fp8-kv", {"hidden_size": "128"}, "hidden_size"),
        ("ct-fp8-kv", {"model_type": "mamba"}, "mamba"),
        ("ct-fp8-kv", {"rope_theta": 5.0}, "rope_theta"),
        ("ct-fp8-kv", {"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ("ct-w8a8", {"quantization_config": {"quant_method": "fp8"}}, "contradicts"),
        ("autoawq-gemm", {"quantization_config": {"quant_method": "awq", "group_size": 64}}, "contradicts"),
        ("autoawq-gemm", {"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "gemv"),
        ("ct-fp8-kv-phi3", {"partial_rotary_factor": 0.5, "rope_parameters": {}}, "partial_rotary_factor"),
    ],
)
def test_configs_that_contradict_the_tensors(name, settings, phrase, source, refused):
    refused(["convert", edited(name, source, config=lambda config: config.update(settings))], phrase)


def test_run_time_transforms(source, refused):
    transform = {"transform_config": {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}}
    refused(
        ["convert", edited("ct-w8a8", source, config=lambda c: c["quantization_config"].update(transform))], "run-time"
    )


def test_fp8_kv_with_a_sliding_window(source, refused):
    refused(["quantize", random_model(source, "mistral"), "--weights", "fp8", "--kv-cache", "fp8"], "sliding window")


def test_a_missing_source(tmp_path, refused):
    refused(["convert", tmp_path / "nowhere"], "nowhere", "does not exist")


@pytest.mark.parametrize("name", ["ct-fp8-block", "quark-fp8-kv", "modelopt-nvfp4", "autoround-gptq-asym-qwen2"])
def test_no_config_value_causes_a_traceback(name, source, cli):
    def places(node):
        for key, value in node.items() if isinstance(node, dict) else ():
            yield node, key
            yield from places(value)

    edited(name, source)
    chance, statuses = random.Random(0), set()
    for _ in range(150):
        settings = read_json(CORPUS / name / "config.json")
        node, key = chance.choice(list(places(settings)))
        node[key] = chance.choice([None, -1, 0, 1.5, "x", [], [1], {}, {"a": 1}, True])
        (source / "config.json").write_text(json.dumps(settings))
        statuses.add(cli("inspect", source).exit_code)
    assert statuses == {0, 1}


@pytest.mark.parametrize(
    "settings",
    [
        {"weights": "fp16", "kv_caches": "fp8"},
        {"weights": "int8", "activations": "fp8"},
        {"weights": "fp8", "activations": "int8"},
        {"weights": "fp8", "activations": "fp8", "dynamic": True},
        {"weights": "int8", "dynamic": True},
        {"weights": "int8", "format": "tensorrt"},
        {"weights": "int8", "precision": "w4a16"},
        {"weights": "int8", "kv_cache": "fp8"},
    ],
)
def test_settings_that_the_sdk_would_mishandle(settings):
    with pytest.raises(rbln_quant.UsageError):
        rbln_quant.QuantizationConfig.from_dict(settings)


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"extra": json.loads('{"a":' * 600 + "1" + "}" * 600)}, "nested"),
        ({"model_type": "qwen3_moe", "num_hidden_layers": 10_000, "num_experts": 10_000}, "linears"),
    ],
)
def test_a_config_past_the_limits(settings, phrase, tmp_path, cli):
    (tmp_path / "config.json").write_text(json.dumps(read_json(CORPUS / "base-llama" / "config.json") | settings))
    result = cli("plan", tmp_path, "--npu", "RBLN-CR03")
    assert result.exit_code == 1 and phrase in result.stderr and "limit" in result.stderr
