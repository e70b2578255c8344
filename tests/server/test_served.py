"""`verify` against the real `vllm serve`, on both paths."""

import json
import shlex

import httpx
import pytest
import vllm_server
from served_models import servable, serve_lines, written
from support import ATOM

import rbln_quant

TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}[assistant] "


@pytest.fixture
def source(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    folder = servable("llama")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def verified(cli, folder, url):
    result = cli("verify", folder, "--url", url, "--json")
    assert result.stdout, result.stderr
    assert result.exit_code == (not json.loads(result.stdout)["passed"])
    return json.loads(result.stdout)


def test_a_compiled_folder(source, cli):
    for weights in ("int8", "int4"):
        rbln_quant.quantize(source, weights, weights=weights, effort="fast", npu=ATOM)
    printed = cli(
        "compile", "int4", "-o", "compiled", "--npu", ATOM, "--batch-size", 4, "--attn-impl", "flash_attn"
    ).stdout
    (line,) = serve_lines(printed)
    assert shlex.split(printed.splitlines()[-1], comments=True)[:3] == ["rbln-quant", "verify", "int4"]
    with vllm_server.serving(line, ATOM) as url:
        found = verified(cli, "int4", url)
        assert found["passed"] and found["agreement"]["all"]["gap"] < 1e-4
        assert found["agreement"]["long"]["longest_prompt"] > 1024 + 128 and found["speed"]["tokens_per_second"]
        assert not verified(cli, "int8", url)["passed"]
        assert httpx.get(f"{url}/health").is_success


def test_the_native_path_in_bfloat16_with_an_fp8_cache(source, cli):
    line = written(cli, "quantize", source, "--weights", "int8", "--kv-cache", "fp8", "--samples", 4, "--seq-len", 64)
    rbln_quant.quantize(source, "other", weights="int4", effort="fast", kv_cache="fp8", samples=4, seq_len=64)
    # A prompt that comes again has its cache copied by the compiled runtime, which the stand-in lacks.
    with vllm_server.serving(f"{line} --dtype bfloat16 --max-num-seqs 4 --no-enable-prefix-caching") as url:
        found = verified(cli, "out", url)
        assert found["passed"] and found["agreement"]["all"]["gap"] > 1e-3, found
        assert not verified(cli, "other", url)["passed"]
