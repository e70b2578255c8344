"""No setting of a producer is ignored without a word, and overlapping rules resolve as the producer resolves them."""

import itertools
import json
import re
from collections import OrderedDict

import pytest
import torch
import transformers
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.utils.match import is_match, match_targets
from support import CASES, CORPUS, LAYER, MOE, Q_PROJ, edited, read_json, shards

import rbln_quant
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.formats.describe import describe
from rbln_quant.formats.producers.compressed_tensors import _PRESETS

GPTQ, GROUP, GLOBAL = "gptqmodel-gptq-actorder", "config_groups/group_0/", "global_quant_config/"


def described(folder):
    return describe(open_checkpoint(folder))


def put(settings, path, value):
    *parents, key = path.split("/")
    for parent in parents:
        settings[parent] = settings.get(parent) or {}
        settings = settings[parent]
    settings[key] = value


def with_setting(name, folder, path, value, file="config.json"):
    edited(name, folder)
    settings = read_json(folder / file)
    put(settings["quantization_config"] if file == "config.json" else settings, path, value)
    (folder / file).write_text(json.dumps(settings))
    return folder


@pytest.fixture
def converts_like(cli, out, tmp_path):
    def check(variant, name):
        result = cli("convert", variant, "-o", out)
        assert result.exit_code == 0, result.output
        rbln_quant.convert(CORPUS / name, tmp_path / "expected")
        assert shards(out) == shards(tmp_path / "expected")

    return check


@pytest.mark.parametrize("name", CASES)
def test_what_producers_write_needs_no_note(name):
    assert described(CORPUS / name).producer.notes() == []


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ct-fp8-kv", {}),
        ("ct-fp8-kv", {"sdk": "0.9"}),
        ("ct-w4a16-channel", {"sdk": "0.8"}),
        ("ct-w4a16-group", {"layout": "vllm"}),
        ("ct-fp8-block", {"layout": "vllm"}),
        (MOE, {"layout": "vllm"}),
    ],
)
def test_what_we_write_needs_no_note(name, options, out):
    rbln_quant.convert(CORPUS / name, out, **options)
    assert described(out).producer.notes() == []


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        ("ct-w8a8", "format", "marlin-24"),
        ("ct-w8a8", "moe_sparsity_config", {"method": "prune"}),
        ("ct-w8a8", "sparsity_config/format", "sparse-bitmask"),
        ("ct-w8a8", "transform_config/config_groups/R1/requires_grad", True),
        ("ct-w8a8", "config_groups/W3A3", ["Linear"]),
        ("ct-w8a8", GROUP + "format", "lut-b"),
        ("ct-w8a8", GROUP + "weights/type", "codebook"),
        ("ct-w8a8", GROUP + "weights/dynamic", True),
        ("ct-w8a8", GROUP + "weights/flavour", "mint"),
        ("ct-w8a8", GROUP + "input_activations/scale_semantics", "inverse"),
        ("ct-w8a8", "extras", {"steps": [{"hadamard": 64}]}),
        ("modelopt-int4-awq", "has_zero_point", True),
        ("modelopt-nvfp4", "lora_rank", 32),
        ("modelopt-fp8-kv", "quantized_layers/lm_head/flavour", "mint"),
        ("quark-int8", "export/weight_format", "fake_quantized"),
        ("quark-int8", GLOBAL + "bias", {"dtype": "int8"}),
        ("quark-int8", GLOBAL + "weight/scale_format", "e5m3"),
        ("quark-int8", GLOBAL + "weight/is_scale_quant", True),
        ("quark-uint4-group", GLOBAL + "weight/zero_point_type", "float32"),
        ("quark-int8", "algo_config/name", "quarot"),
        ("transformers-fp8-block", "scale_fmt", "log2"),
        ("transformers-fp8-block", "expert_dtype", "fp4"),
        ("transformers-fp8-block", "weight_scale_semantics", "multiplier"),
        ("fbgemm-fp8", "weight_layout", "column_major"),
        (GPTQ, "rotation", "hadamard"),
        (GPTQ, "adapter", {"name": "lora", "rank": 8}),
        (GPTQ, "pack_dtype", "int16"),
        (GPTQ, "is_marlin_format", True),
        (GPTQ, "format", "gptq_v2"),
        (GPTQ, "method", "qqq"),
        (GPTQ, "dynamic/.*/flavour", "mint"),
        ("autoround-gptq-sym", "checkpoint_format", "gptq_p"),
        ("autoround-gptq-sym", "rotation_config", {"size": 32}),
        ("autoround-gptq-sym", "data_type", "mx_int"),
        ("autoawq-gemm", "backend", "llm-awq"),
        ("autoawq-gemm", "format", "gemv_fast"),
        ("autoawq-gemm", "pack_method", "spiral"),
        ("autoawq-gemm", "signed", True),
    ],
)
def test_a_setting_that_could_change_the_weights_is_refused(name, path, value, source, refused):
    with_setting(name, source, path, value)
    refused(["convert", source], f"config.json sets {path.replace('/', '.')} to {json.dumps(value)}")


