"""Calibration data as users have it."""

import csv
import io
import json
import shutil

import pyarrow.parquet
import pytest
from data_reading import read_records
from support import CORPUS, TEXT, edited, read_json, shards

import rbln_quant
from rbln_quant.data.calibration_set import load_samples
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.formats.describe import describe
from rbln_quant.options.groups import CalibrationOptions

TEXTS = ['First, a "quoted" line; with marks.', "둘째 줄\nin two lines", "third"]
BOS = 256


def table(rows, delimiter=","):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return buffer.getvalue()


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


FILES = {
    "a.jsonl": lines({"text": text, "id": 1} for text in TEXTS),
    "b.JSONL": "\n" + lines({"Text": text} for text in TEXTS).replace("}\n", "}\n\n"),
    "c.json": json.dumps([{"TEXT": text} for text in TEXTS], indent=1),
    "d.json": json.dumps(TEXTS),
    "e.json": json.dumps({"text": TEXTS}),
    "f.json": json.dumps({"data": [{"text": text} for text in TEXTS]}),
    "g.json": lines({"text": text} for text in TEXTS),
    "array.jsonl": json.dumps(TEXTS, indent=1),
    "spaced.csv": "id, text\n" + "".join("1, " + table([[text]]) for text in TEXTS),
    "h.csv": table([["id", "text"], *enumerate(TEXTS)]),
    "i.csv": "An export\n\n" + table([[" Text ", "id"], [], *([text, 1] for text in TEXTS), ["", ""]], ";"),
    "j.tsv": table([["text"], *([text] for text in TEXTS)], "\t"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_every_form_gives_the_same_records(name, encoding, newline, tmp_path):
    (tmp_path / name).write_text(FILES[name], encoding, newline=newline)
    assert [record.value for record in read_records(str(tmp_path / name))] == TEXTS


def test_plain_text_parquet_and_folders(tmp_path):
    (tmp_path / "a.txt").write_text("\none\n\n  \n two\n\n", "utf-16", newline="\r\n")
    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS}), tmp_path / "b.parquet")
    (tmp_path / ".hidden.txt").write_bytes(b"\xff")
    assert [record.value for record in read_records(str(tmp_path))] == ["one\n two", *TEXTS]


def test_a_hub_data_set_goes_through_the_datasets_library(tmp_path, monkeypatch):
    import datasets

    (tmp_path / "test.jsonl").write_text(FILES["a.jsonl"], "utf-8")
    load, folders = datasets.load_dataset, {"them/texts": str(tmp_path)}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, *args, **kwargs: load(folders[name], *args, **kwargs))
    assert [record.value for record in read_records("hf:them/texts::test")] == TEXTS


def test_another_column_can_be_named(tmp_path):
    (tmp_path / "a.csv").write_text(table([["question", "Answer"], ["why", "because"]]))
    assert [record.value for record in read_records(str(tmp_path / "a.csv"), "answer")] == ["because"]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.csv", b"question,answer\nwhy,because\n", "--data-column"),
        ("a.csv", b"id,source,body\n1,text,Hello there\n2,web,More words\n", "--data-column"),
        ("a.csv", b"messages\n\"[{'role': 'user', 'content': 'hi'}]\"\n", "not valid JSON"),
        ("a.jsonl", b"""{"messages": "[{'role': 'user', 'content': 'hi'}]"}""", "Python's repr"),
        ("a.csv", b"text,Text\na,b\n", "ambiguous"),
        ("a.csv", b"text\none, unquoted\n", "line 2"),
        ("a.csv", b'text\n"never closed\n', "not valid CSV"),
        ("a.jsonl", b'{"text": "a", "messages": []}', "ambiguous"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2"),
        ("a.jsonl", rb'{"text": "cut \ud83d"}', "surrogate"),
        ("a.json", b'[\n "a",\n "b" "c"]', "line 3"),
        ("a.jsonl", b'{"text": 5}', "neither text"),
        ("a.jsonl", b'{"input_ids": [1, 9999]}', "token ids"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "hi"}]}', "chat template"),
        ("a.txt", "한글".encode("cp949"), "UTF-8"),
        ("a.txt", b"text\0\0\1", "binary"),
        ("a.txt", b"hello", "too little"),
        ("a.txt", b"", "too little"),
        ("a.parquet", b"nonsense", "Parquet"),
        ("a.docx", b"", ".jsonl"),
    ],
)
def test_bad_data_is_explained(name, data, cause, tmp_path, refused):
    (tmp_path / name).write_bytes(data)
    refused(["calibrate", CORPUS / "fbgemm-fp8", "--data", tmp_path / name], name, cause)


def test_more_samples_than_the_text_holds(refused):
    refused(["calibrate", CORPUS / "fbgemm-fp8", "--data", TEXT, "--samples", 5000], "too little", "--samples")


@pytest.mark.parametrize("kind", ["text", "messages", "input_ids"])
@pytest.mark.parametrize("uses_bos", [True, False])
def test_each_sequence_opens_with_one_bos_if_the_model_uses_one(kind, uses_bos, source):
    shutil.copytree(CORPUS / "base-llama", source)
    settings = read_json(source / "tokenizer.json")
    pieces = [{"SpecialToken": {"id": "<s>", "type_id": 0}}] * uses_bos + [{"Sequence": {"id": "A", "type_id": 0}}]
    special = {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}}
    settings["post_processor"] = {
        "type": "TemplateProcessing",
        "single": pieces,
        "pair": pieces,
        "special_tokens": special,
    }
    (source / "tokenizer.json").write_text(json.dumps(settings))
    (source / "chat_template.jinja").write_text("<s>" * uses_bos + "{{ messages[0].content }}")
    words = " ".join(map(str, range(100, 150))) + "."
    values = {"text": words, "messages": [{"Role": "User", "content": words}]}
    (source / "a.jsonl").write_text(lines([{kind: values.get(kind, [BOS] * 2 * uses_bos + list(range(200)))}]))
    options = CalibrationOptions(data=str(source / "a.jsonl"), seq_len=32)
    sequences = load_samples(describe(open_checkpoint(source)), options, "balanced").sequences
    assert sum(len(ids) - uses_bos for ids in sequences) == 200
    assert all((ids[0] == BOS) == uses_bos and ids.count(BOS) == uses_bos for ids in sequences)


def test_padding_is_left_out_and_ids_need_no_tokenizer(source, tmp_path):
    edited("fbgemm-fp8", source)
    (source / "tokenizer.json").unlink()
    short, long, pad = [5, 6, 7], list(range(40, 70)), [258] * 27
    outputs = []
    for name, ids in {"single": short, "left": pad + short, "right": short + pad}.items():
        rows = [{"input_ids": ids, "attention_mask": [int(token != 258) for token in ids]}, {"input_ids": long}]
        (tmp_path / "a.jsonl").write_text(lines(rows))
        assert (
            rbln_quant.calibrate_scales(source, tmp_path / name, data=tmp_path / "a.jsonl")["calibration"]["tokens"]
            == 33
        )
        outputs.append(shards(tmp_path / name))
    assert outputs[0] == outputs[1] == outputs[2]
    with pytest.raises(rbln_quant.RblnQuantError, match="tokenizer"):
        rbln_quant.calibrate_scales(source, tmp_path / "text")
