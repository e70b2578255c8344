"""A family is data: only its spec and the targets know its name."""

import re

from support import ROOT

NAMES = re.compile(r"\b(llama|mistral|mixtral|qwen|gemma|exaone|granite|idefics|smolvlm|llava|pixtral|ernie|phi)", re.I)
KNOWING = {"families", "targets", "claims.py"}  # the last builds tiny models


def test_no_other_module_names_a_family():
    source = ROOT / "src" / "rbln_quant"
    files = [file for file in source.rglob("*.py") if not KNOWING & set(file.relative_to(source).parts)]
    assert source / "quant" / "solver.py" in files
    assert [
        f"{file.name}: {line}"
        for file in files
        for line in file.read_text().splitlines()
        if NAMES.search(line.replace("mistral-common", ""))
    ] == []


def test_only_quant_the_targets_and_the_producers_compare_a_formats_name():
    comparison = re.compile(r'(==|!=| in [({[]) ?"(int[248]|fp(4|8|16)|e\dm\d\w*|[nm][vx]fp4)"')
    files = [file for file in (ROOT / "src").rglob("*.py") if not {"quant", "targets", "producers"} & set(file.parts)]
    assert comparison.search('if dtype == "fp8":') and files
    assert [
        f"{file.name}: {line}" for file in files for line in file.read_text().splitlines() if comparison.search(line)
    ] == []
