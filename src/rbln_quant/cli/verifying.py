"""The commands for a machine that has an NPU."""

from typing import Any

from .. import api, npu_checks
from ..reporting.hardware_checks import recorded, selftested, verified
from .parameters import command_for
from .terminal import show


@command_for(api.verify)
def verify(as_json: bool, **arguments: Any) -> None:
    """Say whether a running server computes this folder's model.

    Give the folder as it was before any compiling, since the simulator needs its weights.

    \b
    Examples:
      rbln-quant verify ready --url http://localhost:8000 --save
      rbln-quant verify compiled --url http://localhost:8000 --record answers.json
      rbln-quant verify ready --recording answers.json
    """
    show(api.verify(**arguments), recorded if arguments["record"] else verified, as_json, "verification")


@command_for(npu_checks.selftest)
def selftest(as_json: bool, **arguments: Any) -> None:
    """Check on a real NPU what rbln-quant could only infer.

    \b
    Example:
      rbln-quant selftest --npu RBLN-CA22 --sdk-python sdk/bin/python
    """
    show(npu_checks.selftest(**arguments), selftested, as_json, "selftest")
