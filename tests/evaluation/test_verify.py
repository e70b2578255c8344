"""`verify` against servers that compute the right model in bfloat16, and that are each wrong in one way."""

import json
import shutil
import socket
import subprocess
import sys
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path

import pytest
import transformers
from openai_stand_in import model_of, serving
from support import CORPUS, SMALL, random_model, read_json

import rbln_quant

TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}[assistant] "
SCHEMES = {"int8": {}, "int4": {"effort": "fast"}, "fp8": {}, "cache": {"weights": "int8", "kv_cache": "fp8", **SMALL}}


@cache
def folder(scheme):
    if scheme == "float":
        source = random_model(CORPUS / "verified", "llama", hidden_size=128, initializer_range=0.05)
        (source / "chat_template.jinja").write_text(TEMPLATE)
        return source
    rbln_quant.quantize(folder("float"), CORPUS / f"verified {scheme}", **{"weights": scheme} | SCHEMES[scheme])
    return CORPUS / f"verified {scheme}"


def server_of(scheme, model=None, template=TEMPLATE, **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder(scheme), chat_template=template)
    tokenizer.chat_template = template
    return serving(model or model_of(folder(scheme)), tokenizer, **settings)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.mark.parametrize("scheme", ["float", *SCHEMES])
def test_honest_bfloat16_passes_and_is_asked_nothing_unsafe(scheme, cli):
    with server_of(scheme, tells_ids=scheme != "fp8") as server:
        result = cli("verify", folder(scheme), "--url", f"{server.url}/v1/", "--json")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["passed"]) == (0, True), found
    assert found["agreement"].keys() == {"all", "text", "chat", "long"}
    assert found["agreement"]["long"]["longest_prompt"] > 512 + 128
    assert found["speed"]["time_to_first_token"] > 0 and found["bench_command"].startswith("vllm bench serve")
    assert not any(body.keys() & {"prompt_logprobs", "echo"} for body in server.requests)


@pytest.mark.parametrize(
    ("ours", "theirs", "fault"),
    [
        ("int8", "int8", {"raw_codes": True}),
        ("cache", "cache", {"inverted_scale": True}),
        ("int8", "int8", {"rope_parameters": {"rope_type": "default", "rope_theta": 2e4}, "rope_theta": 2e4}),
        ("int8", "int4", {}),
        ("int4", "int8", {}),
        ("int8", "fp8", {}),
    ],
)
def test_another_function_fails_and_the_message_says_where(ours, theirs, fault, cli):
    with server_of(theirs, model_of(folder(theirs), **fault)) as server:
        result = cli("verify", folder(ours), "--url", server.url)
    assert result.exit_code == 1 and "does NOT compute" in result.stdout
    assert "they part at token" in result.stderr and "The simulator gives that" in result.stdout


@pytest.mark.parametrize(
    ("template", "tells_ids"), [(TEMPLATE.replace("[", "("), True), (f"Be brief. {TEMPLATE}", False)]
)
def test_another_chat_template_fails(template, tells_ids, cli):
    with server_of("int8", template=template, tells_ids=tells_ids) as server:
        result = cli("verify", folder("int8"), "--url", server.url)
    assert result.exit_code == 1 and "another chat template" in result.stderr


def test_a_recording_needs_no_torch_and_holds_no_key(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_API_KEY", "sesame-4711")
    compiled = shutil.copytree(folder("int8"), "compiled", ignore=shutil.ignore_patterns("*.safetensors*"))
    (tmp_path / compiled / "rbln_config.json").write_text("{}")
    without_torch = "import sys; sys.modules['torch'] = None; from rbln_quant.cli import main; main()"
    with server_of("int8", key="sesame-4711") as server:
        words = ["verify", compiled, "--url", server.url, "--record", "answers.json"]
        subprocess.run([sys.executable, "-c", without_torch, *words], check=True)
    assert "sesame" not in (tmp_path / "answers.json").read_text()
    assert cli("verify", folder("int4"), "--recording", "answers.json").exit_code == 1

    shutil.copytree(folder("int8"), "ready")
    assert cli("verify", "ready", "--recording", "answers.json", "--save").exit_code == 0
    rbln_quant.report("ready", "page.html")
    assert "It computes this folder's model" in (tmp_path / "page.html").read_text()


def test_own_prompts_stay_out_of_the_folder(cli, tmp_path):
    chat = [{"role": "user", "content": "Is Zorblax paid?"}, {"role": "assistant", "content": "Never."}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}) + "\n")
    shutil.copytree(folder("int8"), "ready")
    with server_of("int4") as server:
        result = cli("verify", "ready", "--url", server.url, "--data", "chats.jsonl", "--seq-len", 100, "--save")
    assert result.exit_code == 1 and server.requests[0]["messages"] == chat[:1]
    assert "does not compute this model" in " ".join(rbln_quant.report("ready", "page.html")["warnings"])
    saved = (
        json.dumps(read_json(tmp_path / "ready" / "rbln_quant_verification.json"))
        + (tmp_path / "page.html").read_text()
    )
    assert not any(word in saved for word in ("Zorblax", "assistant]", "chats.jsonl", "127.0.0.1"))


