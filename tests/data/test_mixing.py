"""How many tokens are used, and from which of several sources."""

import json
import random

import pytest
import transformers
from support import CORPUS, edited, read_json

import rbln_quant
from rbln_quant.data.calibration_set import default_samples, load_samples
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.formats.describe import describe
from rbln_quant.options.groups import CalibrationOptions

SOURCE = CORPUS / "base-llama"


def ids_file(path, tokens, rows):
    chance = random.Random(0)
    path.write_text("".join(json.dumps(chance.choices(tokens, k=64)) + "\n" for _ in range(rows)))
    return path


def samples(data, source=SOURCE, **options):
    return load_samples(describe(open_checkpoint(source)), CalibrationOptions(data=data, **options), "balanced")


@pytest.mark.parametrize(("rows", "expected"), [(100, [10, 10]), (3, [3, 17])])
def test_sources_share_the_budget_and_a_short_one_passes_its_rest_on(rows, expected, tmp_path):
    files = [
        ids_file(tmp_path / "low.jsonl", range(100), rows),
        ids_file(tmp_path / "high.jsonl", range(100, 200), 100),
    ]
    found = samples(files, samples=20, seq_len=64).sequences
    assert [sum(ids[-1] // 100 == kind for ids in found) for kind in (0, 1)] == expected


def test_builtin_is_a_name_and_a_source_counts_once(tmp_path):
    assert samples("builtin").sequences == samples(None).sequences == samples(["builtin", "builtin"]).sequences


def test_the_command_line_and_a_recipe(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ids_file(tmp_path / "own.jsonl", range(200), 20)
    words = ["quantize", SOURCE, "--weights", "int4", "--samples", 4, "--seq-len", 64, "--data", "own.jsonl"]
    assert "add --data builtin" in cli(*words, "-o", "alone").stderr
    assert "--data builtin" not in cli(*words, "-o", "mixed", "--data", "builtin").stderr
    manifest = read_json(tmp_path / "mixed" / "rbln_quant.json")
    assert manifest["recipe"]["data"] == ["own.jsonl", "builtin"]
    assert read_json(tmp_path / "alone" / "rbln_quant.json")["recipe"]["data"] == "own.jsonl"

    step = 'output = "run"\nweights = "int4"\nsamples = 4\nseq_len = 64\ndata = ["own.jsonl", "builtin"]'
    (tmp_path / "recipe.toml").write_text(f"source = {json.dumps(str(SOURCE))}\n[quantize]\n{step}")
    (done,) = rbln_quant.run("recipe.toml")["steps"]
    assert done["result"]["calibration"]["sha256"] == manifest["calibration"]["sha256"]


def test_every_source_is_checked_before_the_work(refused, tmp_path):
    words = ["quantize", SOURCE, "--weights", "int4", "--data", "builtin", "--data"]
    refused([*words, tmp_path / "absent.txt"], "absent.txt does not exist")
    refused([*words, ids_file(tmp_path / "own.jsonl", range(200), 9), "--samples", 1], "fewer than the 2 sources")


def test_the_default_follows_the_widest_linear_and_the_effort():
    assert [default_samples(width, "balanced") for width in (128, 1536, 14336)] == [32, 48, 128]
    assert [default_samples(14336, effort) for effort in ("fast", "best")] == [32, 512]


@pytest.mark.parametrize("takes_tools", [True, False])
def test_tool_calls_reach_the_text_whatever_the_template(takes_tools, source):
    tools = "{% if tools %}<tools>{{ tools | tojson }}{% endif %}" if takes_tools else ""
    (edited(SOURCE, source) / "chat_template.jinja").write_text(
        tools + "{% for m in messages %}<turn>{{ m.content }}{% endfor %}"
    )
    found = load_samples(describe(open_checkpoint(source)), CalibrationOptions(seq_len=4096), "best")
    text = "".join(transformers.AutoTokenizer.from_pretrained(source).batch_decode(found.sequences))
    assert found.exhausted and not found.notes and "<turn>" in text
    assert ("<tools>" in text, '{"messages":' in text) == (takes_tools, not takes_tools)
