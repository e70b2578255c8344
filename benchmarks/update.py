"""Run every benchmark, and put its table into docs/benchmarks.md, below the comment that names it."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "benchmarks.md"
KINDS = "{texts}/encyclopaedia.txt {texts}/fiction.txt {texts}/maths.jsonl {texts}/code.txt"
SMALL, MEDIUM, LARGE = (f"--model HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
PEER = "--peer-python {peer}"
ABLATION = "ablation.py {texts}/choosing.txt --work {work}/ablation"
AT_SIZE = f"texts.py {LARGE} --samples 32 {PEER} --only balanced|peer --work {{work}}"
LARGE_OUTPUTS = "{work}/SmolLM2-1.7B-Instruct-all"
# Each table's commands. The last one prints it.
TABLES = {
    "int4": [f"texts.py {KINDS} --own {{texts}}/calibration.txt {PEER} --work {{work}}"],
    "int4 at size": [f"{AT_SIZE} {KINDS} {{texts}}/korean.txt --windows 3"],
    "lambada at size": [AT_SIZE, f"lambada.py {{texts}}/lambada.jsonl {LARGE_OUTPUTS} {LARGE} --count 150"],
    "answers at size": [AT_SIZE, f"answers.py {{texts}}/fiction.txt {LARGE_OUTPUTS}"],
    "lambada": [
        f"texts.py {MEDIUM} --samples 16 --only balanced|peer {PEER} --work {{work}}",
        "lambada.py {texts}/lambada.jsonl {work}/SmolLM2-360M-Instruct-all --count 500",
    ],
    "8 bits": [f"accuracy.py {{texts}}/calibration.txt {{texts}}/encyclopaedia.txt {PEER} --work {{work}}"],
    "int4 ablation": [f"{ABLATION} {MEDIUM} --layers 4"],
    "nvfp4": [f"nvfp4.py {{texts}}/encyclopaedia.txt --windows 8 {PEER} --work {{work}}"],
    "serving": ["serving.py {texts}/encyclopaedia.txt --work {work}"],
    "speed": [f"speed.py {{texts}}/calibration.txt {PEER} --only disk rounding calibration layer --work {{work}}"],
    "speed without bf16": [f"speed.py {{texts}}/calibration.txt {PEER} --only calibration --no-bf16 --work {{work}}"],
    "operations": ["operations.py"],
}


def table(commands, **places):
    for command in commands:
        script, *words = (word.format(**places) for word in command.split())
        printed = subprocess.run([sys.executable, HERE / script, *words], check=True, stdout=subprocess.PIPE, text=True)
    return printed.stdout


def put(name, rows):
    marker = f"<!-- {name} -->\n"
    page, found = re.subn(re.escape(marker) + r"(\|.*\n)*", lambda _: marker + rows, PAGE.read_text("utf-8"))
    if found != 1:
        sys.exit(f"{PAGE} needs exactly one {marker}")
    PAGE.write_text(page, "utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="a folder with the files that the page lists")
    parser.add_argument("--peer-python", default=".venv-peer/bin/python", help="a Python with llm-compressor")
    parser.add_argument("--only", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--work", type=Path, help="for outputs that a second run reuses  [default: out/COMMIT]")
    args = parser.parse_args()
    commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=HERE, text=True).strip()
    for name in args.only:
        rows = table(TABLES[name], texts=args.texts, peer=args.peer_python, work=args.work or Path("out") / commit)
        print(rows)
        put(name, rows)


if __name__ == "__main__":
    main()
