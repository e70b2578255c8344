"""Hub ids and --push-to-hub, against a stand-in server."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import peft
import pytest
import transformers
import warm
import yaml
from hub_stand_in import COMMIT, DROPPED, Hub
from support import CORPUS, TEXT, change_json, contents, read_json, shards, write_rows

import rbln_quant

NAME = "ct-fp8-ignore-sharded-qwen2"


@pytest.fixture
def hub(tmp_path):
    with Hub() as server:
        extras = {"README.md": b"---\nlicense: mit\n---\n", "pytorch_model.bin": b"x", "consolidated.safetensors": b"x"}
        server.repos["them/model"] = server.repos["them/gated"] = contents(CORPUS / NAME) | extras
        settings = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": "hf_stand_in"}
        settings |= {"HF_HUB_DISABLE_XET": "1", "NO_PROXY": "127.0.0.1"}
        settings |= {"HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        server.environment = os.environ | settings
        server.run = lambda *words: warm.run(
            "-m", "rbln_quant", *words, env=server.environment, cwd=tmp_path, libraries=warm.TORCH
        )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def holds(hub, repo, files):
    """The manifest that is uploaded is another, with no local names."""
    return hub.repos[repo] == files | {"rbln_quant.json": hub.repos[repo]["rbln_quant.json"]}


def test_inspect_reads_headers_only(hub):
    result = json.loads(hub.run("inspect", "them/model", "--json").stdout)
    assert (result["format"], result["revision"]) == ("default", COMMIT)
    assert 0 < sum(hub.served.values()) < 20_000


def test_plan_reads_the_config_only(hub):
    result = json.loads(hub.run("plan", "them/model", "--npu", "RBLN-CA22", "--revision", "v1", "--json").stdout)
    assert (result["revision"], set(hub.served)) == (COMMIT, {"config.json"})
    assert "--revision v1" in result["recommended"]["commands"][0]
    assert "is gated" in hub.run("plan", "them/gated", "--npu", "RBLN-CA22").stderr


def test_convert_downloads_only_what_it_needs_and_then_works_offline(hub, out, tmp_path):
    assert hub.run("convert", "them/model", "-o", out).returncode == 0
    assert not hub.served.keys() & {"pytorch_model.bin", "consolidated.safetensors", "recipe.yaml"}
    rbln_quant.convert(CORPUS / NAME, tmp_path / "local")
    assert shards(out) == shards(tmp_path / "local")
    assert read_json(out / "rbln_quant.json")["source"]["revision"] == COMMIT
    card = yaml.safe_load((out / "README.md").read_text().split("---")[1])
    assert (card["base_model"], card["license"]) == ("them/model", "mit")
    hub.repos.clear()
    assert hub.run("convert", "them/model", "-o", "again", "--local-files-only").returncode == 0
    assert shards(tmp_path / "again") == shards(out)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["them/absent"], "nor a Hub repository"),
        (["them/gated"], "gated"),
        (["them/model", "--local-files-only"], "Hub cache"),
        (["them/model"], "unreachable"),
    ],
)
def test_hub_failures(words, cause, hub, out):
    if cause == "unreachable":
        hub.shutdown()
        hub.server_close()
    result = hub.run("convert", *words, "-o", out)
    assert (result.returncode, out.exists()) == (1, False)
    assert cause in result.stderr and words[0] in result.stderr and "Traceback" not in result.stderr


def test_push_is_private_and_replaces_only_on_request(hub, out):
    words = ["convert", CORPUS / "ct-fp8-kv", "--push-to-hub", "me/ready"]
    assert hub.run(*words, "-o", out).returncode == 0
    assert hub.private["me/ready"] and holds(hub, "me/ready", contents(out))
    hub.repos["me/ready"]["stale.safetensors"] = b"x"
    assert "--overwrite" in hub.run(*words, "-o", "second").stderr
    assert hub.run(*words, "-o", "second", "--overwrite").returncode == 0
    assert holds(hub, "me/ready", contents(out))


def test_push_to_a_public_repository_must_be_asked_for(hub, out):
    hub.repos["me/open"] = {}
    words = ["convert", CORPUS / "ct-fp8-kv", "-o", out, "--push-to-hub"]
    assert "--public" in hub.run(*words, "me/open").stderr
    assert not out.exists()
    assert hub.run(*words, "me/new", "--public").returncode == 0
    assert not hub.private["me/new"]


def test_a_busy_hub_is_asked_again(hub):
    hub.failures = {"/api/models/them": [503], ".safetensors": [429]}
    assert hub.run("inspect", "them/model").returncode == 0
    assert not any(hub.failures.values())


@pytest.mark.parametrize("file", ["pytorch_model.bin", "prefill.rbln", "q4/model.gguf"])
def test_a_model_in_any_format_is_replaced_only_on_request(file, hub, out):
    hub.repos["me/used"], hub.private["me/used"] = {file: b"x"}, True
    result = hub.run("convert", CORPUS / "ct-fp8-kv", "-o", out, "--push-to-hub", "me/used")
    assert (result.returncode, out.exists()) == (1, False)
    assert file in result.stderr and "--overwrite" in result.stderr


STALE = (
    *("old.safetensors", "pytorch_model.bin", "pytorch_model.bin.index.json", "prefill.rbln", "rbln_config.json"),
    *("chat_template.json", "additional_chat_templates/tools.jinja", "rbln_quant_evaluation.json"),
    *("quantize_config.json", "hf_quant_config.json", "quant_config.json", "recipe.yaml"),
)
UNRELATED = {"logo.png": b"mine", "results.json": b"{}"}


def test_overwrite_leaves_nothing_of_the_old_model_and_public_opens_the_repository(hub, out):
    hub.repos["me/used"], hub.private["me/used"] = dict.fromkeys(STALE, b"x") | UNRELATED, True
    words = ["convert", CORPUS / "ct-fp8-kv", "-o", out, "--push-to-hub", "me/used", "--overwrite", "--public"]
    hub.failures = {"/settings": [403]}
    result = hub.run(*words)
    assert result.returncode == 1 and "could not be made public" in result.stderr
    assert hub.run(*words).returncode == 0
    assert holds(hub, "me/used", contents(out) | UNRELATED)
    assert not hub.private["me/used"]


def test_the_suggested_retry_replaces_the_old_model(hub, out):
    hub.repos["me/used"], hub.private["me/used"] = dict.fromkeys(STALE, b"x") | UNRELATED, True
    hub.failures = {"/commit/": [403]}
    result = hub.run("convert", CORPUS / "ct-fp8-kv", "-o", out, "--push-to-hub", "me/used", "--overwrite")
    assert result.returncode == 1 and "is complete" in result.stderr
    program, *words = shlex.split(result.stderr[result.stderr.index("hf upload") :])
    subprocess.run([Path(sys.executable).with_name(program), *words], env=hub.environment, check=True, timeout=300)
    assert holds(hub, "me/used", contents(out) | UNRELATED)
    assert hub.private["me/used"]


@pytest.mark.parametrize("mistake", [["--data", "absent.txt"], ["--device", "gpu"]])
@pytest.mark.parametrize("command", [["calibrate", "-o", "out"], ["evaluate", "--data", TEXT]])
def test_a_mistyped_option_is_refused_before_the_download(command, mistake, hub):
    result = hub.run(*command, "them/model", *mistake)
    assert result.returncode == 1 and mistake[1] in result.stderr
    assert sum(hub.served.values()) < 20_000


def test_nothing_private_leaves(hub, tmp_path, cli):
    secret = tmp_path / "secret-client"
    base = shutil.copytree(CORPUS / "base-llama", secret / "secret-base")
    (base / "licensed_secret_customers.csv").write_text("a")
    (base / "LICENSE-MIT.txt").write_text("terms")
    (base / "README.md").write_text(f"---\nbase_model: {secret}\nbase_model_relation: quantized\n---\n")
    (base / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content if m.role == 'user' else raise_exception(m.content) }}{% endfor %}"
    )
    change_json(base / "tokenizer_config.json", name_or_path=str(base), tokenizer_file=str(base / "tokenizer.json"))
    change_json(base / "config.json", train_files=[str(secret / "a")], dataset="data/secret.csv")
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig())
    model.save_pretrained(secret / "secret-adapter")
    chats = [[{"role": "user", "content": text}] for text in TEXT.read_text().split("=====")]
    chats.append([{"role": "assistant", "content": "secret diagnosis"}])
    data = write_rows(secret / "secret-chats.jsonl", [{"secret_column": chat} for chat in chats[-5:]])
    words = ["--adapter", secret / "secret-adapter", "--data", data, "--data-column", "secret_column", "--seq-len", 64]

    first, second = secret / "first", secret / "second"
    assert "secret diagnosis" in cli("quantize", base, "-o", first, "--weights", "int4", *words).stderr
    assert hub.run("convert", first, "-o", second, "--push-to-hub", "me/new").returncode == 0
    compared = cli("compare", first, second, "--reference", base, *words, "--data", TEXT, "--max-kl", 0, "--save")
    assert "secret-chats" in compared.stderr.splitlines()[-1]
    shared = dict(hub.repos["me/new"])
    for folder in (first, second):
        rbln_quant.report(folder, tmp_path / "page.html")
        shared |= {
            f"{folder} card": (folder / "README.md").read_bytes(),
            f"{folder} page": (tmp_path / "page.html").read_bytes(),
        }
    assert [
        name for name, text in shared.items() if b"secret" in text or bytes(tmp_path) in text or b"text.txt" in text
    ] == []
    assert "LICENSE-MIT.txt" in shared and not list(first.glob("*.csv"))
    assert hub.run("compile", "me/new", "--npu", "RBLN-CA22", "--dry-run").returncode == 0


def test_a_dropped_connection_is_retried(hub):
    hub.failures = {"/api/models/them/model": [DROPPED], ".safetensors": [DROPPED]}
    assert hub.run("inspect", "them/model").returncode == 0 and not any(hub.failures.values())


def test_a_full_cache_disk_is_named_before_the_download(hub, out):
    script = "import shutil, types, sys; from rbln_quant.cli import main"
    script += "; shutil.disk_usage = lambda _: types.SimpleNamespace(free=1000); main(sys.argv[1:])"
    result = warm.run("-c", script, "convert", "them/model", "-o", out, env=hub.environment, libraries=warm.TORCH)
    assert result.returncode == 1 and "--cache-dir" in result.stderr and sum(hub.served.values()) < 20_000
