"""The docs' `sh` and `python` blocks, run on tiny models, and their links."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from support import CORPUS, ROOT, TEXT

import rbln_quant

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A local folder comes before a Hub id of the same name.
STAND_INS = {
    "model": "base-llama",
    "model-gptq": "autoround-gptq-sym",
    "someone/model-FP8": "ct-fp8-kv",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "base-llama",
    "examples/HuggingFaceTB/SmolLM2-135M-Instruct": "base-llama",
}


def blocks(page):
    return re.findall(r"```(sh|python)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_commands(page, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples", tmp_path / "examples").parent)
    shutil.copy(TEXT, "calibration.txt")
    for name, sample in STAND_INS.items():
        shutil.copytree(CORPUS / sample, name)
    names = {}
    for language, block in blocks(page):
        if language == "python":
            exec(block, names)
            continue
        for program, *words in filter(None, (shlex.split(line, comments=True) for line in block.splitlines())):
            if program == "torchrun":
                loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
                subprocess.run([sys.executable, "-m", "torch.distributed.run", *words], check=True, env=loopback)
                continue
            result, needs_compiler = cli(*words), words[0] == "compile" and "--dry-run" not in words
            assert (program, result.exit_code) == ("rbln-quant", 3 * needs_compiler), result.output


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
    files = [*(ROOT / "src" / "rbln_quant" / "families").glob("*.py"), ROOT / "tests" / "tiny_models.py"]
    quotes = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / "architecture.md").read_text("utf-8"), re.DOTALL)
    assert quotes and all(any(quote in file.read_text("utf-8") for file in files) for quote in quotes)
