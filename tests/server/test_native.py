"""vllm-rbln's native path, started by the very command that we print, gives the simulator's logits."""

from pathlib import Path

import pytest
import torch
import vllm_server
from served_models import IN_FLOAT32, error_of, servable, serve_lines, written
from support import REBEL, edited, read_json, relative, tensors, token_ids
from tiny_experts import LARGE, large
from tiny_models import LLAMA3_ROPE, MODELS, outputs

import rbln_quant

FEW = ["--samples", 4, "--seq-len", 64]
NOT_OFFERED = ("gemma4_text", "qwen3_5_text")
DENSE = [name for name, (kind, head, _) in MODELS.items() if head.endswith("CausalLM") and kind not in NOT_OFFERED]
OWN_CLASSES = {"seed_oss": "SeedOssForCausalLM", "granite": "GraniteForCausalLM", "phi3": "Phi3ForCausalLM"}
LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 1024, "rope_theta": 1e4, "factor": 2.0}
LONGROPE |= {"short_factor": [1.0] * 32, "long_factor": [4.0] * 32}
EXACT, WITH_FP8_CACHE = 1e-4, 2e-2


@pytest.mark.parametrize("name", DENSE)
def test_every_dense_family(name, cli):
    changes = {"head_dim": 96} if name.startswith("seed_oss") else {}  # as a Qwen2, this one was served wrongly
    source = servable(name, **changes)
    line = written(cli, "quantize", source, "--weights", "int8", "--npu", REBEL)
    assert error_of(line + IN_FLOAT32, "out") < EXACT

    kind, relabelled, _ = MODELS[name]
    own = OWN_CLASSES.get(kind) if name != "seed_oss with other biases" else None
    assert read_json(Path("out/config.json"))["architectures"] == [own or relabelled]
    assert ("lm_head.weight" in tensors(Path("out"))) == ("lm_head.weight" in tensors(source))
    if kind != "exaone":
        assert relative(outputs(Path("out"), token_ids()), outputs(source, token_ids())) < 0.05


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", ["--weights", "int4", *FEW]),
        ("llama", ["--weights", "int4", "--group-size", 64, "--effort", "fast"]),
        ("qwen2", ["--weights", "int8", "--group-size", 128]),
        ("llama", ["--weights", "fp8"]),
        ("phi3", ["--weights", "fp8"]),
        ("phi3", ["--weights", "int4", *FEW]),
        ("granite", ["--weights", "int4", *FEW]),
        ("gemma2", ["--weights", "int4", *FEW]),
        ("qwen3", ["--weights", "int8", "--kv-cache", "fp8", *FEW]),
        ("qwen2_moe", ["--weights", "fp8"]),
        ("qwen3_moe", ["--weights", "fp8"]),
        ("qwen2_moe", ["--weights", "nvfp4", "--effort", "fast"]),
        ("qwen3_moe", ["--weights", "nvfp4", *FEW]),
        ("qwen3_moe", ["--weights", "fp8", "--kv-cache", "fp8", *FEW]),
    ],
    ids=lambda value: " ".join(map(str, value)) if isinstance(value, list) else value,
)
def test_every_format(name, options, cli):
    line = written(cli, "quantize", servable(name), *options, "--npu", REBEL)
    bound = WITH_FP8_CACHE if "--kv-cache" in options else EXACT
    assert error_of(line + IN_FLOAT32, "out", length=1100) < bound  # past the first block


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, ["mxfp4" if family == "gpt_oss" else "nvfp4", "--effort", "fast"]) for family in LARGE),
        *((family, ["fp8"]) for family in ("deepseek_v3", "deepseek_v32", "axk2")),
        ("minimax_m2", ["fp8", "--kv-cache", "fp8", *FEW]),
        ("minimax_m2", ["nvfp4", "--kv-cache", "fp8", *FEW]),
        ("deepseek_v3", ["nvfp4", "--keep-float", "experts.0.up_proj", "--keep-float", "q_a_proj", *FEW]),
    ],
    ids=lambda value: " ".join(map(str, value)) if isinstance(value, list) else value,
)
def test_the_largest_mixtures(family, options, cli):
    line = written(cli, "quantize", large(family), "--weights", *options, "--npu", REBEL)
    assert error_of(line + IN_FLOAT32, "out", length=1100) < (WITH_FP8_CACHE if "--kv-cache" in options else EXACT)