@pytest.mark.parametrize(
    ("name", "file", "path"),
    [
        (GPTQ, "quantize_config.json", "rotation"),
        ("autoround-gptq-sym", "quantization_config.json", "spinquant_config"),
        ("modelopt-fp8-kv", "hf_quant_config.json", "quantization/rotate"),
    ],
)
def test_side_files_are_held_to_the_same_rule(name, file, path, source, refused):
    refused(["convert", with_setting(name, source, path, "on", file)], f"{file} sets {path.replace('/', '.')}")


@pytest.mark.parametrize("online", [{"r3": True}, {"r4": True}, {"online_config": {"online_rotation_layers": ["a"]}}])
def test_quarks_online_rotations_are_refused(online, source, refused):
    with_setting("quark-int8", source, "algo_config", [{"name": "awq"}, {"name": "rotation"} | online])
    refused(["convert", source], "run-time transform")


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        ("ct-w8a8", "author", "someone"),
        ("ct-w8a8", "calibration_block_size", 512),
        ("ct-w8a8", "rotation", None),
        ("ct-w8a8", GROUP + "weights/flavour", False),
        ("ct-w8a8", GROUP + "output_activations", {"num_bits": 8, "dynamic": True}),
        ("quark-int8", "softmax_quant_spec", {"dtype": "int8"}),
        ("quark-int8", GLOBAL + "output_tensors", {"dtype": "int8", "is_dynamic": True}),
        ("fbgemm-fp8", "activation_scale_ub", 30.0),
        (GPTQ, "activation", "w4afp8"),
        ("autoround-gptq-sym", "act_bits", 8),
    ],
)
def test_other_settings_that_are_left_out_get_a_note(name, path, value, source, converts_like):
    with_setting(name, source, path, value)
    (note,) = described(source).producer.notes()
    assert f"config.json sets {path.replace('/', '.')} to {json.dumps(value)}" in note
    converts_like(source, name)


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        ("ct-w8a8", "transform_config/config_groups/R1", {"type": "hadamard", "apply": [{"location": "weight_input"}]}),
        ("ct-w8a8", GROUP + "weights/strategy", "CHANNEL"),
        ("quark-int8", "algo_config", [{"name": "rotation", "r1": True, "r3": False}, {"name": "awq", "scales": 1}]),
        ("autoawq-gemm", "sym", True),
        ("autoawq-gemm", "version", "GEMM"),
        (GPTQ, "meta/anything/scale", 3),
    ],
)
def test_settings_that_change_nothing_pass_in_silence(name, path, value, source):
    assert described(with_setting(name, source, path, value)).producer.notes() == []


def test_kv_scales_with_zero_points_are_not_carried(source, out):
    rbln_quant.convert(with_setting("ct-fp8-kv", source, "kv_cache_scheme/symmetric", False), out)
    assert read_json(out / "rbln_quant.json")["quantization"]["kv_caches"] == "fp16"


def test_the_alias_of_group_order_demands_its_index(source, refused):
    refused(["convert", with_setting("ct-w4a16-group", source, GROUP + "weights/actorder", "dynamic")], "weight_g_idx")


def test_compressed_tensors_rules_resolve_as_in_the_library(source):
    config = read_json(edited("ct-fp8-dynamic-llama-tied", source) / "config.json")
    settings, linear = config["quantization_config"], torch.nn.Linear(1, 1)
    weights = settings["config_groups"]["group_0"]["weights"]
    settings["ignore"] = ["re:.*1.mlp.down", "o_proj"]
    targets = ["Linear", "Module", "re:.*mlp", "re:.*_proj", "re:model.layers.0", "re:q_proj", Q_PROJ]
    for chosen in itertools.product(targets, repeat=2):
        # The number of input bits shows which group won.
        settings["config_groups"] = {
            f"group_{bits}": {"targets": [target], "weights": weights, "input_activations": {"num_bits": bits}}
            for bits, target in zip((4, 8), chosen, strict=True)
        }
        (source / "config.json").write_text(json.dumps(config))
        groups = QuantizationConfig.model_validate(settings).config_groups.values()
        schemes = OrderedDict((target, group) for group in groups for target in group.targets)
        for name, ours in described(source).projections():
            matches = [] if is_match(name, linear, settings["ignore"]) else match_targets(name, linear, schemes)
            expected = f"int{schemes[matches[0]].input_activations.num_bits}" if matches else None
            assert (ours.inputs and ours.inputs.dtype) == expected, (chosen, name)


@pytest.mark.parametrize("preset", _PRESETS)
def test_presets_are_the_librarys(preset):
    theirs = preset_name_to_scheme(preset, ["Linear"]).model_dump()
    for role in ("weights", "input_activations"):
        assert bool(theirs[role]) == (role in _PRESETS[preset])
        assert _PRESETS[preset].get(role, {}).items() <= (theirs[role] or {}).items()


