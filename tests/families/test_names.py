"""A family is data: only its spec and the targets know its name."""

import re

from support import ROOT

NAMES = re.compile(r"\b(llama|mistral|mixtral|qwen|gemma|exaone|granite|idefics|smolvlm|llava|pixtral|ernie|phi)", re.I)
KNOWING = ("families", "targets", "npu_checks")  # the last builds tiny models


def test_no_other_module_names_a_family():
    source = ROOT / "src" / "rbln_quant"
    files = [file for file in source.rglob("*.py") if file.relative_to(source).parts[0] not in KNOWING]
    assert source / "quant" / "solver.py" in files
    assert [
        f"{file.name}: {line}"
        for file in files
        for line in file.read_text().splitlines()
        if NAMES.search(line.replace("mistral-common", ""))
    ] == []
