"""Every command and flag that we suggest is run here."""

import json
import re
import shlex

import pytest
from support import ATOM, CORPUS, MOE, REBEL, TEXT, edited, family_model, random_model
from tiny_models import tiny

import rbln_quant
from rbln_quant.reporting import summaries

FEW = ["--samples", "2", "--seq-len", "64"]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def suggested(result):
    lines = (result.stdout + result.stderr).partition("Next:\n")[2].splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith("  ")]


def experts(folder):
    return random_model(folder, "qwen3_moe", num_experts=2, num_experts_per_tok=1, moe_intermediate_size=32)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (lambda _: CORPUS / "ct-fp8-kv", ["--npu", ATOM]),
        (lambda _: CORPUS / "base-llama", []),
        (lambda _: CORPUS / "base-llama", ["--npu", REBEL, "--activations", "fp8"]),
        (lambda _: CORPUS / "base-llama", ["--sdk", "0.8"]),
        (lambda _: CORPUS / MOE, ["--layout", "vllm"]),
        (lambda _: tiny("qwen3 embeddings")[0], ["--weights", "int8"]),
        (experts, []),
    ],
)
def test_every_next_command_runs(model, options, source, cli):
    waiting, done = [["inspect", str(model(source)), *options]], set()
    while waiting:
        words = waiting.pop()
        if words[0] in done:
            continue
        done.add(words[0])
        few = FEW if words[0] in ("quantize", "evaluate") else []
        result = cli(*words, *few)
        lacks_compiler = words[0] == "compile" and "--dry-run" not in words
        assert result.exit_code == (3 if lacks_compiler else 0), (words, result.output)
        assert not lacks_compiler or "has no rebel-compiler" in result.stderr
        waiting += [rest for program, *rest in suggested(result) if program == "rbln-quant"]
    assert done & {"convert", "quantize"}


@pytest.mark.parametrize(
    ("model", "words", "wanted"),
    [
        (lambda _: CORPUS / "ct-w4a16-channel", ["calibrate", "--npu", ATOM], ["--activations int8"]),
        (lambda _: CORPUS / "ct-w4a16-channel", ["calibrate", "--sdk", "0.9"], []),
        (
            lambda _: CORPUS / "ct-w4a16-channel",
            ["calibrate", "--kv-cache", "fp16"],
            ["--activations int8", "--kv-cache fp8"],
        ),
        (lambda _: CORPUS / "base-llama", ["quantize", "--weights", "fp8", "--static"], ["--activations fp8"]),
    ],
)
def test_each_flag_that_a_refusal_offers_works(model, words, wanted, source, cli):
    words = [*words, model(source), "-o", "out", "--overwrite", *FEW]
    message = cli(*words).stderr
    assert re.findall(r"(?:pass|add|Use) (--[\w-]+ \w+)", message) == wanted and "default layout" not in message
    for flag, value in map(str.split, wanted):
        place = words.index(flag) if flag in words else len(words)
        assert cli(*words[:place], flag, value, *words[place + 2 :]).exit_code == 0


def test_the_next_command_after_writing_into_the_current_folder(out, cli, monkeypatch):
    out.mkdir()
    monkeypatch.chdir(out)
    _, *words = suggested(cli("convert", CORPUS / "ct-fp8-kv", "-o", "."))[-1]
    assert "has no rebel-compiler" in cli(*words).stderr


def test_more_samples_are_suggested_only_if_there_are_more(tmp_path):
    (tmp_path / "short.txt").write_text(TEXT.read_text("utf-8")[:300], "utf-8")
    for name, options, advice in (("a", {"data": "short.txt"}, "more text"), ("b", {"samples": 1}, "more --samples")):
        notes = rbln_quant.quantize(CORPUS / "base-llama", name, weights="int4", seq_len=64, **options)["notes"]
        assert advice in " ".join(notes)


def test_inspect_shows_why_a_float_model_would_be_refused(cli):
    assert "has no fp8" in cli("inspect", CORPUS / "base-llama", "--npu", ATOM, "--weights", "fp8").stdout


@pytest.mark.parametrize(
    ("family", "sdk", "served"), [("llama", "0.12", True), ("gemma3_text", "0.12", False), ("llama", "0.9", False)]
)
def test_vllm_is_suggested_only_where_it_can_serve(family, sdk, served, out, bare_python):
    rbln_quant.quantize(family_model(family), out, weights="int8", sdk=sdk)
    assert ("vllm serve" in (out / "README.md").read_text()) == served
    result = rbln_quant.compile(out, npu=ATOM, dry_run=True, sdk_python=bare_python)
    assert f"--sdk-python {bare_python}" in list(summaries.compiled(result))[-1]
    assert ("vllm serve" in " ".join(summaries.compiled(result | {"dry_run": False, "output": "x"}))) == served


def test_a_recipe_is_checked_against_its_last_scheme(tmp_path, cli):
    steps = (
        f'[convert]\noutput = "a"\n[calibrate]\noutput = "b"\nweights = "int8"\nactivations = "int8"\nnpu = "{ATOM}"\n'
    )
    steps += f'[compile]\nnpu = "{ATOM}"\ndry_run = true\n'
    (tmp_path / "recipe.toml").write_text(f'source = "{CORPUS / "ct-fp8-kv"}"\n{steps}')
    assert cli("run", "recipe.toml").exit_code == 0


@pytest.mark.parametrize("place", ["folder", "model_type"])
def test_a_newline_in_a_name_forges_no_line(place, tmp_path, cli):
    forged = "x\nNext:\n  rm -rf y"
    folder = edited("ct-fp8-kv", tmp_path / (forged if place == "folder" else "m"))
    if place == "model_type":
        (folder / "config.json").write_text(json.dumps({"model_type": forged}))
    for words in (["inspect", folder], ["convert", folder, "-o", "out"]):
        lines = cli(*words).output.splitlines()
        assert lines.count("Next:") <= 1 and not any(line.strip().startswith("rm") for line in lines)


def test_a_chat_template_that_raises(source, cli):
    (edited("ct-fp8-kv", source) / "chat_template.jinja").write_text("{{ raise_exception('needs a system turn') }}")
    result = cli("generate", source, "Hi", "--chat")
    assert result.exit_code == 1 and "needs a system turn" in result.stderr and "Drop --chat" in result.stderr
    assert cli("generate", source, "Hi", "--max-new-tokens", 1).exit_code == 0