def test_a_group_may_be_a_preset(source, converts_like):
    name = "ct-fp8-dynamic-llama-tied"
    converts_like(with_setting(name, source, "config_groups", {"FP8_DYNAMIC": ["Linear"]}), name)


RIGHT_RULE_FIRST = {"+:model.*": {"bits": 4}, "+:.*q_proj": {"bits": 8}}


def test_gptq_rules_take_their_order_from_the_side_file(source, converts_like):
    with_setting(GPTQ, source, "dynamic", dict(sorted(RIGHT_RULE_FIRST.items())))
    side = source / "quantize_config.json"
    side.write_text(json.dumps(read_json(side) | {"dynamic": RIGHT_RULE_FIRST}))
    converts_like(source, GPTQ)


def test_unsorted_gptq_rules_have_kept_their_order(source, converts_like):
    converts_like(with_setting(GPTQ, source, "dynamic", RIGHT_RULE_FIRST), GPTQ)


def test_sorted_gptq_rules_that_disagree_are_refused(source, refused):
    refused(["convert", with_setting(GPTQ, source, "dynamic", dict(sorted(RIGHT_RULE_FIRST.items())))], Q_PROJ, "order")


def test_a_negative_gptq_rule_wins_wherever_it_stands(source, refused):
    refused(["convert", with_setting(GPTQ, source, "dynamic", {"+:.*": {}, "-:.*q_proj": {}})], Q_PROJ, "-:.*q_proj")


def quark_rules(source, rules):
    """Quark's int8 sample, with a rule for each pattern that gives it that input dtype."""
    entry = read_json(CORPUS / "quark-int8" / "config.json")["quantization_config"]["global_quant_config"]
    entries = {
        key: entry | {"input_tensors": entry["input_tensors"] | {"dtype": dtype}} for key, dtype in rules.items()
    }
    return with_setting("quark-int8", source, "layer_quant_config", entries)


def test_quarks_exact_name_beats_a_pattern(source):
    linears = dict(described(quark_rules(source, {"*q_proj": "int4", Q_PROJ: "int16"})).projections())
    names = (Q_PROJ, Q_PROJ.replace("0", "1"), LAYER + "mlp.up_proj")
    assert [linears[name].inputs.dtype for name in names] == ["int16", "int4", "int8"]


def test_quarks_sorted_patterns_that_disagree_are_refused(source, refused):
    refused(["convert", quark_rules(source, {"*q_proj": "int4", "*self_attn*": "int8"})], Q_PROJ, "order")


def test_quarks_patterns_may_overlap_if_they_agree(source, converts_like):
    converts_like(quark_rules(source, {"*q_proj": "int8", "*self_attn*": "int8"}), "quark-int8")


def autoround_rules(source, rules):
    settings = {"quant_method": "auto-round", "bits": 8, "extra_config": rules}
    return edited("autoround-gptq-sym", source, config=lambda config: config["quantization_config"].update(settings))


@pytest.mark.parametrize(
    "rules",
    [
        {"proj": {"bits": 4, "group_size": None}, "mlp": {"bits": 2}},
        {"(": {"bits": 2}, "attn": {}, "proj": {"bits": 4}},
        {re.escape(Q_PROJ): {"bits": 2}, Q_PROJ: {"bits": 4}, "_proj": {"bits": 4}},
    ],
)
def test_autoround_takes_an_exact_name_and_then_the_first_pattern(rules, source, converts_like):
    converts_like(autoround_rules(source, rules), "autoround-gptq-sym")


def test_autorounds_sorted_patterns_that_disagree_are_refused(source, refused):
    refused(["convert", autoround_rules(source, {"mlp": {"bits": 2}, "proj": {"bits": 4}})], "extra_config", "order")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (GPTQ, "GPTQConfig"),
        ("autoawq-gemm", "AwqConfig"),
        ("transformers-fp8-block", "FineGrainedFP8Config"),
        ("fbgemm-fp8", "FbgemmFp8Config"),
        ("ct-w4a16-asym", "CompressedTensorsConfig"),
    ],
)
def test_a_config_saved_again_by_transformers_needs_no_note(name, kind, source):
    def save_again(config):
        loaded = getattr(transformers, kind).from_dict(config["quantization_config"])
        config["quantization_config"] = loaded.to_dict()

    assert described(edited(name, source, config=save_again)).producer.notes() == []


def test_a_note_on_a_setting_reaches_the_terminal_and_the_manifest(source, out, cli):
    edited("ct-w8a8", source, config=lambda config: config["quantization_config"].update(trained_by="a team"))
    assert "trained_by" in cli("convert", source, "-o", out).stderr
    assert "trained_by" in (out / "rbln_quant.json").read_text()
