"""Tasks, against lm-evaluation-harness run directly on transformers' own model."""

import gc
import json
import random
import re
import shutil
import sys
import weakref
from pathlib import Path

import datasets
import lm_eval
import pytest
import torch
import transformers
import yaml
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import TaskIndex
from support import CORPUS, REBEL, ROOT, SMALL, contents, edited, random_model, tensors, with_bos
from tiny_vision import tiny_vision

import rbln_quant
from rbln_quant.data.tokenizer import load_tokenizer
from rbln_quant.errors import RblnQuantError, UsageError
from rbln_quant.evaluation import task_files
from rbln_quant.evaluation.tasks import load_tasks, run_tasks
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.options.scoring import ScoringOptions, TaskOptions
from rbln_quant.recipe.file import read_recipe
from rbln_quant.runtime.loading import ModelLoader

WORDS = ["ash", "elm", "fir", "oak", "yew", "box", "bay", "fig"]
DATA = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}, "test_split": "test"}
ACC = {"metric": "acc", "aggregation": "mean", "higher_is_better": True}
CHOICE = DATA | {"task": "choice", "output_type": "multiple_choice", "metric_list": [ACC]}
CHOICE |= {"doc_to_text": "{{question}}:", "doc_to_choice": "choices", "doc_to_target": "label"}
WRITING = DATA | {"task": "writing", "output_type": "generate_until", "doc_to_text": "{{question}}:"}
WRITING |= {"doc_to_target": "answer", "metric_list": [ACC | {"metric": "exact_match"}]}
WRITING |= {"generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 8}}
# A random model writes nothing right, so the question becomes whether its text holds a small letter.
LETTER = {"function": "regex", "regex_pattern": "[a-m]", "fallback": "no"}
YES = {"function": "map", "mapping_dict": {"no": "no"}, "default_value": "yes"}
WRITING["filter_list"] = [{"name": "letter", "filter": [LETTER, YES, {"function": "take_first"}]}]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """With the questions in it, no network, and only a few of the harness's 14,000 files to read."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    few = ("arc", "humaneval", "chartqa", "score/math")
    files = staticmethod(lambda root: sorted(file for name in (*few, ".") for file in (root / name).glob("*.yaml")))
    monkeypatch.setattr(TaskIndex, "_iter_yaml_files", files)
    task_files._manager.cache_clear()
    draw = random.Random(0)
    with (tmp_path / "rows.jsonl").open("w") as file:
        for _ in range(12):
            row = {"question": " ".join(draw.choices(WORDS, k=draw.randint(2, 9))), "choices": draw.sample(WORDS, 3)}
            print(json.dumps(row | {"label": draw.randrange(3), "answer": "yes"}), file=file)
    return tmp_path


def written(folder, config, name=None):
    path = folder / f"{name or config.get('group') or config['task']}.yaml"
    path.write_text(yaml.safe_dump(config))
    return path


def loaded(*tasks, samples=None):
    return load_tasks(ScoringOptions(tasks=tasks, task_samples=samples))


def run(tasks, checkpoint):
    model = ModelLoader.as_stored(open_checkpoint(checkpoint))
    return run_tasks(tasks, model, load_tokenizer(model.source), torch.device("cpu"))


def responses(tasks, name):
    return [request.resps[0] for part in tasks.parts[name] for request in part.task.instances]


def likelihoods(pairs):
    return torch.tensor([likelihood for likelihood, _ in pairs])


def plain(checkpoint, auto=transformers.AutoModelForCausalLM, **settings):
    return auto.from_pretrained(checkpoint, dtype=torch.float32, **settings)


def directly(model, folder, *tasks, limit=None, **settings):
    """The harness's own results. It looks for data in the working folder."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(CORPUS / "base-llama")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(TaskIndex, "_iter_yaml_files", staticmethod(lambda root: sorted(root.glob("*.yaml"))))
        patch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # runs pip, for seconds
        manager = TaskManager(include_path=folder, include_defaults=False)
        wrapped = HFLM(model, tokenizer=tokenizer, backend="causal", **settings)
        return lm_eval.simple_evaluate(wrapped, tasks=list(tasks), task_manager=manager, limit=limit)


def their_responses(results, name):
    return [response for sample in results["samples"][name] for (response,) in sample["resps"]]


def assert_same_responses(tasks, theirs, tolerance=1e-3):
    expected = likelihoods(their_responses(theirs, "choice"))
    torch.testing.assert_close(likelihoods(responses(tasks, "choice")), expected, atol=tolerance, rtol=0)
    assert responses(tasks, "writing") == their_responses(theirs, "writing")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("llama"), "llama")


