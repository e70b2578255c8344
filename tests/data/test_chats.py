"""Chats as trainers keep them, against transformers' own rendering of the plain messages."""

import csv
import json

import pyarrow.parquet
import pytest
import transformers
from support import CORPUS, TEXT, edited

from rbln_quant.data.calibration_set import load_samples
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.formats.describe import describe
from rbln_quant.options.groups import CalibrationOptions

TEMPLATE = """{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}
{% if m.role not in ['system', 'user', 'assistant', 'tool'] %}{{ raise_exception('unknown role') }}{% endif %}
[{{ m.role }}{% if 'name' in m %} {{ m.name }}{% endif %}]{{ m.content }}
{% if 'tool_calls' in m %}{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}
{% endfor %}{% endif %}{% endfor %}"""
WORDS = TEXT.read_text().split()
TURNS = [[" ".join(WORDS[start : start + 6]) for start in range(at, at + 30, 6)] for at in range(0, 240, 30)]
ROLES = ["system", "user", "assistant", "user", "assistant"]


def said(turns, roles=ROLES, keys=("role", "content")):
    return [dict(zip(keys, turn, strict=True)) for turn in zip(roles, turns, strict=True)]


def shared(turns, roles):
    return said(turns, roles, ("from", "value"))


def parts(text):
    return [{"type": "text", "text": text[:5]}, {"type": "text", "text": text[5:]}]


FORMS = {
    "sharegpt": lambda t: {"conversations": shared(t, ["system", "human", "gpt", "human", "gpt"])},
    "sharegpt with system": lambda t: {"system": t[0], "conversations": shared(t[1:], ["human", "gpt"] * 2)},
    "alpaca": lambda t: {"system": t[0], "history": [t[1:3]], "instruction": t[3], "input": "", "output": t[4]},
    "prompt": lambda t: {"prompt": said(t)[:4], "completion": said(t)[4:]},
    "parts": lambda t: {"messages": said(map(parts, t))},
    "developer": lambda t: {"messages": said(t, ["developer", *ROLES[1:]])},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat") / "model"
    edited("fbgemm-fp8", folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def written(rows, path):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        cells = [[cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in rows]
        with path.open("w") as file:
            csv.writer(file).writerows([list(rows[0]), *cells])
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def assert_tokens(model, path, chats, tools=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    expected = [tokenizer.apply_chat_template(chat, tools=tools, return_dict=False) for chat in chats]
    samples = load_samples(describe(open_checkpoint(model)), CalibrationOptions(data=path, seq_len=2048), "balanced")
    assert [[token for token in ids if token != tokenizer.bos_token_id] for ids in samples.sequences] == expected
    assert samples.exhausted
    return samples


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".csv"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_tokens_of_the_plain_messages(form, suffix, model, tmp_path):
    assert_tokens(model, written(list(map(FORMS[form], TURNS)), tmp_path / f"a{suffix}"), map(said, TURNS))


def test_pairs_of_strings(model, tmp_path):
    chats = [said([f"{t[0]}\n{t[1]}", t[2]], ROLES[1:3]) for t in TURNS]
    alpaca = [{"instruction": t[0], "input": t[1], "output": t[2]} for t in TURNS]
    assert_tokens(model, written(alpaca, tmp_path / "a.jsonl"), chats)
    prompts = [{"prompt": f"{t[0]}\n{t[1]}", "completion": t[2]} for t in TURNS]
    assert_tokens(model, written(prompts, tmp_path / "a.jsonl"), chats)


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_tool_calls(suffix, model, tmp_path):
    tools = [{"type": "function", "function": {"name": "weather", "description": "Looks outside."}}]
    call = {"name": "weather", "arguments": {"city": "서울"}}
    spelled = call | {"arguments": json.dumps(call["arguments"])}
    question, result = {"role": "user", "name": "Kim", "content": "Rain?"}, {"role": "tool", "content": "dry"}
    chat = [question, {"role": "assistant", "content": "", "tool_calls": [{"function": call}]}, result]
    for asking, answer in [
        ({"content": None, "tool_calls": [{"id": "1", "type": "function", "function": spelled}]}, result),
        ({"tool_calls": [{"function": spelled}]}, result),
        ({"content": None, "function_call": spelled}, result | {"role": "function"}),
    ]:
        row = {"messages": [question, {"role": "assistant"} | asking, answer]}
        assert_tokens(model, written([row | {"tools": tools}], tmp_path / f"a{suffix}"), [chat], tools)
    del question["name"]
    turns = shared(["Rain?", json.dumps(call), "dry"], ["human", "function_call", "observation"])
    row = {"conversations": turns, "tools": json.dumps(tools)}
    assert_tokens(model, written([row], tmp_path / f"a{suffix}"), [chat], tools)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [(said(["Once"], ["narrator"]), "unknown role"), (said([[{"type": "image_url"}]], ["user"]), "image_url")],
)
def test_a_few_unusable_chats_are_counted_and_many_are_refused(bad, cause, model, tmp_path, cli, refused):
    good = list(map(said, TURNS[:7]))
    path = written([{"messages": chat} for chat in [*good, bad]], tmp_path / "a.jsonl")
    (note,) = assert_tokens(model, path, good).notes
    assert all(phrase in note.text for phrase in ("1 of 8", "line 8", cause))
    result = cli("evaluate", model, "--data", path, "--seq-len", 32, "--samples", 1, "--json")
    assert note.text in json.loads(result.stdout)["notes"]
    written([{"messages": chat} for chat in [good[0], bad, bad]], path)
    refused(["calibrate", model, "--data", path], "2 of 3", "a.jsonl, line 2", cause)


def test_text_is_read_before_other_columns_and_evaluate_can_name_one(tmp_path, cli):
    rows = [{"text": " ".join(t), "instruction": t[0], "output": t[1]} for t in TURNS]
    both = written(rows, tmp_path / "both.jsonl")
    other = written([{"body": row["text"]} for row in rows], tmp_path / "other.jsonl")
    model, small = CORPUS / "fbgemm-fp8", ["--seq-len", 32, "--samples", 2]
    scores = [
        json.loads(cli("evaluate", model, *small, "--json", "--data", *data).stdout)["perplexity"]
        for data in ([both], [other, "--data-column", "body"])
    ]
    assert scores[0] == scores[1]
