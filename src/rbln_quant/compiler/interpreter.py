"""Run a task of `sdk` in the SDK's own Python, which need not have this package."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

from ..errors import SdkError
from ..formats.files import local_path
from ..results import Settings

_LAUNCHER = Path(__file__).parents[1] / "sdk" / "launch.py"
HOW_TO_GET = (
    "Install optimum-rbln and rebel-compiler as https://docs.rbln.ai describes (the compiler needs an RBLN portal "
    "account), or point --sdk-python at a Python that has them."
)


class Export(TypedDict):
    """What the vendor's class is called with."""

    checkpoint: str
    architecture: str
    options: Settings
    causal_full_layers: bool
    build: Settings | None  # the arguments of sdk.from_model.load, or None for the vendor's own loader


class Interpreter:
    def __init__(self, python: str | Path | None) -> None:
        found = sys.executable if python is None else shutil.which(local_path(python))
        if not found:
            raise SdkError(f"--sdk-python {python} is not an executable. Give the SDK environment's bin/python.")
        self.python = found
        answer = self.run("probe", {})
        self.version: str | None = answer["version"]
        self.has_compiler: bool = answer["compiler"]

    def run(
        self, task: str, arguments: Mapping[str, object], *, scratch: Path | None = None, show_output: bool = False
    ) -> dict[str, Any]:
        """The SDK's temporary files go below `scratch`, and are removed."""
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            asked, answered = Path(folder) / "request.json", Path(folder) / "answer.json"
            asked.write_text(json.dumps({"task": task, **arguments}))
            environment = os.environ | {"TMPDIR": folder, "HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": "1"}
            process = subprocess.run(
                [self.python, str(_LAUNCHER), str(asked), str(answered)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=2 if show_output else subprocess.PIPE,  # our stdout is for results
                stderr=subprocess.STDOUT,
            )
            last = (process.stdout or b"").decode(errors="replace").strip().rpartition("\n")[2]
            crash = {"error": f"{self.python} ended with status {process.returncode}. {last}"}
            answer = json.loads(answered.read_bytes()) if answered.exists() and not process.returncode else crash
        if "error" in answer:
            raise SdkError(f"The SDK failed: {answer['error']}")
        return answer