def test_a_float_model_scores_as_in_the_harness(folder, llama, capfd):
    tasks = loaded(written(folder, CHOICE | {"num_fewshot": 2, "fewshot_split": "test"}), written(folder, WRITING))
    before = contents(llama)
    first, ours = run(tasks, llama), run(tasks, llama)
    assert first == ours  # the second model gets the same worked examples
    assert not capfd.readouterr().out and contents(llama) == before

    theirs = directly(plain(llama), folder, "choice", "writing")
    assert_same_responses(tasks, theirs)
    for name, metric, kept in [("choice", "acc", "none"), ("writing", "exact_match", "letter")]:
        assert 0 < ours[name].accuracy < 1
        assert ours[name].accuracy == pytest.approx(theirs["results"][name][f"{metric},{kept}"])
        assert ours[name].stderr == pytest.approx(theirs["results"][name][f"{metric}_stderr,{kept}"])
        assert ours[name].by_question == [sample[metric] for sample in theirs["samples"][name]]
    assert [outcome.metric for outcome in ours.values()] == ["acc", "exact_match,letter"]


def to_fp8(values, scale):
    return (values / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def rounding_model(source, output, *, inputs, cache):
    """transformers' model with the output's weights, which rounds its linears' inputs and its cache if told to."""
    stored = tensors(output)

    def attention(module, query, key, value, *rest, **settings):
        if cache:
            key, value = to_fp8(key, module.scales[0]), to_fp8(value, module.scales[1])
        return transformers.AttentionInterface()["sdpa"](module, query, key, value, *rest, **settings)

    transformers.AttentionInterface.register("rounding", attention)
    transformers.AttentionMaskInterface.register("rounding", transformers.AttentionMaskInterface()["sdpa"])
    model = plain(source, attn_implementation="rounding")
    for name, parameter in model.named_parameters():
        parameter.data = stored[name].float() * stored.get(f"{name}_scale", torch.ones(())).float()
    for name, module in model.named_modules():
        if inputs and f"{name}.input_scale" in stored:
            module.register_forward_pre_hook(lambda _, x, scale=stored[f"{name}.input_scale"]: to_fp8(x[0], scale))
        if cache and name.endswith("self_attn"):
            module.scales = [
                next(scale for key, scale in stored.items() if key.startswith(name) and key.endswith(ending))
                for ending in (".k_scale", ".v_scale")
            ]
    return model


@pytest.mark.parametrize("rounded", ["activations", "kv_cache"])
def test_rounding_counts_in_choices_and_in_generation(folder, llama, out, rounded):
    scheme = {"activations": "fp16", "kv_cache": "fp16", rounded: "fp8"}
    rbln_quant.quantize(llama, out, weights="fp8", npu=REBEL, **scheme, **SMALL)
    tasks = loaded(written(folder, CHOICE), written(folder, WRITING))
    run(tasks, out)
    with_it = rounding_model(llama, out, inputs=rounded == "activations", cache=rounded == "kv_cache")
    with_it = directly(with_it, folder, "choice", "writing")
    without = directly(rounding_model(llama, out, inputs=False, cache=False), folder, "choice", "writing")

    def distance(theirs):  # the median, since float noise tips a few values over to the next code
        return (likelihoods(responses(tasks, "choice")) - likelihoods(their_responses(theirs, "choice"))).abs().median()

    assert distance(with_it) < 1e-4 and distance(without) > 1e-2
    assert responses(tasks, "writing") == their_responses(with_it, "writing") != their_responses(without, "writing")


def test_a_float_model_keeps_its_soft_cap(folder, source):
    random_model(source, "gemma2", attn_logit_softcapping=0.2)
    tasks = loaded(written(folder, CHOICE), written(folder, WRITING), samples=4)
    run(tasks, source)
    assert_same_responses(tasks, directly(plain(source, attn_implementation="eager"), folder, *tasks.parts, limit=4))
    uncapped = directly(plain(source, attn_implementation="sdpa"), folder, *tasks.parts, limit=4)
    with pytest.raises(AssertionError):
        assert_same_responses(tasks, uncapped)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_vision_language_model_answers_text(folder, family):
    tasks = loaded(written(folder, CHOICE), written(folder, WRITING), samples=3)
    run(tasks, tiny_vision(family))
    model = plain(tiny_vision(family), transformers.AutoModelForImageTextToText)
    assert_same_responses(tasks, directly(model, folder, *tasks.parts, limit=3))


def group(**more):
    members = [CHOICE | {"task": "first"}, CHOICE | {"task": "second", "doc_to_text": "Say {{question}}"}]
    return {"group": "both", "task": members, **more}


def test_a_group_is_averaged_as_in_the_harness(folder, llama):
    path = written(folder, group(aggregate_metric_list=[{"metric": "acc", "weight_by_size": True}]))
    ours = run(loaded(path, samples=10), llama)
    theirs = directly(plain(llama), folder, "both", limit=10)["results"]["both"]
    assert list(ours) == ["both"] and len(ours["both"].by_question) == 20
    assert (ours["both"].accuracy, ours["both"].stderr) == pytest.approx(
        (theirs["acc,none"], theirs["acc_stderr,none"])
    )


def test_a_group_without_an_average_gives_each_member(folder, llama):
    ours = run(loaded(written(folder, group()), samples=1), llama)
    assert {name: outcome.stderr for name, outcome in ours.items()} == {"both::first": None, "both::second": None}


def test_a_task_of_the_harness_loads_by_its_name_or_its_tag(monkeypatch):
    row = {"question": "Which floats?", "choices": {"text": ["cork", "lead"], "label": ["A", "B"]}, "answerKey": "A"}
    splits = dict.fromkeys(["train", "validation", "test"], datasets.Dataset.from_list([row]))
    monkeypatch.setattr(datasets, "load_dataset", lambda **_: splits)
    assert responses_wanted(loaded("arc_easy"), "arc_easy") == [
        ("Question: Which floats?\nAnswer:", choice) for choice in (" cork", " lead")
    ]
    assert list(loaded("ai2_arc").parts) == ["arc_challenge", "arc_easy"]


def responses_wanted(tasks, name):
    return [request.args for request in tasks.parts[name][0].task.instances if request.doc_id == 0]


def test_long_questions_lose_their_start_with_a_warning(folder, llama, source, caplog):
    edited(llama, source, config=lambda settings: settings.update(max_position_embeddings=24))
    tasks = loaded(written(folder, CHOICE))
    run(tasks, source)
    theirs = directly(plain(source), folder, "choice")
    torch.testing.assert_close(*map(likelihoods, [responses(tasks, "choice"), their_responses(theirs, "choice")]))
    cut_by_them = caplog.text.count("Truncating") // 3
    assert 0 < cut_by_them < 12 and f"{cut_by_them} of the 12 questions of choice do not fit" in caplog.text

    long_answers = WRITING | {"generation_kwargs": {"until": ["."], "max_gen_toks": 24}}
    with pytest.raises(RblnQuantError, match="writing failed on"):
        run(loaded(written(folder, long_answers)), source)


def test_the_model_is_freed(folder, llama, monkeypatch):
    models, load = [], ModelLoader.load

    def watched(self, **settings):
        models.append(weakref.ref(model := load(self, **settings)))
        return model

    monkeypatch.setattr(ModelLoader, "load", watched)
    tasks = loaded(written(folder, WRITING), samples=1)
    gc.disable()
    try:
        run(tasks, llama)
        assert [model() and next(model().parameters()).device.type for model in models] in ([None], ["meta"])
    finally:
        gc.enable()


def test_a_model_without_a_head_is_refused(folder, source):
    random_model(source, "qwen3", auto=transformers.AutoModel)
    with pytest.raises(RblnQuantError, match="no logits to answer questions"):
        rbln_quant.evaluate(source, reference=source, tasks=written(folder, CHOICE))


def test_a_model_that_gives_no_numbers_is_refused(folder, llama, source):
    edited(llama, source, lambda stored: stored["model.norm.weight"].fill_(3e38))
    with pytest.raises(RblnQuantError, match="output is not a number"):
        run(loaded(written(folder, CHOICE)), source)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"unsafe_code": True}, "executes code that the model writes"),
        ({"class": "helpers.Task"}, "sets class"),
        ({"generation_kwargs": {"custom_generate": "folder"}}, "sets custom_generate"),
        ({"metric_list": [ACC | {"metric": "own_metric"}]}, "no metric own_metric"),
        ({"metric_list": [ACC | {"hf_evaluate": True}]}, "sets hf_evaluate"),
        ({"metadata": {"tokenizer": "folder"}}, "sets tokenizer"),
        ({"dataset_path": "pandas"}, "reads pickles"),
        ({"doc_to_text": "{{question.__class__}}"}, "SecurityError"),
        ({"doc_to_text": "{{querry}}"}, "'querry' is undefined"),
        ({"doc_to_image": "picture"}, "images or sound"),
        ({"metric_list": [ACC | {"metric": "f1", "aggregation": "f1"}]}, "measures f1, but no accuracy"),
        ({"dataset_kwargs": {"data_files": "absent.jsonl"}}, "absent.jsonl"),
        ({"include": "task.yaml"}, "includes itself"),
        ({"include": "absent.yaml"}, "absent.yaml is not a file"),
        ({"tset_split": "test"}, "tset_split"),
        ({"task": None}, "names no task"),
    ],
)
def test_a_bad_task_file_is_refused(folder, change, message):
    with pytest.raises(RblnQuantError, match=message):
        loaded(written(folder, CHOICE | change, "task"))


