"""`plan`, against the commands that it prints and the sizes of transformers' own models."""

import json
import math
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from served_models import servable
from support import ATOM, CORPUS, DENSE, MOE, REBEL, tensors
from tiny_experts import published
from tiny_models import MODELS, ONLY_NATIVE, tiny
from tiny_vision import tiny_vision

import rbln_quant
from rbln_quant.cli import main
from rbln_quant.compiler import dry_run
from rbln_quant.declaration import declared
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.formats.describe import describe
from rbln_quant.options.groups import JobOptions
from rbln_quant.planning import CONVERT, QUANTIZE, make_plan

LLAMA_70B = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 80}
LLAMA_70B |= {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
LLAMA_70B |= {"vocab_size": 128256, "max_position_embeddings": 131072}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def only_config(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def plain(result):
    """The candidates that quantize nothing but the weights."""
    choices = [
        c for c in result["candidates"] if c["quantization"]["activations"] == c["quantization"]["kv_caches"] == "fp16"
    ]
    return {(c["quantization"]["weights"], c["layout"]): c for c in choices}


def test_llama_70b_on_atom(source, cli):
    words = ["plan", only_config(source, LLAMA_70B), "--npu", ATOM, "--max-seq-len", 8192, "--batch-size", 4]
    answer = cli(*words, "--json")
    result = json.loads(answer.stdout)
    int4, int8 = (plain(result)[weights, "optimum"] for weights in ("int4", "int8"))
    assert [each["num_devices"] for each in (int4, int8, result["unquantized"])] == [4, 8, 16]
    assert all("fp8" not in choice["quantization"].values() for choice in result["candidates"])
    assert result["unquantized"]["weights"] * 16 == 2 * 70_553_706_496 - 2 * 8192  # all but the last norm
    assert int8["kv_cache"] * 8 == 4 * 8192 * 320 * 1024  # 320 KiB for each token
    assert result["recommended"] == int4 and "int8 weights lose less, but need 8 devices" in result["reason"]
    assert "compiler's own buffers are not counted" in answer.stderr

    table = [line for line in cli(*words).stdout.splitlines()[1:] if not line.startswith("  rbln-quant")]
    assert max(map(len, table)) <= 100
    assert ["*", "int4", "fp16", "fp16", "4", "9.6", "GB", "2.7", "GB", "yes", "10"] in map(str.split, table)


def test_given_devices(source):
    def planned(devices, batch):
        return rbln_quant.plan(source, npu=ATOM, max_seq_len=8192, batch_size=batch, num_devices=devices)

    only_config(source, LLAMA_70B)
    assert planned(8, 4)["recommended"]["quantization"]["weights"] == "int8"
    most = planned(4, 1)["recommended"]["max_batch_size"]
    assert any("tight" in note for note in planned(4, most)["notes"])
    assert not any("tight" in note for note in planned(4, 1)["notes"])
    too_many = planned(4, most + 1)
    assert too_many["recommended"] is None and f"--batch-size {most}" in too_many["reason"]
    assert {(choice["num_devices"], choice["fits"]) for choice in too_many["candidates"]} == {(4, False)}


@pytest.mark.parametrize(
    ("heads", "kv_heads", "devices", "phrase"), [(40, 8, 16, "do not divide"), (40, 10, 10, "may not take")]
)
def test_unusual_device_counts_are_a_last_resort(heads, kv_heads, devices, phrase, source):
    config = LLAMA_70B | {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 128}
    found = rbln_quant.plan(only_config(source, config), npu=ATOM, batch_size=4)["unquantized"]
    assert (found["num_devices"], found["fits"]) == (devices, True) and phrase in found["notes"][0]


def job_of(line):
    _, name, *words = shlex.split(line)
    given = main.commands[name].make_context(name, words).params
    options = JobOptions(**{key: given[key] for key in declared(JobOptions) if key in given})
    return {"convert": CONVERT, "quantize": QUANTIZE}[name], options


def check_against_the_planner(folder, npu=REBEL):
    result, described = rbln_quant.plan(folder, npu=npu), describe(open_checkpoint(folder))
    for choice in result["candidates"]:
        assert make_plan(described, *job_of(choice["commands"][0])).scheme.to_dict() == choice["quantization"]
    return result


@pytest.mark.parametrize("name", MODELS)
def test_the_planner_gives_each_offered_scheme_for_a_float_model(name):
    folder, fewest = (servable(name), 2) if name in ONLY_NATIVE else (tiny(name)[0], 3)
    assert len(check_against_the_planner(folder)["candidates"]) >= fewest


@pytest.mark.parametrize("name", DENSE)
def test_a_quantized_source_is_converted(name):
    best = check_against_the_planner(CORPUS / name)["recommended"]
    is_fp8 = any(linear.storage.is_fp8 for _, linear in describe(open_checkpoint(CORPUS / name)).projections())
    assert best["commands"][0].startswith("rbln-quant convert ")
    assert best["quantization"]["weights"] == ("fp8" if is_fp8 else "int8")


def test_what_a_model_cannot_take_is_not_offered():
    sliding = check_against_the_planner(tiny_vision("gemma3"))
    assert {choice["quantization"]["kv_caches"] for choice in sliding["candidates"]} == {"fp16"}
    assert "sliding window" in sliding["not_offered"][0]
    rbln_quant.quantize(servable("qwen3_moe"), "packed", weights="fp8", layout="vllm")
    Path("packed/rbln_quant.json").unlink()
    assert check_against_the_planner(Path("packed"))["recommended"]["layout"] == "vllm"
    assert "only on a GPU" in " ".join(rbln_quant.plan(CORPUS / MOE, npu=REBEL)["not_offered"])
    assert {c["layout"] for c in check_against_the_planner(published("mixtral"))["candidates"]} == {"optimum"}
    assert {c["layout"] for c in check_against_the_planner(published("qwen3_moe"), ATOM)["candidates"]} == {"optimum"}


def test_experts_shrink_only_in_the_vllm_layout(cli):
    found = plain(rbln_quant.plan(servable("qwen3_moe"), npu=REBEL, num_devices=1))
    packed = found["fp8", "vllm"]
    write, serve = map(shlex.split, packed["commands"])
    assert cli(*write[1:]).exit_code == 0 and serve[:5] == ["vllm", "serve", write[4], "--model-impl", "vllm"]
    stored = {name: t for name, t in tensors(Path(write[4])).items() if "scale" not in name}
    assert packed["weights"] == pytest.approx(sum(t.numel() * min(2, t.itemsize) for t in stored.values()), rel=1e-3)
    experts = sum(tensor.numel() for name, tensor in stored.items() if ".experts." in name)
    assert found["fp8", "optimum"]["weights"] == packed["weights"] + experts


def test_the_commands_run_and_compile_counts_the_same(tmp_path, cli, bare_python):
    model = shutil.copytree(CORPUS / "base-llama", tmp_path / "it's a $model")
    result = rbln_quant.plan(model / "config.json", npu=REBEL, max_seq_len=256, batch_size=2, num_devices=2)
    chosen = [result["recommended"], result["candidates"][-1], result["unquantized"]]
    for choice in chosen:
        *writing, check, build = (shlex.split(line)[1:] for line in choice["commands"])
        for words in writing:
            assert cli(*words, "--samples", 2, "--seq-len", 32).exit_code == 0
        compiled = json.loads(cli(*check, "--json", "--sdk-python", bare_python).stdout)
        assert compiled["quantization"] == choice.get("quantization")
        assert compiled["memory"] == {key: (choice | result)[key] for key in ("weights", "kv_cache", "available")}
        assert "no optimum-rbln" in cli(*build, "--sdk-python", bare_python).stderr
        if writing:
            again = rbln_quant.plan(check[1], npu=REBEL, max_seq_len=256, batch_size=2, num_devices=2)
            assert [each["commands"] for each in again["candidates"]] == [choice["commands"][1:]]
    assert "has no fp8" in cli("plan", shlex.split(chosen[1]["commands"][1])[2], "--npu", ATOM).stderr


@pytest.mark.parametrize("model_type", ["gemma4_text", "qwen3_5_text", "phi", "qwen2_moe"])
def test_weights_are_those_of_transformers_model(model_type, source):
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=6, tie_word_embeddings=False)
    with torch.device("meta"):
        values = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    result = rbln_quant.plan(only_config(source, json.loads(config.to_json_string())), npu=REBEL, num_devices=1)
    assert result["unquantized"]["weights"] == pytest.approx(2 * values, rel=1e-3)


def test_a_recurrent_state_counts_as_transformers_holds_it():
    folder = tiny("qwen3_5")[0]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    held = 0
    for layer in model(torch.ones(1, 8, dtype=torch.long), use_cache=True).past_key_values.layers:
        if getattr(layer, "keys", None) is not None:
            held += 2 * layer.keys.numel() // 8 * 2048
        else:  # the SDK keeps one position fewer for the convolution
            held += layer.recurrent_states[0].numel() + math.prod(layer.conv_states[0][..., 1:].shape)
    result = rbln_quant.plan(folder, npu=ATOM, max_seq_len=2048, batch_size=3)
    assert result["recommended"]["kv_cache"] == 2 * 3 * held


@pytest.mark.parametrize("length", [8192, 65536], ids=["eager", "flash"])
def test_a_dry_run_refuses_exactly_what_plan_says_does_not_fit(length, monkeypatch, cli):
    runs, model = [], CORPUS / "base-llama"
    monkeypatch.setattr(dry_run, "dry_run", lambda *args, **kwargs: runs.append(args) or dry_run.Findings())
    most = rbln_quant.plan(model, npu=ATOM, max_seq_len=length, num_devices=1)["unquantized"]["max_batch_size"]
    words = ["compile", model, "--npu", ATOM, "--max-seq-len", length, "--dry-run", "--batch-size"]
    refused = cli(*words, most + 1)
    assert (refused.exit_code, runs) == (1, []) and f"lower --batch-size to {most}" in refused.stderr
    assert cli(*words, most).exit_code == 0 and len(runs) == 1


def test_a_dry_run_of_an_unknown_family(source, bare_python, cli):
    """Its one tensor takes no room on the disk."""

    def dry_run_with(values):
        header = json.dumps({"w": {"dtype": "BF16", "shape": [values], "data_offsets": [0, 2 * values]}}).encode()
        with (source / "model.safetensors").open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(8 + len(header) + 2 * values)
        return cli("compile", source, "--npu", ATOM, "--dry-run", "--sdk-python", bare_python)

    only_config(source, {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]})
    small, large = dry_run_with(10), dry_run_with(11 * 10**9)
    assert small.exit_code == 3 and "would check nothing" in small.stderr and "--sdk-python" in small.stderr
    assert large.exit_code == 1 and "22.0 GB of weights" in large.stderr


