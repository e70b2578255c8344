"""Scoring the calibration text gets a warning."""

import json
import shutil

import pytest
from support import CORPUS, TEXT, read_json

import rbln_quant

SOURCE = CORPUS / "base-llama"


def warnings(folder, **options):
    notes = rbln_quant.evaluate(folder, seq_len=128, **options)["notes"]
    return [note for note in notes if note.startswith("Warning")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, text = tmp_path_factory.mktemp("overlap"), TEXT.read_text()
    (folder / "first.txt").write_text(text[:8000])
    (folder / "second.txt").write_text(text[8000:16000])
    (folder / "copy.jsonl").write_text(json.dumps({"body": text[1003:7000]}))
    rbln_quant.quantize(SOURCE, folder / "out", weights="int4", data=folder / "first.txt")
    return folder


def test_by_content_and_not_by_name(folder):
    assert "calibrated on about" in warnings(folder / "out", data=folder / "first.txt")[0]
    assert "first.txt" in warnings(folder / "out", data=folder / "copy.jsonl", data_column="body")[0]
    assert not warnings(folder / "out", data=folder / "second.txt")


def test_the_two_built_in_texts_share_only_their_name(out):
    assert rbln_quant.quantize(SOURCE, out, weights="int8", kv_cache="fp8")["calibration"]["data"] == "built-in"
    assert not warnings(out, samples=64)


def test_an_earlier_run_counts(folder, out):
    rbln_quant.calibrate_scales(folder / "out", out, data=folder / "second.txt", samples=4)
    assert "first.txt" in warnings(out, data=folder / "first.txt")[0]


def test_a_folder_without_a_sketch_is_judged_by_the_name(folder, out):
    manifest = read_json(shutil.copytree(folder / "out", out) / "rbln_quant.json")
    del manifest["calibration"]["sketch"]
    (out / "rbln_quant.json").write_text(json.dumps(manifest))
    assert warnings(out, data=folder / "first.txt") and not warnings(out, data=folder / "second.txt")
