"""A newcomer's path, command by command as the README, the walkthrough and `make demo` give it."""

import html
import json
import os
import re
import subprocess
import threading
from pathlib import Path

import pytest
from hub_stand_in import Hub
from manual import README, WALKTHROUGH, blocks, commands, furnished, run
from support import ROOT, process

LARGE = "meta-llama/Llama-3.1-70B-Instruct"
LARGE_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
BETTER = r"int8 is better than int4 in KL, by (\S+) \(95% interval (\S+) to (\S+)\)"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(furnished(tmp_path))


def commands_of(page):
    return [words for _, block in blocks(page) for words in commands(block)]


def follow(cli, lines):
    """What each command printed, by its name; the last, if it comes twice."""
    return {words[1]: run(cli, *words).stdout for words in lines}


def text_of(file):
    page = re.sub(r"<(style|script).*?</\1>|<[^>]+>", " ", Path(file).read_text("utf-8"), flags=re.DOTALL)
    return " ".join(html.unescape(page).split())


def check_report(compared):
    printed, reported = re.search(BETTER, compared), re.search(BETTER, text_of("report.html"))
    assert printed.groups() == reported.groups()
    difference, low, high = map(float, reported.groups())
    assert 0 < low < difference < high


def test_the_readme_plans_a_70b_model_without_its_weights(tmp_path):
    ((_, *words),) = [words for words in commands_of(README) if LARGE in words]
    weights = dict.fromkeys(["model.safetensors.index.json", "model-00001-of-00030.safetensors"], b"140 GB")
    with Hub() as hub:
        hub.repos[LARGE] = {"config.json": json.dumps(LARGE_CONFIG).encode(), **weights}
        settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "NO_PROXY": "127.0.0.1"}
        settings |= {"HF_TOKEN": "hf_stand_in", "HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        result = process(*words, env=os.environ | settings)
        hub.shutdown()
    assert result.returncode == 0, result.stderr
    assert hub.served.keys() == {"config.json"}

    rows = re.findall(r"^([* ]) (\w+) +fp16 +fp16 +(\d+) ", result.stdout, re.M)
    devices = {weights: int(count) for _, weights, count in rows}
    assert (devices["int4"], devices["int8"]) == (4, 8)
    assert [weights for mark, weights, _ in rows if mark == "*"] == ["int4"]
    assert not re.search(r"^[* ] .*fp8.* (yes|no) ", result.stdout, re.M)


def test_the_readme_leads_to_a_report_on_two_candidates(cli):
    printed = follow(cli, [words for words in commands_of(README) if LARGE not in words])
    check_report(printed["compare"])


def test_the_walkthrough_leads_from_plan_to_the_compiler(cli):
    printed = follow(cli, commands_of(WALKTHROUGH))
    assert list(printed) == ["plan", "quantize", "compare", "generate", "report", "compile"]
    assert "Recommended: Use int8 weights on 1 device" in printed["plan"]
    check_report(printed["compare"])
    assert not Path("compiled").exists()


def test_the_demo_needs_no_text_of_its_own(cli):
    words = ["make", "--dry-run", "--no-print-directory", "--assume-old=.venv/installed", "demo"]
    lines = commands(subprocess.check_output(words, cwd=ROOT, text=True))
    follow(cli, [[Path(program).name, *words] for program, *words in lines])
    page = text_of("out/demo.html")
    assert re.search(r"KL \S+ \(95% interval", page) and "tokens of the built-in" in page
