"""Fail if help, `inspect` or planning imports anything heavy when it runs. Part of `make lint`."""

import sys
import tarfile
import tempfile
from pathlib import Path

from click.testing import CliRunner

from rbln_quant.cli import main

HEAVY = {"torch", "transformers", "numba", "numpy", "huggingface_hub"}
CORPUS = Path(__file__).parent.parent / "tests" / "fixtures" / "corpus.tar.xz"

with tempfile.TemporaryDirectory() as folder, tarfile.open(CORPUS) as archive:
    archive.extractall(folder, filter="data")
    lines = [["--help"], *([name, "--help"] for name in main.commands)]
    lines += [["inspect", str(config.parent)] for config in sorted(Path(folder).glob("*/config.json"))]
    lines += [["plan", str(base), "--npu", "RBLN-CR03"] for base in sorted(Path(folder).glob("base-*"))]
    for words in lines:
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        if result.exit_code:
            sys.exit(f"rbln-quant {' '.join(words)} failed:\n{result.output}")
        if imported := HEAVY & sys.modules.keys():
            sys.exit(f"rbln-quant {' '.join(words)} imports {', '.join(sorted(imported))}.")
print(f"{len(lines)} light commands import nothing heavy.")
