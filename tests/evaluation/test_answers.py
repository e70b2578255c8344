"""Models that are built to answer badly fail the gate that matches, and their sound twins pass."""

import importlib.util
import json

import pytest
import torch
import transformers
from built_models import TEMPLATE, WEATHER, scripted, task_file
from support import SMALL, TEXT, change_json, random_model, read_json, write_rows

import rbln_quant
from rbln_quant import RblnQuantError
from rbln_quant.evaluation.answers import Reply
from rbln_quant.evaluation.tool_calls import tool_calls

needs_harness = pytest.mark.skipif(not importlib.util.find_spec("lm_eval"), reason="needs lm-evaluation-harness")
CHATS = [
    {"messages": [{"role": "user", "content": f"Secret question {n}"}], "tools": WEATHER[: n % 2]} for n in range(12)
]
ASKED = {"answers": 12, "max_new_tokens": 24, "data": CHATS, **SMALL}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return scripted(tmp_path_factory.mktemp("built") / "sound")


def twin(sound, tmp_path, **changes):
    folder = tmp_path / "twin"
    rbln_quant.quantize(scripted(tmp_path / "float", **changes), folder, weights="int8")
    return folder


def test_no_worse_does_not_judge_the_model_to_beat(sound, tmp_path):
    rbln_quant.quantize(sound, tmp_path / "new", weights="int8")
    old = twin(sound, tmp_path, fault=(" friend", " there"))
    asked = ASKED | {"samples": 32, "data": [CHATS, "builtin"]}
    new, baseline = rbln_quant.compare([tmp_path / "new", old], reference=sound, no_worse=True, **asked)["candidates"]
    assert baseline["passed"] and baseline["answers"]["looped"] > 0 == new["answers"]["looped"]


@pytest.mark.parametrize("template", [TEMPLATE.replace("'<call>'", "'[assistant]'"), "{{ raise_exception('broken') }}"])
def test_a_template_that_asks_otherwise_fails(template, sound, tmp_path):
    (twin(sound, tmp_path) / "chat_template.jinja").write_text(template)
    result = rbln_quant.evaluate(tmp_path / "twin", reference=sound, max_answer_drop=0, **ASKED)
    assert result["failures"] == ["its chat template does not write chats as the reference's does"]
    assert rbln_quant.evaluate(tmp_path / "twin", reference=sound, max_kl=1, data=TEXT, **SMALL)["passed"]


@pytest.mark.parametrize("option", [{"tools": WEATHER}, {"system": "Secret"}])
def test_answers_to_the_users_tools_or_system_message_are_not_saved(option, sound, tmp_path):
    folder = twin(sound, tmp_path)
    result = rbln_quant.evaluate(folder, reference=sound, answers=1, max_new_tokens=8, save=True, **option, **SMALL)
    assert len(result["answers"]["examples"]) == 1
    assert read_json(folder / "rbln_quant_evaluation.json")["answers"]["examples"] == []


@needs_harness
def test_a_thought_that_never_closes_is_no_answer(sound, tmp_path):
    folder = twin(sound, tmp_path, early=("<think>", "42"), endless=("\n\nBye", "\n\nBye"))
    result = rbln_quant.evaluate(folder, reference=sound, tasks=task_file(tmp_path), chat=True, thinking=True, **SMALL)
    assert (result["tasks"]["sums"]["accuracy"], result["tasks"]["sums"]["reference_accuracy"]) == (0, 1)
    asked = {"tasks": task_file(tmp_path), "chat": True, "thinking": True, "max_new_tokens": 2, **SMALL}
    (failure,) = rbln_quant.evaluate(folder, reference=sound, max_task_drop=0, max_kl=100, **asked)["failures"]
    assert "raise --max-new-tokens" in failure


def test_calls_on_lines_of_their_own():
    text = 'weather\n{"city": "Seoul"}\nweather\n{"city": "Busan"}\n\nI will check.'
    assert tool_calls(text, ["weather"]) == [("weather", {"city": "Seoul"}), ("weather", {"city": "Busan"})]


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "weather", "arguments": {"city": "Seoul"}}}]',
        '<tool_call>{{"name": "weather", "arguments": {"city": "Seoul"}}}</tool_call>',
        '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Seoul"}}',
        'I would use weather with {"city": "Seoul"}',
    ],
)
def test_a_call_that_a_server_would_not_parse_is_none(text):
    assert tool_calls(text, ["weather"]) == []


def test_opposite_switches_are_refused(sound, cli):
    assert "given twice" in cli("generate", sound, "Hi", "--chat", "--thinking", "--no-thinking").stderr