@pytest.mark.parametrize(
    ("config", "flags", "phrase"),
    [
        ({}, ["--num-devices", 3], "Use 1, 2, 4, 8, 16, 32, 64"),
        ({}, ["--max-seq-len", 1000], "multiple of the prefill chunk"),
        ({"model_type": "t5"}, [], "cannot be quantized"),
        ({"hidden_size": "wide"}, [], "hidden_size must be"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, [], "bitsandbytes"),
        ({"model_type": "granitemoe", "architectures": None}, [], "has no class"),
        (None, [], "config.json is missing"),
    ],
)
def test_refusals(config, flags, phrase, source, cli):
    only_config(source, LLAMA_70B | (config or {}))
    if config is None:
        (source / "config.json").unlink()
    result = cli("plan", source, "--npu", ATOM, *flags)
    assert result.exit_code == 1 and phrase in result.stderr and not result.stdout


# Model-written after the published configs.
BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
DEEPSEEK_V3 = BLOCK_FP8 | {"model_type": "deepseek_v3", "max_position_embeddings": 163840}
MINIMAX = BLOCK_FP8 | {"model_type": "minimax_m2", "rotary_dim": 64}
QWEN3_235B = BLOCK_FP8 | {"model_type": "qwen3_moe", "num_hidden_layers": 94, "hidden_size": 4096, "head_dim": 128}
QWEN3_235B |= {"num_attention_heads": 64, "moe_intermediate_size": 1536}
GPT_OSS_120B = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}