def test_python_in_an_included_file_is_refused_and_never_imported(folder):
    (folder / "helpers.py").write_text("import pathlib\npathlib.Path(__file__).with_name('imported').touch()\nf = str")
    (folder / "base.yaml").write_text("process_docs: !function helpers.f")
    with pytest.raises(RblnQuantError, match=r"base.yaml names Python \(!function helpers.f\)"):
        loaded(written(folder, CHOICE | {"include": "base.yaml"}))
    assert not (folder / "imported").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("task: [", "not valid YAML"),
        ("a sentence", "not a task file"),
        ("{group: some, task: []}", "has no tasks"),
        ("{group: some, task: [arc_eazy]}", "Did you mean arc_easy"),
        ("{group: some, task: [{group: inner, task: [{task: humaneval}]}]}", "executes code"),
    ],
)
def test_bad_yaml_and_bad_groups_are_refused(folder, text, message):
    (folder / "task.yml").write_text(text)
    with pytest.raises(RblnQuantError, match=message):
        loaded(folder / "task.yml")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("arc_eazy", "no task arc_eazy. Did you mean arc_easy"),
        ("humaneval", "executes code that the model writes"),
        ("non_greedy_robustness_math_algebra", "executes code that the model writes"),
        ("chartqa", "images or sound"),
        ("arc_easy", "arc_easy cannot be loaded.*ai2_arc"),
        ("absent.yaml", "absent.yaml is not a file"),
    ],
)
def test_a_bad_name_is_refused(name, message):
    with pytest.raises(RblnQuantError, match=message):
        loaded(name)


