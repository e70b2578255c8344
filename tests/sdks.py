"""The Python of each optimum-rbln release. 0.12 is in the test environment; `make test-sdks` provides the others."""

import os
import sys

import pytest


def sdk_python(sdk):
    variable = f"RBLN_PYTHON_{sdk.replace('.', '_')}"
    python = os.environ.get(variable) or (sdk == "0.12" and sys.executable)
    return python or pytest.skip(f"{variable} is not set")