def test_a_sound_twin_passes(sound, tmp_path):
    result = rbln_quant.evaluate(twin(sound, tmp_path), reference=sound, max_answer_drop=0, **ASKED)
    answers = result["answers"]
    assert result["passed"] and not result["advice"]
    assert (answers["finished"], answers["reference_finished"], answers["looped"], answers["identical"]) == (1, 1, 0, 1)
    assert (answers["tool_prompts"], answers["tool_calls_parsed"], answers["tool_calls_matched"]) == (6, 1, 1)
    assert answers["length"] == 3.5 and answers["first_difference"] is None


@pytest.mark.parametrize(
    ("change", "expected", "phrase"),
    [
        ((" friend", " there"), {"finished": 0.5, "looped": 0.5, "first_difference": 3}, "50% of its answers loop"),
        (('"Seoul"', "}]"), {"tool_calls_parsed": 0, "reference_tool_calls_parsed": 1}, "a call that parses"),
        (('"arguments": {"city": ', '"Busan"'), {"tool_calls_parsed": 1, "tool_calls_matched": 0}, "its tool calls"),
        (("[assistant]", "</s>"), {"finished": 1, "length": 2}, "answers have 2 tokens"),
    ],
)
def test_a_faulty_one_fails_any_gate(change, expected, phrase, sound, tmp_path):
    folder = twin(sound, tmp_path, fault=change, closing=("}]", "</s>"), city=('"Busan"', "}}"))
    result = rbln_quant.evaluate(folder, reference=sound, max_kl=100, **ASKED)
    assert {key: result["answers"][key] for key in expected} == expected
    assert not result["passed"] and phrase in " ".join(result["failures"])
    assert rbln_quant.evaluate(folder, reference=sound, max_answer_drop=400, **ASKED)["passed"]

    ungated = rbln_quant.evaluate(folder, reference=sound, save=True, **ASKED)
    assert ungated["passed"] and phrase in " ".join(rbln_quant.report(folder, tmp_path / "r.html")["warnings"])


@pytest.mark.parametrize("share_text", [False, True])
def test_own_text_is_saved_and_shown_only_if_asked_for(share_text, sound, tmp_path, cli):
    folder, data = twin(sound, tmp_path, fault=("n", "x")), write_rows(tmp_path / "own.jsonl", CHATS)
    words = ["--reference", sound, "--data", data, "--answers", 4, "--max-new-tokens", 8, "--seq-len", 256, "--save"]
    printed = cli("evaluate", folder, *words, *["--share-text"][:share_text])
    result = json.loads(
        cli("compare", folder, tmp_path / "float", *words, *["--share-text"][:share_text], "--json").stdout
    )
    own = result["candidates"][0]
    assert "Secret" in own["passages"][0]["context"] and "Secret" in own["answers"]["examples"][0]["prompt"]
    assert own["passages"][0]["candidate"][0]["text"] == "x"

    (tmp_path / "c.json").write_text(json.dumps(result))
    rbln_quant.report(folder, tmp_path / "r.html", comparison=tmp_path / "c.json")
    files = [tmp_path / "r.html", *folder.glob("*[nd].json")]
    quoting = {file.name for file in [*files, folder / "README.md"] if "Secret" in file.read_text()}
    assert len(quoting) == (3 if share_text else 0) and ("Secret" in printed.stdout) == share_text


def test_batched_answers_are_transformers_own_one_by_one(source):
    random_model(source, "llama")
    change_json(source / "tokenizer_config.json", chat_template=TEMPLATE)
    change_json(source / "generation_config.json", do_sample=True, repetition_penalty=5.0)
    chats = [[{"role": "user", "content": "Why? " * n}] for n in (1, 9, 4)]
    pairs = rbln_quant.evaluate(source, data=chats, answers=3, max_new_tokens=10, system="Be brief.")["answers"]
    model, tokenizer = (
        each.from_pretrained(source) for each in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    for pair in pairs["examples"]:
        chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": pair["prompt"]}]
        ids = torch.tensor([tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]])
        expected = model.generate(ids, do_sample=False, repetition_penalty=1.0, max_new_tokens=10)[0, ids.shape[1] :]
        assert pair["candidate"] == tokenizer.decode(expected).removesuffix("</s>")
    assert len(pairs["examples"]) == 3 and pairs["reference_finished"] is None


def test_the_built_in_prompts_are_in_both_languages_and_offer_tools(sound):
    answers = rbln_quant.evaluate(sound, data=TEXT, answers=200, max_new_tokens=1, **SMALL)
    assert (answers["answers"]["prompts"], answers["answers"]["tool_prompts"]) == (96, 36)
    assert "only 96 prompts" in " ".join(answers["notes"])
    asked = [
        pair["prompt"] for pair in rbln_quant.evaluate(sound, data=TEXT, answers=4, **SMALL)["answers"]["examples"]
    ]
    assert {any("\uac00" <= letter <= "\ud7a3" for letter in prompt) for prompt in asked} == {False, True}