@pytest.mark.parametrize(
    "rope",
    [
        LLAMA3_ROPE,
        {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4},
        {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 1e4},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_each_rope_scaling(rope, cli):
    line = written(cli, "quantize", servable("llama", rope_parameters=rope), "--weights", "int8")
    assert error_of(line + IN_FLOAT32, "out") < EXACT


@pytest.mark.parametrize(
    ("name", "changes", "npu"),
    [
        ("gemma3", {}, "RBLN-CR13"),  # which has another kernel for windows
        ("phi3 with a window", {"sliding_window": 511}, REBEL),  # Phi-3's own is 2047
        ("mistral", {"sliding_window": 4096}, REBEL),
        ("gemma2", {"sliding_window": 4096}, REBEL),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 0}, REBEL),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 0}, REBEL),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 64}, REBEL),
    ],
)
def test_sliding_windows(name, changes, npu, cli):
    line = written(cli, "quantize", servable(name, **changes), "--weights", "fp8" if "moe" in name else "int8")
    assert error_of(line + IN_FLOAT32, "out", npu=npu) < EXACT


def test_a_width_that_is_not_whole_words(cli):
    line = written(cli, "quantize", servable("llama", intermediate_size=202), "--weights", "int8")
    assert error_of(line + IN_FLOAT32, "out") < EXACT


@pytest.mark.parametrize(("name", "weights"), [("qwen3 reranker", "int8"), ("llama", "fp8"), ("qwen3_moe", "fp8")])
def test_plans_command_for_two_devices(name, weights, cli):
    written(
        cli,
        "quantize",
        servable(name, hidden_size=512, num_attention_heads=8, num_key_value_heads=4),
        "--weights",
        weights,
    )
    (line,) = rbln_quant.plan("out", npu=REBEL, num_devices=2, batch_size=2)["recommended"]["commands"]
    assert "--tensor-parallel-size 2" in line
    assert error_of(line + IN_FLOAT32, "out") < EXACT


def test_a_producers_checkpoint_with_a_float_projection(cli):
    source = Path(rbln_quant.quantize(servable("llama"), "packed", weights="int8", layout="vllm")["output"])
    mixed = with_float_projection(source, Path("source"))
    line = written(cli, "convert", mixed)
    assert tensors(Path("out"))["model.layers.0.mlp.down_proj.weight"].dtype == torch.float32
    assert error_of(line + IN_FLOAT32, "out") < EXACT


def with_float_projection(packed, original):
    name = "model.layers.0.mlp.down_proj"

    def change(stored):
        for key in [key for key in stored if key.startswith(name)]:
            del stored[key]
        stored[f"{name}.weight"] = tensors(original)[f"{name}.weight"]

    folder = edited(
        packed.absolute(), Path("mixed"), change, lambda config: config["quantization_config"]["ignore"].append(name)
    )
    (folder / "rbln_quant.json").unlink()
    return folder


@pytest.mark.parametrize(
    ("name", "changes", "weights", "cause"),
    [
        ("llama", {"head_dim": 48}, "int8", "48 channels"),
        ("llama", {"intermediate_size": 200}, "fp8", "200"),
        ("llama", {"rope_parameters": LONGROPE}, "int8", "longrope"),
        ("qwen2", {"head_dim": 32}, "int8", "head_dim"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1}, "int8", "sliding"),
        ("gemma2", {"tie_word_embeddings": False}, "int8", "a head of its own"),
        ("phi", {"intermediate_size": 256}, "int8", "intermediate_size"),
        ("mixtral", {}, "fp8", "experts"),
        ("qwen3_moe", {}, "int8", "integer experts"),
        ("gemma4", {"global_head_dim": 512}, "int8", "512"),
    ],
)
def test_what_gets_no_command_does_fail_in_the_server(name, changes, weights, cause, cli):
    result = cli("quantize", servable(name, **changes), "-o", "out", "--weights", weights, "--layout", "vllm")
    assert cause in result.stderr and not serve_lines(result.stdout + Path("out/README.md").read_text())
    assert_not_served("out")


def assert_not_served(folder):
    line = f"vllm serve {folder} --model-impl vllm --max-model-len 1024 --block-size 1024 --max-num-batched-tokens 128"
    try:
        assert error_of(line + IN_FLOAT32, folder) > 0.01
    except vllm_server.Refused as refusal:
        assert "Error" in str(refusal)


def test_ernie_stays_relabelled_since_its_own_class_is_wrong_there():
    assert_not_served(servable("ernie", use_bias=False))
