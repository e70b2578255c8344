"""Large data is sampled from end to end, in the memory that small data takes."""

import csv
import json
import re
import sys

import datasets
import pyarrow.parquet
import pytest
import warm
from data_reading import read_records
from support import CORPUS, TEXT

from rbln_quant import RblnQuantError

PROSE = TEXT.read_text()
ROWS = 17_000


def row(number):
    start = number * 37 % (len(PROSE) - 1000)
    return f'#{number}# "둘", 셋\n{PROSE[start : start + 1000]}.'


def write(path, texts):
    rows = [{"id": 1, "text": text} for text in texts]
    match path.name:
        case "a.txt":
            path.write_text("\n".join(texts))
        case "one-line.txt":
            path.write_text(" ".join(texts).replace("\n", " "))
        case "a.jsonl" | "utf-16.jsonl":
            encoding = "utf-16" if "16" in path.name else "utf-8"
            path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding)
        case "a.json":
            path.write_text(json.dumps(rows))
        case "wrapped.json":
            path.write_text(json.dumps({"data": rows}, indent=1))
        case "a.csv" | "stray-quote.csv":
            with path.open("w") as file:
                file.write('id,text\n5" disk,\n' if "stray" in path.name else "id,text\n")
                csv.writer(file).writerows(row.values() for row in rows)
        case "a.parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=5000)
        case "saved":
            datasets.Dataset.from_list(rows).save_to_disk(path, num_shards=3)
        case "folder":
            path.mkdir()
            for start in range(0, len(rows), 100):
                (path / f"{start:05}.json").write_text(json.dumps(rows[start : start + 100]))


@pytest.mark.parametrize(
    "name",
    [
        "a.txt",
        "one-line.txt",
        "a.jsonl",
        "utf-16.jsonl",
        "a.json",
        "wrapped.json",
        "a.csv",
        "stray-quote.csv",
        "a.parquet",
        "saved",
        "folder",
    ],
)
def test_whole_rows_come_from_every_part_of_the_data(name, tmp_path):
    write(tmp_path / name, [row(number) for number in range(ROWS)])
    texts = [record.value for record in read_records(str(tmp_path / name))]
    numbers = [int(re.search(r"#(\d+)#", text)[1]) for text in texts]
    assert len(numbers) >= 16 and sum(map(len, texts)) < 200_000
    assert all(abs(number / ROWS * len(numbers) - index) < 2 for index, number in enumerate(numbers)), numbers
    if not name.endswith(".txt"):
        assert texts == list(map(row, numbers))


@pytest.mark.parametrize(("name", "form"), [("a.jsonl", '"a"\n"{}"\n'), ("a.json", '["{}"]'), ("a.csv", "text\n{}")])
def test_one_huge_record_is_refused(name, form, tmp_path, refused):
    (tmp_path / name).write_text(form.format("word " * 8_000_000))
    refused(["calibrate", CORPUS / "fbgemm-fp8", "--data", tmp_path / name], name, "16 million")


MEASURE = """
import resource, sys
from rbln_quant.data.sources import locate
from rbln_quant.data.tokenizer import load_tokenizer
from rbln_quant.data.calibration_set import load_samples
from rbln_quant.data.scoring_set import scoring_windows
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.formats.describe import describe
from rbln_quant.options.groups import CalibrationOptions, HubOptions
model, *files = sys.argv[1:]
source = describe(open_checkpoint(model))
tokenizer = load_tokenizer(source)
for file in files:
    load_samples(source, CalibrationOptions(data=file, samples=32), "balanced")
    scoring_windows(locate(file, None, HubOptions(), scoring=True), tokenizer, length=512, count=32)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in kilobytes only on Linux")
def test_memory_does_not_grow_with_the_file(tmp_path):
    texts = [row(number) for number in range(1000)]
    lines = [json.dumps({"text": text}) for text in texts]
    quoted = ['"' + text.replace('"', '""') + '"\n' for text in texts]
    forms = {
        "a.txt": ("", "\n".join(texts), ""),
        "a.jsonl": ("", "\n".join(lines) + "\n", ""),
        "a.csv": ("text\n", "".join(quoted), ""),
        "a.json": ("[", ",".join(lines) + ",", '"end"]'),
    }
    files = [tmp_path / name for name in forms]
    try:
        for path, (head, megabyte, tail) in zip(files, forms.values(), strict=True):
            with path.open("wb") as file:
                file.writelines([head.encode(), *[megabyte.encode()] * 220, tail.encode()])
        result = warm.run("-c", MEASURE, CORPUS / "fbgemm-fp8", TEXT, *files)
    finally:
        for path in files:
            path.unlink(missing_ok=True)
    assert result.returncode == 0, result.stderr
    peaks = list(map(int, result.stdout.split()))
    assert peaks[-1] - peaks[0] < 200 * 1024


@pytest.mark.parametrize("count", [30, 7000])
def test_an_object_of_columns_is_refused_at_any_size(count, tmp_path):
    columns = {"id": [f"row {number}" for number in range(count)], "text": list(map(row, range(count)))}
    (tmp_path / "columns.json").write_text(json.dumps(columns))
    with pytest.raises(RblnQuantError, match=r"columns\.json"):
        read_records(tmp_path / "columns.json", "text")