def test_generate_takes_the_chat_options(sound, tmp_path, cli):
    (tmp_path / "tools.json").write_text(json.dumps(WEATHER))
    assert cli("generate", sound, "Hi", "--chat", "--tools", tmp_path / "tools.json").stdout.startswith('{"name"')
    assert cli("generate", sound, "Hi", "--chat", "--thinking").stdout.startswith("Hmm.")
    assert cli("generate", sound, "Hi", "--chat", "--no-thinking").stdout.startswith("Hello")
    plain, told = (rbln_quant.generate(sound, "Hi", chat=True, system=text) for text in (None, "abc"))
    assert told["prompt_tokens"] - plain["prompt_tokens"] == len("[system]abc") + 1
    assert cli("generate", sound, "Hi", "--thinking").exit_code == 2


@pytest.mark.parametrize("option", [{"thinking": True}, {"tools": WEATHER}, {"system": "Be brief."}])
def test_a_chat_option_that_the_template_ignores_is_refused(option, source):
    change_json(random_model(source, "llama") / "tokenizer_config.json", chat_template="{{ messages[-1].content }}")
    with pytest.raises(RblnQuantError, match=f"ignores --{next(iter(option))}"):
        rbln_quant.evaluate(source, answers=2, **option)


def test_a_model_too_large_to_answer_is_refused_at_once(sound, monkeypatch):
    monkeypatch.setattr("rbln_quant.runtime.loading.process_memory", lambda: 10**6)
    with pytest.raises(RblnQuantError, match="drop --answers"):
        rbln_quant.evaluate(sound, answers=2)


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Seoul"}}\n</tool_call>',
        '<|python_tag|>{"name": "weather", "parameters": {"city": "Seoul"}}',
        '[TOOL_CALLS][{"arguments": "{\\"city\\": \\"Seoul\\"}", "name": "weather"}]',
        '[TOOL_CALLS]weather[ARGS]{"city": "Seoul"}',
        'With {city}.[TOOL_CALLS]weather[CALL_ID]a1B2c3D4e[ARGS]{"city": "Seoul"}',
        '<|channel|>analysis to=functions.weather code<|message|>{"city":"Seoul"}',
        '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Seoul"}',
        "<function=weather>\n<parameter=city>\nSeoul\n</parameter>\n</function>",
        '<invoke name="weather">\n<parameter name="city">Seoul</parameter>\n</invoke>',
    ],
)
def test_each_spelling_of_a_call_parses_until_it_is_cut_short(text):
    assert tool_calls(text, ["time", "weather"]) == [("weather", {"city": "Seoul"})]
    assert tool_calls(text, ["time"]) == []
    closing = max(text.rfind("}"), text.rfind("</function>"), text.rfind("</invoke>"))
    assert not any(tool_calls(text[:length], ["weather"]) for length in range(closing + 1))


def test_only_repetition_is_a_loop():
    prose = list(TEXT.read_bytes())
    assert not any(Reply(prose[start : start + 128], False, []).loops for start in range(0, 1500, 100))
    assert all(Reply(prose[:40] + prose[40 : 40 + period] * (88 // period), False, []).loops for period in (1, 5, 22))


@needs_harness
def test_a_thinking_model_is_right_only_through_its_template(sound, tmp_path):
    options = {"tasks": task_file(tmp_path), "data": TEXT, **SMALL}
    plain = rbln_quant.evaluate(sound, **options)
    assert plain["tasks"]["sums"]["accuracy"] == 0 and "--chat" in " ".join(plain["notes"])
    asked = rbln_quant.evaluate(sound, chat=True, thinking=True, **options)
    assert asked["tasks"]["sums"]["accuracy"] == 1 and "--chat" not in " ".join(asked["notes"])
    assert (
        rbln_quant.evaluate(sound, chat=True, thinking=True, max_new_tokens=3, **options)["tasks"]["sums"]["accuracy"]
        == 0
    )


@needs_harness
def test_a_drop_on_a_task_fails_a_gate(sound, tmp_path):
    options = {"reference": sound, "tasks": task_file(tmp_path), "chat": True, "thinking": True, "data": TEXT, **SMALL}
    assert rbln_quant.evaluate(twin(sound, tmp_path / "a"), max_task_drop=0, **options)["passed"]
    wrong = twin(sound, tmp_path / "b", fault=("</think>", "Hello"))
    assert "--max-task-drop 50" in rbln_quant.evaluate(wrong, max_task_drop=50, save=True, **options)["failures"][0]
    assert not next(read_json(file) for file in wrong.glob("*evaluation.json"))["passed"]
    assert "than chance explains" in rbln_quant.evaluate(wrong, max_kl=100, **options)["failures"][0]
    assert rbln_quant.evaluate(wrong, max_task_drop=100, **options)["passed"]
