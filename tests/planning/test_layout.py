"""Without --layout, the one that serves the job."""

import pytest
from served_models import servable
from support import ATOM, REBEL

import rbln_quant


@pytest.mark.parametrize(
    ("name", "options", "layout"),
    [
        ("llama", {"weights": "fp8", "npu": REBEL}, "optimum"),
        ("llama", {"weights": "int8", "npu": REBEL, "keep_float": "down_proj"}, "vllm"),
        ("glm4", {"weights": "int8"}, "vllm"),
        ("gemma3", {"weights": "int8", "npu": REBEL}, "vllm"),  # which vllm-rbln does not list once it is compiled
        ("gemma3", {"weights": "int8", "npu": ATOM}, "optimum"),
        ("qwen3_moe", {"weights": "fp8"}, "optimum"),
        ("qwen3_moe", {"weights": "fp8", "npu": REBEL}, "vllm"),
        ("qwen3_moe", {"weights": "fp8", "npu": REBEL, "layout": "optimum"}, "optimum"),
        ("qwen3_moe", {"weights": "nvfp4", "effort": "fast"}, "vllm"),
        ("qwen3_moe", {"weights": "int8", "npu": REBEL}, "optimum"),
        ("qwen3_moe", {"weights": "int8", "npu": ATOM}, "optimum"),
    ],
)
def test_the_layout_follows_the_job(name, options, layout, tmp_path, out):
    assert rbln_quant.quantize(servable(name, tmp_path / "source"), out, **options)["recipe"]["layout"] == layout


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("llama", {"weights": "nvfp4"}, "has none"),
        ("qwen3_moe", {"weights": "mxfp4"}, "--weights nvfp4"),
        ("qwen3_moe", {"weights": "nvfp4", "npu": ATOM}, "REBEL"),
        ("qwen3_moe", {"weights": "nvfp4", "layout": "optimum"}, "--layout vllm"),
        ("glm4", {"weights": "int8", "npu": ATOM}, "REBEL"),
        ("qwen3_moe", {"weights": "int4", "npu": REBEL}, "experts in float.*--weights nvfp4.*--layout optimum"),
        ("qwen3_moe", {"weights": "fp8", "npu": REBEL, "keep_float": "oproj"}, "matches no projection"),
    ],
)
def test_a_job_that_no_layout_takes(name, options, cause, tmp_path, out):
    with pytest.raises(rbln_quant.RblnQuantError, match=cause):
        rbln_quant.quantize(servable(name, tmp_path / "source"), out, **options)


def test_a_recipe_that_compiles_takes_the_layout_that_can_be(tmp_path):
    servable("qwen3_moe", tmp_path / "source")
    steps = '[quantize]\noutput = "out"\nweights = "fp8"\n[compile]\ndry_run = true\n'
    (tmp_path / "r.toml").write_text(f'source = "source"\nnpu = "{REBEL}"\n{steps}')
    assert rbln_quant.run(tmp_path / "r.toml")["steps"][0]["result"]["recipe"]["layout"] == "optimum"
