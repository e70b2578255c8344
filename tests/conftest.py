import gc
import subprocess
import sys

import pytest
from click.testing import CliRunner
from sdks import WarmSubprocess

from rbln_quant.cli import main
from rbln_quant.compiler import interpreter


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that torch and transformers have defined


@pytest.fixture(autouse=True)
def warm_sdk(monkeypatch):
    monkeypatch.setattr(interpreter, "subprocess", WarmSubprocess())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def source(tmp_path):
    """Where a test puts the checkpoint that it builds."""
    return tmp_path / "source"


@pytest.fixture
def cli():
    """Runs the command in this process. An exception that would be a traceback fails the test."""
    return lambda *words: CliRunner().invoke(main, list(map(str, words)), "", catch_exceptions=False)


@pytest.fixture
def refused(cli, out):
    """Checks that writing `out` ends with status 1, a message holding each phrase, and no output."""

    def check(words, *phrases):
        result = cli(*words, "-o", out)
        assert result.exit_code == 1, result.output
        assert all(phrase in result.stderr for phrase in phrases), result.stderr
        assert not result.stdout
        assert not out.exists()

    return check


@pytest.fixture(scope="session")
def bare_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    return folder / "bin" / "python"
