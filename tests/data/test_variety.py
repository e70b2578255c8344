"""Text that is too uniform to calibrate on."""

import json
import random

import pytest
from support import CORPUS, ROOT, TEXT

from rbln_quant.data.calibration_set import check_variety

PROSE = TEXT.read_bytes()
UNIFORM = {
    "word.txt": "the " * 5000,
    "few.txt": "the " * 20,
    "phrase.txt": "The quick brown fox jumps over the lazy dog. " * 500,
    "line.jsonl": (json.dumps({"text": PROSE[:600].decode()}) + "\n") * 100,
    "ids.jsonl": (json.dumps({"input_ids": [7] * 4}) + "\n") * 100,
}


@pytest.mark.parametrize("name", UNIFORM)
def test_uniform_text_is_refused(name, tmp_path, refused):
    (tmp_path / name).write_text(UNIFORM[name])
    refused(["calibrate", CORPUS / "fbgemm-fp8", "--data", tmp_path / name], name, "too uniform")


@pytest.mark.parametrize(("count", "length"), [(1, 8), (1, 64), (4, 64), (512, 2), (32, 512)])
def test_real_text_passes_even_as_bytes(count, length):
    korean = " ".join(word for word in PROSE.decode().split() if "가" <= word[0] <= "힣").encode()
    code = (ROOT / "src" / "rbln_quant" / "data" / "readers.py").read_bytes()
    for data in (PROSE, korean, code, random.Random(0).randbytes(count * length)):
        windows = [list(data[start : start + length]) for start in range(0, len(data), length)]
        check_variety(windows[:count], "text")


def test_chats_may_share_a_long_system_prompt():
    check_variety([list(PROSE[:470] + PROSE[start : start + 40]) for start in range(500, 1780, 40)], "chats")
