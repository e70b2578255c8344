"""The docs' `sh` and `python` blocks, run on tiny models, and their links."""

import os
import re
import subprocess
import sys

import pytest
from manual import README, WALKTHROUGH, blocks, commands, furnished, run
from support import ROOT

import rbln_quant

PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
# test_walkthrough.py runs the other two.
WITH_COMMANDS = [page for page in PAGES if blocks(page) and page not in (README, WALKTHROUGH)]


@pytest.mark.parametrize("page", WITH_COMMANDS, ids=lambda page: page.name)
def test_commands(page, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(furnished(tmp_path))
    names = {}
    for language, block in blocks(page):
        if language == "python":
            exec(block, names)
            continue
        for program, *words in commands(block):
            if program == "torchrun":
                loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
                subprocess.run([sys.executable, "-m", "torch.distributed.run", *words], check=True, env=loopback)
            else:
                run(cli, program, *words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        text = (page.parent / file if file else page).read_text("utf-8")
        assert not anchor or anchor in [
            title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.M)
        ]


def test_the_public_names_are_the_documented_ones():
    text = (ROOT / "docs" / "python.md").read_text("utf-8")
    assert [name for name in rbln_quant.__all__ if not re.search(rf"[`.]{name}\b", text)] == []


def test_quoted_code_is_the_real_code():
    files = [*(ROOT / "src").rglob("*.py"), ROOT / "tests" / "tiny_models.py"]
    quotes = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / "architecture.md").read_text("utf-8"), re.DOTALL)
    assert quotes and all(any(quote in file.read_text("utf-8") for file in files) for quote in quotes)