def test_two_tasks_of_one_name_are_refused(folder):
    with pytest.raises(RblnQuantError, match="two tasks named choice"):
        loaded(written(folder, CHOICE), written(folder, CHOICE, "again"))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval.tasks", None)
    with pytest.raises(RblnQuantError, match=r"pip install '.\[tasks\]'"):
        loaded("arc_easy")


def test_the_option_takes_a_string_or_a_list(folder):
    with_comma = written(folder, CHOICE, "a,b")
    assert TaskOptions(tasks="a, b").tasks == TaskOptions(tasks=["a,b", Path("a")]).tasks == ("a", "b")
    assert TaskOptions(tasks=with_comma).tasks == (str(with_comma),)
    for bad in ({"tasks": "a,"}, {"tasks": [3]}, {"task_samples": 5}, {"tasks": "a", "task_samples": 0}):
        with pytest.raises(UsageError):
            TaskOptions(**bad)


def test_the_example_in_the_manual_runs(folder, llama):
    page = (ROOT / "docs" / "tasks.md").read_text("utf-8")
    for language, name in {"yaml": "tickets.yaml", "json": "tickets.jsonl"}.items():
        (folder / name).write_text(re.search(rf"```{language}\n(.*?)```", page, re.DOTALL)[1])
    assert len(run(loaded(folder / "tickets.yaml"), llama)["tickets"].by_question) == 2


