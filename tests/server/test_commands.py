"""Each printed line goes to the real parser and validation. `make test-server-pre` runs this file too."""

import json
import shlex
import shutil
import tarfile
from pathlib import Path

import pytest
import vllm_server
from served_models import servable, serve_lines, written
from support import ATOM, REBEL, ROOT, read_json

import rbln_quant
from rbln_quant.reporting.usage import bench_command

FEW = ["--samples", 4, "--seq-len", 64]
QWEN3_235B = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "vocab_size": 151936}
QWEN3_235B |= {"hidden_size": 4096, "moe_intermediate_size": 1536, "num_hidden_layers": 94, "num_experts": 128}
QWEN3_235B |= {"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 40960}


def assert_accepted(line):
    """Some rules are only checked as the worker builds its layers, so the engine is started too."""
    assert vllm_server.check(line)["worker"].endswith("RBLNWorker")
    assert vllm_server.logits(line, [1, 2, 3], [4]).isfinite().all()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", ["--weights", "int8"]),
        ("llama", ["--weights", "fp8", "--kv-cache", "fp8", *FEW]),
        ("gemma2", ["--weights", "int8"]),
        ("seed_oss", ["--weights", "int4", "--effort", "fast"]),
    ],
)
def test_the_summary_the_card_and_the_report(name, options, cli):
    assert_accepted(written(cli, "quantize", servable(name), *options))


@pytest.mark.parametrize("length", [128, 1024, 2048])
def test_plans_command_for_an_fp8_cache(length, cli):
    source = servable("qwen3_moe")
    rows = rbln_quant.plan(source, npu=REBEL, max_seq_len=length, batch_size=2)["candidates"]
    rows = [row for row in rows if row["layout"] == "vllm" and row["quantization"]["kv_caches"] == "fp8"]
    assert [row["quantization"]["weights"] for row in rows] == ["fp8", "nvfp4"]
    for quantize, serve in (row["commands"] for row in rows):
        assert cli(*shlex.split(quantize)[1:], *FEW).exit_code == 0
        assert_accepted(serve)


def test_plans_commands_for_a_model_that_needs_several_devices():
    Path("config.json").write_text(json.dumps(QWEN3_235B))
    rows = rbln_quant.plan("config.json", npu=REBEL, max_seq_len=32768, batch_size=8)["candidates"]
    lines = [row["commands"][-1] for row in rows if row["layout"] == "vllm"]
    assert len(lines) == 4 and all("--enable-expert-parallel" in line for line in lines)
    for line in lines:
        folder = Path(shlex.split(line)[2])
        folder.mkdir()
        settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
        (folder / "config.json").write_text(json.dumps(QWEN3_235B | {"quantization_config": settings}))
        assert vllm_server.check(line)["worker"].endswith("RBLNWorker")


@pytest.mark.parametrize("weights", ["int4", "int8", "fp8"])
def test_the_command_after_compiling(weights, cli):
    npu = REBEL if weights == "fp8" else ATOM
    rbln_quant.quantize(servable("llama"), "out", weights=weights, effort="fast")
    (line,) = serve_lines(cli("compile", "out", "-o", "out-rbln", "--npu", npu).stdout)
    assert serve_lines(Path("out/README.md").read_text()) == [line.replace("out", "MODEL")]
    assert vllm_server.check(line, npu)["worker"].endswith("OptimumWorker")


def test_a_folder_of_an_earlier_release_compiles_to_one_that_is_served(cli):
    with tarfile.open(ROOT / "tests" / "fixtures" / "release-0.2.0.tar.xz") as archive:
        archive.extractall(filter="data")
    assert read_json(Path("int8/config.json"))["quantization_config"]["format"] == "int-quantized"
    (line,) = serve_lines(cli("compile", "int8", "-o", "compiled", "--npu", ATOM).stdout)
    assert vllm_server.check(line, ATOM)["worker"].endswith("OptimumWorker")
    shutil.copy("int8/config.json", "compiled")  # as that release left it
    rbln_quant.report("compiled", "page.html")
    assert not serve_lines(page := Path("page.html").read_text()) and "pack-quantized" in page

    rbln_quant.report("int8-vllm", "page.html")
    (line,) = serve_lines(Path("page.html").read_text())
    assert_accepted(line)


def test_the_load_test():
    code = """
import sys
from vllm.benchmarks.serve import add_cli_args
from vllm.utils.argparse_utils import FlexibleArgumentParser
add_cli_args(parser := FlexibleArgumentParser())
print(parser.parse_args(sys.argv[1:]).model)
"""
    line = bench_command("http://localhost:8000", "-it's mine", "out", 2048)
    result = vllm_server.forked("-c", code, *shlex.split(line)[3:])
    assert result.stdout.endswith("-it's mine\n"), result.stderr
