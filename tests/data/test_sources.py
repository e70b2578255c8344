"""Data set folders, the Hub's cache, and data that is refused early."""

import json
import subprocess
import sys

import datasets
import httpx
import pyarrow.parquet
import pytest

from rbln_quant import RblnQuantError
from rbln_quant.data.sources import check_data, load_records, locate
from rbln_quant.options.groups import HubOptions

TRAIN = ["first row", "second row"]


def read(data, **hub):
    located = locate(str(data), None, HubOptions(**hub))
    return [record.value for record in load_records(located, length=64, count=16).records], located.notes


def write(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path)
    else:
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


@pytest.mark.parametrize("name", ["{}.jsonl", "data/{}-00000-of-00001.parquet", "en/{}/0000.parquet", "a_{}.json"])
def test_a_downloaded_data_set_gives_its_training_rows(name, tmp_path):
    (tmp_path / "README.md").write_text("# A card")
    for split in ("train", "test", "validation"):
        write(tmp_path / name.format(split), TRAIN if split == "train" else ["held out"])
    texts, (note,) = read(tmp_path)
    assert texts == TRAIN
    assert "training rows" in note.text and "README.md" in note.text


@pytest.mark.parametrize("splits", [True, False])
def test_a_saved_data_set(splits, tmp_path):
    train, test = (datasets.Dataset.from_dict({"text": texts}) for texts in (TRAIN, ["held out"]))
    (datasets.DatasetDict(train=train, test=test) if splits else train).save_to_disk(tmp_path)
    if not splits:
        datasets.load_from_disk(tmp_path).map(lambda row: {"text": "left in the cache"})
    assert read(tmp_path)[0] == TRAIN


def test_local_files_only_reads_the_cache_and_makes_no_request(tmp_path, monkeypatch):
    requests = []
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", lambda self, request: requests.append(request))
    with pytest.raises(RblnQuantError, match="not in the cache"):
        read("hf:them/texts", local_files_only=True, cache_dir=tmp_path)
    cached, commit = tmp_path / "datasets--them--texts", "a" * 40
    write(cached / "snapshots" / commit / "train.jsonl", TRAIN)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    assert read("hf:them/texts", local_files_only=True, cache_dir=tmp_path)[0] == TRAIN
    assert not requests


@pytest.mark.parametrize(
    ("data", "cause"),
    [("absent.txt", "does not exist"), ("a.docx", ".jsonl"), ("hf:", "OWNER/NAME"), ("a.jsonl", "--data-column")],
)
def test_mistakes_are_found_early(data, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.docx").touch()
    write(tmp_path / "a.jsonl", TRAIN)
    with pytest.raises(RblnQuantError, match=cause):
        check_data(data, "body", HubOptions())


def test_checking_needs_no_torch():
    program = "import sys, rbln_quant.data.sources; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
