"""From Python, rows in memory give what the same rows give from a file."""

import pytest
import transformers
from built_models import TEMPLATE
from support import SMALL, TEXT, change_json, random_model, shards, write_rows

import rbln_quant
from rbln_quant.errors import RblnQuantError, UsageError

TEXTS = [*TEXT.read_text("utf-8").split("\n=====\n")[:12], "Yes", "."]
CHATS = [
    [{"role": "user", "content": text[:40]}, {"role": "assistant", "content": text[40:200]}] for text in TEXTS[:12]
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = random_model(tmp_path_factory.mktemp("model"), "llama")
    change_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return folder


@pytest.mark.parametrize("as_dataset", [False, True])
@pytest.mark.parametrize(
    ("column", "rows"), [("text", TEXTS), ("messages", CHATS), ("input_ids", [list(range(200))] * 2)]
)
def test_it_equals_the_file(column, rows, as_dataset, model, tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [{column: row} for row in rows])
    if as_dataset:
        rows = pytest.importorskip("datasets").Dataset.from_dict({column: rows}).with_format("torch")
    written = rbln_quant.quantize(model, tmp_path / "a", weights="int4", data=rows, **SMALL)
    rbln_quant.quantize(model, tmp_path / "b", weights="int4", data=file, **SMALL)
    assert shards(tmp_path / "a") == shards(tmp_path / "b") and written["recipe"]["data"] == "data in memory"
    ours, theirs = (
        rbln_quant.evaluate(tmp_path / "a", reference=model, data=each, save=True, **SMALL) for each in (rows, file)
    )
    assert ours["kl"] == theirs["kl"] and list(ours["by_kind"]) == ["data in memory"]


def test_a_data_sets_column_is_its_rows(model):
    column = pytest.importorskip("datasets").Dataset.from_dict({"text": TEXTS})["text"]
    ours, theirs = (rbln_quant.evaluate(model, data=each, **SMALL)["perplexity"] for each in (column, TEXTS))
    assert ours == theirs


def test_rows_mix_with_other_sources(model):
    kinds = rbln_quant.evaluate(model, data=[TEXTS, "builtin", CHATS, TEXT], **SMALL)["by_kind"]
    assert {"data in memory", "korean", "data in memory (3)", str(TEXT)} < kinds.keys()


@pytest.mark.parametrize(
    ("data", "phrase"),
    [
        ([*TEXTS, TEXT], "a list of their own"),
        (["my notes.txt", "other.jsonl"], "does not exist"),
        ({"text": TEXTS}, "is a dict"),
        ([*TEXTS, 3.5], "row 15"),
        ([], "is empty"),
        ("", "is empty"),
    ],
)
def test_what_is_ambiguous_is_refused(data, phrase, model):
    with pytest.raises(RblnQuantError, match=phrase):
        rbln_quant.evaluate(model, data=data)


def test_splits_and_streams_are_refused_with_the_way_out(model):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"text": TEXTS})
    for data, phrase in [(datasets.DatasetDict(test=rows), "data.'test'."), (rows.to_iterable_dataset(), "take")]:
        with pytest.raises(UsageError, match=phrase):
            rbln_quant.evaluate(model, data=data)


def test_a_model_in_memory_is_refused_with_the_line_that_saves_it(model, out):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model)
    with pytest.raises(UsageError, match=r'model.save_pretrained\("folder"\)'):
        rbln_quant.quantize(loaded, out, weights="int8")
    with pytest.raises(UsageError, match="reference is a LlamaForCausalLM in memory"):
        rbln_quant.evaluate(model, reference=loaded)
