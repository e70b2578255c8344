"""KL by kind of text, on the assistant's tokens of a chat, and on facts from far back."""

import pytest
import torch
import transformers
from built_models import TEMPLATE, WEATHER, bad_at_korean, remembering, scripted, tokenizer
from support import ATOM, REBEL, SMALL, TEXT, change_json, edited, float_logits, random_model
from tiny_models import tiny

import rbln_quant
from rbln_quant.data.recall import recall_windows
from rbln_quant.data.scoring_set import builtin_windows, scoring_windows
from rbln_quant.data.sources import locate
from rbln_quant.data.windows import UNCOUNTED, Encoder
from rbln_quant.evaluation.metrics import MetricAccumulator, RecallTally
from rbln_quant.options.data import InMemory
from rbln_quant.options.groups import HubOptions

KINDS = ["english", "korean", "code", "maths", "chats", "tools", "recall"]


def int8(source, out):
    return rbln_quant.quantize(source, out, weights="int8")["output"]


def test_one_bad_kind_fails_where_the_mean_would_pass(tmp_path):
    sound, options = scripted(tmp_path / "sound"), {"seq_len": 128, "max_kl": 0.02, "save": True}
    assert rbln_quant.evaluate(int8(sound, tmp_path / "twin"), reference=sound, **options)["passed"]
    result = rbln_quant.evaluate(int8(bad_at_korean(tmp_path / "bad"), tmp_path / "out"), reference=sound, **options)
    assert list(result["by_kind"]) == KINDS and all(each["kl_interval"] for each in result["by_kind"].values())
    assert result["kl"] < 0.02 and not result["passed"] and "on korean" in result["failures"][0]
    assert any("KL on korean" in line and "--data builtin --data FILE" in line for line in result["advice"])
    assert result["passages"][0]["candidate"][0]["text"] != result["passages"][0]["reference"][0]["text"]
    assert "on korean" in rbln_quant.report(tmp_path / "out", tmp_path / "r.html")["verdict"]


def test_a_model_that_forgets_far_facts_fails_on_recall(tmp_path):
    sound, options = remembering(tmp_path / "sound", None), {"seq_len": 512, "samples": 8, "max_kl": 0.3}
    assert rbln_quant.evaluate(int8(sound, tmp_path / "twin"), reference=sound, **options)["passed"]
    result = rbln_quant.evaluate(
        int8(remembering(tmp_path / "short", 200), tmp_path / "out"), reference=sound, **options
    )
    assert [kind for kind, each in result["by_kind"].items() if each["kl"] > 0.3] == ["recall"]
    assert "on recall" in result["failures"][0]
    assert not result["passed"] and result["recall"]["length"] == 512