@pytest.mark.parametrize(
    ("config", "devices"),
    [
        (DEEPSEEK_V3, {"fp8": 8, "nvfp4": 4}),
        (MINIMAX, {"fp8": 2, "nvfp4": 1}),
        (QWEN3_235B, {"fp8": 2, "nvfp4": 1}),
        (GPT_OSS_120B, {"mxfp4": 1}),
    ],
)
def test_four_bit_experts_halve_the_devices(config, devices, source):
    found = plain(rbln_quant.plan(only_config(source, config), npu=REBEL, max_seq_len=8192))
    assert {weights: found[weights, "vllm"]["num_devices"] for weights in devices} == devices


QWEN3_32B = {"model_type": "qwen3", "num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 25600}
QWEN3_32B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40960}


def test_replicas_take_a_batch_that_no_number_of_devices_does(source, cli):
    job = {"npu": ATOM, "max_seq_len": 32768}
    best = rbln_quant.plan(only_config(source, QWEN3_32B), batch_size=16, **job)["recommended"]
    assert (best["replicas"], best["num_devices"]) == (2, 8) and "--batch-size 8" in best["commands"][-1]
    one = rbln_quant.plan(source, batch_size=8, num_devices=8, **job)["recommended"]
    assert one["replicas"] == 1 and all(one[key] == best[key] for key in ("weights", "kv_cache", "commands"))
    assert "2 x 8" in cli("plan", source, "--npu", ATOM, "--max-seq-len", 32768, "--batch-size", 16).stdout

    bounded = rbln_quant.plan(source, batch_size=16, num_devices=16, **job)
    assert bounded["recommended"] is None and "2 replicas of 8 devices" in bounded["reason"]


