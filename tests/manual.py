"""Reading the manual's commands, and a folder in which they run on tiny models."""

import re
import shlex
import shutil

from support import CORPUS, ROOT, TEXT, family_model

README, WALKTHROUGH = ROOT / "README.md", ROOT / "docs" / "walkthrough.md"
INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A local folder comes before a Hub id of the same name.
STAND_INS = {
    "model": "base-llama",
    "model-gptq": "autoround-gptq-sym",
    "someone/model-FP8": "ct-fp8-kv",
    f"examples/{INSTRUCT}": "base-llama",
}


def blocks(page):
    return re.findall(r"```(sh|python)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def commands(text):
    return list(filter(None, (shlex.split(line, comments=True) for line in text.splitlines())))


def furnished(folder):
    """With the files and models that the manual names."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    shutil.copy(TEXT, folder / "calibration.txt")
    for name, sample in STAND_INS.items():
        shutil.copytree(CORPUS / sample, folder / name)
    shutil.copytree(family_model("llama"), folder / INSTRUCT)  # whose context is long enough for the walkthrough
    (folder / INSTRUCT / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return folder


def run(cli, program, *words):
    """It must succeed, unless it needs the closed compiler, which it must then say."""
    result, needs_compiler = cli(*words), words[0] == "compile" and "--dry-run" not in words
    assert (program, result.exit_code) == ("rbln-quant", 3 * needs_compiler), result.output
    return result