@pytest.mark.parametrize("length", [64, 100, 512, 3000, 70_000])
def test_recall_windows_have_any_length(length):
    loaded = tokenizer()
    samples = recall_windows(Encoder(loaded, "built-in"), length=length, count=2)
    for ids, targets in zip(samples.sequences, samples.targets, strict=True):
        asked = loaded.decode([token for token in targets if token != UNCOUNTED]).split()
        assert len(ids) == length and asked and set(targets[: length // 2]) == {UNCOUNTED}
        assert all(f"code is {code}." in loaded.decode(ids[: length // 2]) for code in asked)


def test_a_fact_is_recalled_only_whole():
    tally, targets = (
        RecallTally(MetricAccumulator(["weights"])),
        torch.tensor([[-1, 5, 6, -1, 7, 8, -1], [-1, -1, 9, -1, 1, 2, -1]]),
    )
    tally.add({"right": torch.tensor([1.0, 1, 1, 0, 1, 0, 0]), "reference_right": torch.ones(7)}, targets)
    assert tally.measures() == {"facts": 4, "length": 7, "recalled": 0.5, "reference_recalled": 1}


def test_recall_shows_what_the_cache_costs_past_the_built_in_texts_length(source, out, cli):
    rbln_quant.quantize(random_model(source, "llama"), out, weights="int8", kv_cache="fp8", **SMALL)
    result = cli("evaluate", out, "--reference", source, "--seq-len", 2048, "--samples", 1, "--max-kl", 1e-9)
    assert "across 2048 tokens" in result.stdout and "the KV cache adds KL 0.0" in result.stdout
    assert "With --kv-cache fp16" in result.stdout


# The second is like GPT-OSS's, which rejects a tool's result without its call.
STRICT = (
    "{% for m in messages %}"
    "{{ raise_exception('no call') if m.role == 'tool' and not loop.previtem.tool_calls }}{% endfor %}"
)


@pytest.mark.parametrize("guard", ["", STRICT])
def test_chats_are_scored_on_the_tokens_that_transformers_marks_as_the_assistants(guard, source, out):
    marked = (
        "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
        "{{ m.tool_calls | tojson if m.tool_calls }}</s>{% endgeneration %}"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    change_json(random_model(source, "llama") / "tokenizer_config.json", chat_template=guard + marked)
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Seoul"}}}
    turns = [("system", "Be brief."), ("user", "Weather?"), ("assistant", ""), ("tool", "Rain"), ("assistant", "Wet.")]
    chat = [{"role": role, "content": text} for role, text in turns]
    chat[2]["tool_calls"] = [call]
    result = rbln_quant.evaluate(int8(source, out), reference=source, data=[{"messages": chat, "tools": WEATHER}])

    loaded = transformers.AutoTokenizer.from_pretrained(source)
    encoded = loaded.apply_chat_template(chat, return_assistant_tokens_mask=True, return_tensors="pt")
    theirs, ours = (float_logits(each, encoded["input_ids"])[0, :-1].log_softmax(-1) for each in (source, out))
    kls = (theirs.exp() * (theirs - ours)).sum(-1)[encoded["assistant_masks"][0, 1:].bool()]
    assert abs(result["tokens"] - len(kls)) <= bool(guard)
    assert result["kl"] == pytest.approx(float(kls.mean()), rel=0.05 if guard else 0.01)
    assert result["passages"][0]["kl"] == pytest.approx(float(kls.max()), rel=0.01)


def test_advice_names_the_layer_that_costs_most_and_following_it_helps(source, tmp_path):
    def outliers(stored):
        stored["model.layers.2.mlp.down_proj.weight"][:, 0] = 3
        stored["model.layers.2.mlp.up_proj.weight"][0] = 0

    sizes = {"num_hidden_layers": 4, "head_dim": 64}
    edited(random_model(tmp_path / "plain", "llama", **sizes), source, outliers)
    job, scoring = {"weights": "int8", "layout": "vllm", "npu": REBEL}, {"reference": source, "data": TEXT, **SMALL}
    rbln_quant.quantize(source, tmp_path / "a", **job)
    failed = rbln_quant.evaluate(tmp_path / "a", max_kl=1e-9, **scoring)
    advice = " ".join(failed["advice"])
    assert "in float with --keep-float 'model.layers.2.*'" in advice and "--effort balanced" in advice
    rbln_quant.quantize(source, tmp_path / "b", keep_float="model.layers.2.*", **job)
    assert rbln_quant.evaluate(tmp_path / "b", **scoring)["kl"] < 0.5 * failed["kl"]

    rbln_quant.quantize(source, tmp_path / "c", weights="int4", effort="fast", npu=ATOM)
    advice = " ".join(rbln_quant.evaluate(tmp_path / "c", max_kl=1e-9, **scoring)["advice"])
    assert f"--weights int8. It needs 1 of {ATOM}" in advice and "On REBEL, use --layout vllm" in advice


def test_a_template_changes_only_the_kinds_that_are_chats(source):
    plain = rbln_quant.evaluate(random_model(source, "llama"), **SMALL)["by_kind"]
    change_json(source / "tokenizer_config.json", chat_template=TEMPLATE)
    templated = rbln_quant.evaluate(source, **SMALL)["by_kind"]
    assert (
        {"chats", "tools"} <= {kind for kind in KINDS if plain[kind] != templated[kind]} <= {"chats", "tools", "maths"}
    )


def test_an_answer_after_a_long_question_counts_in_large_data_too(monkeypatch):
    chat = [{"role": "user", "content": "Why? " * 2000}, {"role": "assistant", "content": "Because."}]
    found = []
    for small in (10**9, 10):
        monkeypatch.setattr("rbln_quant.data.scoring_set.SMALL", small)
        found.append(scoring_windows(locate(InMemory([chat], 1), None, HubOptions()), tokenizer(), length=64, count=2))
    assert found[0].targets == found[1].targets != []


def test_each_kind_has_two_windows_at_any_length():
    kinds = builtin_windows(tokenizer(), length=131072, count=1, source=None, with_recall=False)
    assert len(kinds) == 6 and all(samples.count >= 2 for samples in kinds)


def test_a_window_beyond_a_table_of_positions_is_refused():
    with pytest.raises(rbln_quant.RblnQuantError, match="positions: lower it"):
        rbln_quant.evaluate(tiny("opt")[0], seq_len=10_000)
