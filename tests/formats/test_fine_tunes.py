"""Full fine-tunes as trainers save them."""

import base64
import json
import shutil
from functools import cache

import pytest
from support import ATOM, CORPUS, Q_PROJ, SMALL, edited, family_model, read_json, shards, tensors
from tiny_models import tiny
from tiny_vision import tiny_vision

import rbln_quant

INT8 = ("--weights", "int8")
INDEX = "model.safetensors.index.json"


@cache
def expected():
    rbln_quant.quantize(family_model("llama"), CORPUS / "plain llama in int8", weights="int8")
    return shards(CORPUS / "plain llama in int8")


def notes(folder):
    return " ".join(read_json(folder / "rbln_quant.json")["notes"])


def renamed(rename):
    def change(stored):
        items = list(stored.items())
        stored.clear()
        stored.update({rename(name): values for name, values in items})

    return change


NAMES = {
    "compiled": lambda name: f"_orig_mod.{name}",
    "parallel": lambda name: f"module._orig_mod.{name}",
    "peft": lambda name: "base_model.model." + name.replace("_proj.", "_proj.base_layer."),
    "fsdp": lambda name: name.replace(".mlp.", "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp."),
    "no model": lambda name: name.removeprefix("model."),
    "compiled, no model": lambda name: "_orig_mod." + name.removeprefix("model."),
}


@pytest.mark.parametrize("kind", NAMES)
def test_other_names_give_the_same_model(cli, source, out, kind):
    edited(family_model("llama"), source, renamed(NAMES[kind]))
    assert cli("quantize", source, *INT8, "-o", out).exit_code == 0
    assert shards(out) == expected()


def test_a_producers_rules_match_names_without_wrappers(source, out, tmp_path):
    name = "ct-fp8-ignore-sharded-qwen2"
    rbln_quant.convert(edited(name, source, renamed(NAMES["peft"])), out)
    rbln_quant.convert(CORPUS / name, tmp_path / "plain")
    assert shards(out) == shards(tmp_path / "plain")


@pytest.mark.parametrize(
    "extra, phrase",
    [(f"module.{Q_PROJ}.weight", "two names"), (f"{Q_PROJ}.lora_A.default.weight", "merge_and_unload")],
)
def test_a_tensor_without_a_clear_place_is_refused(refused, source, extra, phrase):
    edited(family_model("llama"), source, lambda stored: stored.update({extra: stored[f"{Q_PROJ}.weight"]}))
    refused(["quantize", source, *INT8], extra, phrase)


@pytest.mark.parametrize("old_shard", [True, False])
def test_the_single_file_beats_an_old_index(cli, source, out, tmp_path, old_shard):
    edited(family_model("llama"), source)
    shard = "model-00001-of-00001.safetensors"
    (source / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(tensors(source), shard)}))
    if old_shard:
        old = edited(source, tmp_path / "old", lambda stored: stored[f"{Q_PROJ}.weight"].mul_(2))
        shutil.copy(old / "model.safetensors", source / shard)
    assert cli("quantize", source, *INT8, "-o", out).exit_code == 0
    assert shards(out) == expected()
    assert "only model.safetensors is read" in notes(out)


@pytest.mark.parametrize("method", ["bitsandbytes", "gptq", "hqq"])
def test_leftover_settings_are_noted_and_dropped(cli, source, out, method):
    edited(family_model("llama"), source, config=lambda c: c.update(quantization_config={"quant_method": method}))
    assert cli("quantize", source, *INT8, "-o", out).exit_code == 0
    assert shards(out) == expected()
    assert "left over" in notes(out)
    assert method not in (out / "config.json").read_text()
    assert "left over" in cli("compile", source, "--npu", ATOM, "--dry-run").stderr


def test_compile_refuses_wrapped_names(cli, source):
    result = cli(
        "compile", edited(family_model("llama"), source, renamed(NAMES["compiled"])), "--npu", ATOM, "--dry-run"
    )
    assert result.exit_code == 1
    assert "_orig_mod." in result.stderr


@pytest.mark.parametrize(
    "model, options, change",
    [
        ("llama", {"weights": "int8"}, None),
        ("llama", {"weights": "int4", **SMALL}, "rotated"),
        ("phi3", {"weights": "int8"}, "relabelled"),
    ],
)
def test_the_card_says_when_adapters_no_longer_fit(out, model, options, change):
    rbln_quant.quantize(tiny(model)[0], out, **options)
    card = (out / "README.md").read_text()
    assert ("do not fit this output" in card) == bool(change)
    assert not change or f"The weights are {change}" in card


@pytest.mark.parametrize(
    ("old", "new"),
    [("model.visual.", "model.language_model.visual."), ("model.language_model.", "model." + "language_model." * 3)],
)
def test_prefixes_that_transformers_added_again(old, new, source, out, tmp_path, cli):
    def misname(stored):
        assert any(name.startswith(old) for name in stored)
        for name in list(stored):
            stored[name.replace(old, new)] = stored.pop(name)

    rbln_quant.quantize(tiny_vision("qwen3_5"), tmp_path / "plain", weights="int8")
    assert (
        cli("quantize", edited(tiny_vision("qwen3_5"), source, misname), "-o", out, "--weights", "int8").exit_code == 0
    )
    assert shards(out) == shards(tmp_path / "plain")


def test_a_tekken_tokenizer_is_read_or_its_package_named(source, cli):
    shutil.copytree(CORPUS / "base-llama", source, ignore=shutil.ignore_patterns("tokenizer*"))
    vocabulary = [
        {"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode(), "token_str": None} for n in range(256)
    ]
    settings = {"pattern": r"\S+|\s+", "default_vocab_size": 264, "default_num_special_tokens": 8, "version": "v7"}
    names = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>", "[A]", "[B]"]
    special = [{"rank": n, "token_str": name, "is_control": True} for n, name in enumerate(names)]
    (source / "tekken.json").write_text(
        json.dumps({"config": settings, "vocab": vocabulary, "special_tokens": special})
    )
    result = cli("generate", source, "abc", "--max-new-tokens", 1)
    assert result.exit_code == 0 or "pip install mistral-common" in result.stderr


def test_qwens_own_fp8_settings_need_no_note(source, cli):
    settings = {"weight_per_tensor": False, "act_per_tensor": False}
    edited("transformers-fp8-block", source, config=lambda config: config["quantization_config"].update(settings))
    assert "per_tensor" not in cli("inspect", source).stdout