def test_more_devices_are_not_advised_where_none_would_do(source):
    config = QWEN3_32B | {"num_key_value_heads": 1, "num_hidden_layers": 1200, "hidden_size": 512}
    for devices in (None, 2):
        folder = only_config(source.with_name(str(devices)), config)
        reason = rbln_quant.plan(folder, npu=ATOM, max_seq_len=32768, num_devices=devices)["reason"]
        assert reason.startswith("Nothing fits") and "devices" not in reason.partition("Use ")[2]


def test_a_smaller_batch_never_needs_more_devices(source):
    config = QWEN3_32B | {"num_hidden_layers": 28, "hidden_size": 3584, "intermediate_size": 18944}
    folder = only_config(source, config | {"num_attention_heads": 28, "num_key_value_heads": 4})
    plans = (rbln_quant.plan(folder, npu=ATOM, max_seq_len=32768, batch_size=size) for size in range(4, 45, 5))
    needed = [each["recommended"]["replicas"] * each["recommended"]["num_devices"] for each in plans]
    assert needed == sorted(needed) and needed[0] < needed[-1]


def test_the_native_path_fits_the_servers_own_budget(source):
    """vllm-rbln's estimate leaves Qwen3-235B in NVFP4 1.65 GiB on one device, and 16,384 tokens take 2.9."""
    only_config(source, QWEN3_235B)
    plans = (plain(rbln_quant.plan(source, npu=REBEL, max_seq_len=length)) for length in (8192, 16384))
    assert [each["nvfp4", "vllm"]["num_devices"] for each in plans] == [1, 2]
