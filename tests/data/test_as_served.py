"""A model sees what it will see in service."""

import json
import shutil

import pytest
import torch
import transformers
from support import (
    ATOM,
    CORPUS,
    TEXT,
    change_json,
    float_logits,
    random_model,
    read_json,
    relative,
    token_ids,
    with_bos,
    write_rows,
)
from tiny_vision import tiny_vision

import rbln_quant
from rbln_quant.runtime.runner import Runner

BOS = 256
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}<extra_1>{% endfor %}"
THINKING = "{% if enable_thinking is false %}quickly {% endif %}"


@pytest.fixture
def model(source):
    return shutil.copytree(CORPUS / "base-llama", source)


@pytest.fixture
def sequences(monkeypatch):
    """Those that reach the model."""
    seen, embed = [], Runner.embed

    def watched(runner, batches, *args):
        seen.extend(row for inputs in batches for row in inputs["input_ids"].tolist())
        return embed(runner, batches, *args)

    monkeypatch.setattr(Runner, "embed", watched)
    return seen


@pytest.mark.parametrize(
    ("adds", "template", "opens"),
    [
        (True, None, True),
        (True, "{{ bos_token }}" + TURNS, True),
        (False, "{{ bos_token }}" + TURNS, True),
        (False, TURNS, False),
    ],
)
def test_every_sequence_opens_with_one_bos(adds, template, opens, model, out, sequences, cli):
    if adds:
        with_bos(model)
    if template:
        (model / "chat_template.jinja").write_text(template)
    assert cli("quantize", model, "-o", out, "--weights", "int4", "--samples", 8, "--seq-len", 64).exit_code == 0
    assert cli("evaluate", out, "--seq-len", 64).exit_code == 0
    assert len(sequences) >= 24 and all((row[0] == BOS, row.count(BOS)) == (opens, opens) for row in sequences)
    assert rbln_quant.generate(out, "abc", max_new_tokens=1)["prompt_tokens"] == 3 + opens


def test_perplexity_is_that_of_windows_that_open_with_the_bos(model, cli):
    ids = transformers.AutoTokenizer.from_pretrained(model)(TEXT.read_text()).input_ids
    windows = torch.tensor([[BOS, *ids[start : start + 511]] for start in range(0, len(ids) - 510, 511)])
    with torch.no_grad():
        loss = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")(windows, labels=windows).loss
    result = cli("evaluate", with_bos(model), "--data", TEXT, "--samples", 1000, "--json")
    assert json.loads(result.stdout)["perplexity"] == pytest.approx(float(loss.exp()), rel=1e-4)


def test_a_chat_is_scored_by_itself_with_its_rows_settings(model, tmp_path, sequences, cli):
    (model / "chat_template.jinja").write_text(THINKING + TURNS)
    chats = [[{"role": "user", "content": "Hi" * n}, {"role": "assistant", "content": "Hello"}] for n in (1, 2, 3)]
    settings = [{}, {"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}]
    rows = write_rows(tmp_path / "chats.jsonl", [{"messages": c} | s for c, s in zip(chats, settings, strict=True)])
    assert cli("evaluate", model, "--data", rows).exit_code == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    assert sequences == [
        tokenizer.apply_chat_template(chat, enable_thinking=not n)["input_ids"] for n, chat in enumerate(chats)
    ]


def test_an_output_ends_its_turns(model, out):
    (model / "chat_template.jinja").write_text(TURNS)
    change_json(model / "tokenizer_config.json", eos_token="<extra_0>")
    change_json(model / "generation_config.json", top_k=7, do_sample=True)
    rbln_quant.quantize(model, out, weights="int8")
    settings = transformers.GenerationConfig.from_pretrained(out)
    assert (settings.eos_token_id, settings.top_k) == ([257, 260, 261], 7)


def test_yarn_gives_its_context(source, out, cli):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 1e4}
    random_model(source, "qwen3", max_position_embeddings=512, rope_parameters=rope)
    rbln_quant.quantize(source, out, weights="int8")
    assert cli("generate", out, "a" * 707, "--max-new-tokens", 2).exit_code == 0
    assert "only 2048 positions" in cli("generate", out, "a" * 2048).stderr
    result = rbln_quant.compile(out, npu=ATOM, dry_run=True)
    assert result["options"]["max_seq_len"] == 2048 and result["logit_error"] < 1e-3


@pytest.mark.parametrize("factor", [4.0, 16.0])
def test_longrope_is_compiled_where_the_vendors_graph_is_right(factor, source, out, refused):
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 512, "rope_theta": 1e4, "factor": factor}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    random_model(source, "llama", max_position_embeddings=2048, rope_parameters=rope)
    refused(["compile", source, "--npu", ATOM], "another model")
    rbln_quant.quantize(source, out, weights="int8")
    assert relative(float_logits(out, token_ids()), float_logits(source, token_ids())) < 0.04
    result = rbln_quant.compile(out, npu=ATOM, dry_run=True)
    assert result["options"]["max_seq_len"] == 512 and result["logit_error"] < 1e-3


def test_a_float_gemma_4_gets_the_correction_too():
    result = rbln_quant.compile(tiny_vision("gemma4"), npu=ATOM, max_seq_len=512, dry_run=True)
    assert result["logit_error"] < 1e-3 and "with an image" in result["checked"][-1]


@pytest.mark.parametrize(
    ("file", "text"),
    [("README.md", "---\npipeline_tag: sentence-similarity\n---\n"), ("config_sentence_transformers.json", "{}")],
)
def test_whatever_yields_embeddings_keeps_its_basis(file, text, model, out, tmp_path):
    (model / file).write_text(text)
    rbln_quant.quantize(model, tmp_path / "first", weights="int8")
    (tmp_path / "first" / file).unlink()  # the manifest still says so
    rbln_quant.quantize(tmp_path / "first", out, weights="int4", samples=4, seq_len=64)
    assert rbln_quant.evaluate(out, reference=model, seq_len=64)["cosine"] > 0.95


@pytest.mark.parametrize("name", ["quark-fp8-kv", "modelopt-fp8-kv-clamped-qwen3"])
def test_scales_that_do_not_fit_lead_to_calibrate(name, out, cli):
    assert "rbln-quant calibrate" in cli("inspect", CORPUS / name).stdout.split("Next:")[1]
    (line,) = cli("convert", CORPUS / name, "-o", out).stdout.split("Next:\n")[1].splitlines()
    assert line.split()[1] == "calibrate" and "rbln-quant calibrate MODEL" in (out / "README.md").read_text()
    assert "rbln-quant compile" in cli(*line.split()[1:], "--samples", 2, "--seq-len", 64).stdout.split("Next:")[1]


def test_turns_end_although_the_template_also_names_the_plain_end(source, out):
    tokenizer = transformers.AutoTokenizer.from_pretrained(random_model(source, "llama", vocab_size=320))
    tokenizer.add_tokens(["<|end|>"], special_tokens=True)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}{{ '>' if add_generation_prompt else eos_token }}"
    )
    tokenizer.save_pretrained(source)
    rbln_quant.quantize(source, out, weights="int8")
    assert tokenizer.convert_tokens_to_ids("<|end|>") in read_json(out / "generation_config.json")["eos_token_id"]