@pytest.mark.parametrize(
    ("settings", "options", "phrase"),
    [
        ({"key": "k"}, [], "VLLM_API_KEY"),
        ({"delay": 1}, ["--timeout", 0.1], "did not answer within"),
        ({"names": ["a", "b"]}, [], "Name one with --model"),
        ({}, ["--model", "other"], "serves model"),
        ({}, ["--seq-len", 1020], "no room"),
    ],
)
def test_a_server_that_cannot_be_asked(settings, options, phrase, cli):
    with server_of("int8", **settings) as server:
        result = cli("verify", folder("int8"), "--url", server.url, *options)
    assert result.exit_code == 1 and phrase in result.stderr and not server.requests


def test_a_server_that_is_absent_or_has_another_model(cli, source):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        result = cli("verify", folder("int8"), "--url", f"http://127.0.0.1:{unheard.getsockname()[1]}")
    assert result.exit_code == 1 and "cannot be reached" in result.stderr
    with server_of("int8", model_of(random_model(source, "llama", vocab_size=4000))) as server:
        result = cli("verify", folder("int8"), "--url", server.url)
    assert result.exit_code == 1 and "another model" in result.stderr and len(server.requests) == 1


@pytest.mark.parametrize(
    ("words", "status", "phrase"),
    [
        ([], 2, "either --url"),
        (["--url", "localhost:8000"], 2, "such as http"),
        (["--url", "http://me:secret@localhost"], 2, "no password"),
        (["--recording", "notes.json"], 1, "is not what"),
        (["--recording", "notes.json", "--data", "x"], 2, "--data"),
        (["--url", "http://localhost", "--record", "notes.json"], 1, "did not write it"),
    ],
)
def test_bad_arguments(words, status, phrase, cli, tmp_path):
    (tmp_path / "notes.json").write_text('{"mine": 1}')
    result = cli("verify", folder("int8"), *words)
    assert result.exit_code == status and phrase in result.stderr and "secret" not in result.stderr


def test_selftest_without_the_sdk(cli, tmp_path):
    result = cli("selftest", "--npu", "RBLN-CA22")
    assert result.exit_code == 3 and "no rebel-compiler" in result.stderr and not list(tmp_path.iterdir())


def test_a_local_server_is_not_reached_through_a_proxy(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    with server_of("int8", key="sesame") as server, server_of("int8") as proxy:
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy.url)
        result = rbln_quant.verify(folder("int8"), url=server.url, seq_len=100)
    assert result["passed"] and server.requests and not proxy.requests
    assert result["bench_command"].startswith('OPENAI_API_KEY="$VLLM_API_KEY" vllm bench serve')


def test_tools_are_sent_as_vllm_gives_them_to_a_template(tmp_path):
    chat = {"messages": [{"role": "user", "content": "Rain?"}], "tools": [{"parameters": {}, "name": "weather"}]}
    (tmp_path / "chats.jsonl").write_text(json.dumps(chat) + "\n")
    with server_of("int8") as server:
        rbln_quant.verify(folder("int8"), url=server.url, data="chats.jsonl", seq_len=100)
    function = {"name": "weather", "description": None, "parameters": {}}
    assert json.dumps(server.requests[0]["tools"]) == json.dumps([{"type": "function", "function": function}])


def test_a_server_may_be_in_another_day():
    shutil.copytree(folder("int8"), "dated")
    Path("dated", "chat_template.jinja").write_text("{{ strftime_now('%d %B') }}" + TEMPLATE)
    yesterday = datetime.now().astimezone() - timedelta(1)
    with server_of("int8", template=yesterday.strftime("%d %B") + TEMPLATE) as server:
        assert rbln_quant.verify("dated", url=server.url, seq_len=100)["passed"]
