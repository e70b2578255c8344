"""The built-in texts. The one for scoring must tell nothing of how well a model fits the one for calibration."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DATA = ROOT / "src" / "rbln_quant" / "data"
FILES = sorted((DATA / "scoring").glob("*.txt"))
SECTIONS = [section for file in FILES for section in file.read_text("utf-8").split("\n=====\n")]
CALIBRATION = (DATA / "builtin.txt").read_text("utf-8").split("\n=====\n")
BOTH = pytest.mark.parametrize("sections", [SECTIONS, CALIBRATION], ids=["scoring", "calibration"])


def runs_of_eight_words(text):
    words = re.findall(r"\w+", text.lower())
    return {" ".join(words[start : start + 8]) for start in range(len(words) - 7)}


@pytest.mark.parametrize("other", [DATA / "builtin.txt", ROOT / "examples" / "scoring.txt"], ids=["builtin", "example"])
def test_it_shares_no_run_of_eight_words_with(other):
    ours, theirs = runs_of_eight_words("\n".join(SECTIONS)), runs_of_eight_words(other.read_text(encoding="utf-8"))
    assert len(ours) > 1000 and len(theirs) > 1000
    assert not ours & theirs


@BOTH
def test_no_section_repeats_another(sections):
    """Tool calls share their keys."""
    seen = set()
    for section in sections:
        runs = runs_of_eight_words(section)
        assert runs and len(runs & seen) <= (0.15 if section.startswith('{"messages"') else 0.02) * len(runs)
        seen |= runs


@BOTH
def test_the_chats_take_turns(sections):
    chats = [section for section in sections if section.startswith("User: ")]
    assert 0 < len(chats) < len(sections) / 2
    for chat in chats:
        speakers = re.findall(r"^(User|Assistant): ", chat, flags=re.MULTILINE)
        assert speakers == ["User", "Assistant"] * (len(speakers) // 2)
