"""The terminal experience."""

import json
import os
import pty
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support import CORPUS, TEXT, command, edited

from rbln_quant import progress
from rbln_quant.cli import main


@pytest.mark.parametrize("name", main.commands)
def test_each_command_has_json_and_examples_that_parse(name, cli):
    text = cli(name, "--help").stdout
    examples = [shlex.split(line)[2:] for line in text.splitlines() if line.strip().startswith(f"rbln-quant {name} ")]
    assert "--json" in text and examples
    for words in examples:
        main.commands[name].make_context(name, words[: words.index("|")] if "|" in words else words)


def test_summaries_lead_from_one_command_to_the_next(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    edited("ct-fp8-kv", tmp_path / "my model; echo $HOME")
    words = ["inspect", "my model; echo $HOME"]
    for expected in ("convert", "compile"):
        result = cli(*words)
        assert result.exit_code == 0, result.output
        program, *words = shlex.split(result.stdout.splitlines()[-1])
        assert (program, words[0]) == ("rbln-quant", expected)
    assert cli(*words).exit_code == 3  # valid, up to the missing compiler


def test_json_is_all_that_stdout_holds(cli, out):
    runs = {
        "quantization": ["convert", CORPUS / "quark-fp8-kv", "-o", out],
        "format": ["inspect", out],
        "perplexity": ["evaluate", out, "--data", TEXT, "--samples", 1],
        "text": ["generate", out, "The", "--max-new-tokens", 2],
        "verdict": ["report", out, "-o", out / "report.html"],
    }
    for key, words in runs.items():
        assert json.loads(cli(*words, "--json").stdout)[key]


@pytest.mark.parametrize(
    "words", [["quantize"], ["convert", "--npu", "H100"], ["quantize", "--weights", "int8", "--max-memory", "lots"]]
)
def test_usage_errors(words, cli, out):
    assert cli(*words, CORPUS / "ct-fp8-kv", "-o", out).exit_code == 2


def test_a_log_file_gets_plain_lines_with_the_time_left(cli, out, monkeypatch):
    monkeypatch.setattr(progress, "_BETWEEN_LINES", 0)
    result = cli("convert", CORPUS / "ct-fp8-kv", "-o", out, "--json")
    assert json.loads(result.stdout)["output"]
    assert re.search(r"^Writing: 1 of 4 steps, about [\d:]+ left\.$", result.stderr, re.M)
    assert b"\r" not in result.stderr_bytes and "%|" not in result.stderr


def test_a_terminal_gets_a_bar(out):
    words = ["convert", CORPUS / "ct-fp8-kv", "-o", out]
    screen, terminal = pty.openpty()
    subprocess.run(
        command(*words), stderr=terminal, check=True, env=os.environ | {"TQDM_NCOLS": "80", "TQDM_NROWS": "24"}
    )
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while piece := os.read(screen, 4096):
            shown += piece
    assert b"%|" in shown and b"left" in shown


def test_control_characters_from_a_checkpoint_do_not_reach_the_terminal(source, cli):
    (edited("ct-fp8-kv", source) / "\x1b]0;title\x07.txt").touch()
    assert "\N{REPLACEMENT CHARACTER}]0;title" in cli("inspect", source).stdout


def test_bash_completes_an_options_values():
    script = """eval "$(rbln-quant completion bash)"; COMP_WORDS=(rbln-quant quantize --weights i); COMP_CWORD=3
    _rbln_quant_completion rbln-quant; echo "${COMPREPLY[@]}" """
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=os.environ | path, text=True) == "int4 int8\n"