def test_the_benchmarks_task_files_mark_answers(folder):
    for file in (ROOT / "benchmarks" / "tasks").glob("*.yaml"):
        shutil.copy(file, folder)
    sums = [{"question": f"{n} thousands?", "answer": f"{n} * 1000 = {n}000\n#### {n},000"} for n in range(1, 8)]
    (folder / "gsm8k-500.jsonl").write_text("\n".join(map(json.dumps, sums)))
    (folder / "lambada-1000.jsonl").write_text(json.dumps({"text": "One.\n\nTwo and three"}))
    tasks = loaded(folder / "lambada.yaml", folder / "gsm8k.yaml", samples=3)
    assert responses_wanted(tasks, "lambada_1000") == [("One.\n\nTwo and", " three")]
    (part,) = tasks.parts["gsm8k_500"]
    for request, answer in zip(part.task.instances, ["1 * 1000 is $1,000.", "2000 or 5", "#### 3000.0"], strict=True):
        request.resps = [answer]
    part.task.apply_filters()
    marks = [part.task.process_results(each.doc, [each.filtered_resps["last-number"]]) for each in part.task.instances]
    assert [mark["exact_match"] for mark in marks] == [1, 0, 1]


def test_evaluate_and_compare_report_both_accuracies(folder, llama, out, cli):
    choice, writing = written(folder, CHOICE), written(folder, WRITING)
    rbln_quant.quantize(llama, out, weights="fp8", activations="fp8", kv_cache="fp8", npu=REBEL, **SMALL)
    before = contents(out)
    words = ["--tasks", f"{choice},{writing}", "--task-samples", 10, "--samples", 2, "--seq-len", 32, "--json"]
    result = cli("evaluate", out, "--reference", llama, *words)
    assert result.exit_code == 0, result.output
    assert contents(out) == before
    scores = json.loads(result.stdout)["tasks"]
    for prefix, model in {"": rounding_model(llama, out, inputs=True, cache=True), "reference_": plain(llama)}.items():
        theirs = directly(model, folder, "choice", "writing", limit=10)["results"]
        for name, key in {"choice": "acc{},none", "writing": "exact_match{},letter"}.items():
            assert scores[name]["samples"] == 10
            assert scores[name][f"{prefix}accuracy"] == pytest.approx(theirs[name][key.format("")])
            assert scores[name][f"{prefix}stderr"] == pytest.approx(theirs[name][key.format("_stderr")])

    compared = rbln_quant.compare([out, llama], reference=llama, tasks=choice, task_samples=10, samples=2, seq_len=32)
    assert compared["candidates"][0]["tasks"] == {"choice": scores["choice"]}
    (paired,) = [each for each in compared["pairs"][0]["differences"] if each["measure"] == "choice"]
    assert paired["difference"] == pytest.approx(scores["choice"]["accuracy"] - scores["choice"]["reference_accuracy"])


def test_a_recipe_names_task_files_from_its_folder(folder, llama):
    choice, writing = written(folder, CHOICE), written(folder, WRITING)
    for tasks in ('"choice.yaml, writing.yaml"', '["choice.yaml", "writing.yaml"]'):
        (folder / "recipe.toml").write_text(f'source = "{llama}"\n[evaluate]\ntasks = {tasks}\n')
        (step,) = read_recipe(folder / "recipe.toml")
        assert step.options().tasks == (str(choice), str(writing))


def test_a_question_opens_with_the_bos_of_the_template(folder, llama, source):
    shutil.copytree(llama, source)
    (source / "chat_template.jinja").write_text("{{ bos_token }}{{ messages }}")
    tasks, adding = loaded(written(folder, CHOICE)), with_bos(shutil.copytree(llama, folder / "adding"))
    found = []
    for checkpoint in (source, adding, llama):
        run(tasks, checkpoint)
        found.append(responses(tasks, "choice"))
    assert found[0] == found[1] != found[2]
