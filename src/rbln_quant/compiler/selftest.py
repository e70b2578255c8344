"""Test every claim, each in a process of its own, so that a crash of the compiler fails only that one."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ..errors import SdkError
from ..formats.files import check_result_file, local_path, write_json
from ..options.commands import SelftestOptions
from ..progress import log
from ..results import Claim, Selftest
from ..targets import DEFAULT_SDK, npu_named, sdk_for_version
from ..version import __version__
from .interpreter import HOW_TO_GET, Interpreter

if TYPE_CHECKING:
    from .claims import Check


def _versions(interpreter: Interpreter, npu: str) -> dict[str, str | None]:
    """Of the SDK's packages, once they and the NPU are known to be there."""
    if not (interpreter.version and interpreter.has_compiler):
        missing = "rebel-compiler" if interpreter.version else "optimum-rbln"
        raise SdkError(f"selftest needs the SDK and an NPU, but {interpreter.python} has no {missing}. {HOW_TO_GET}")
    if sdk_for_version(interpreter.version).sdk != DEFAULT_SDK:
        raise SdkError(f"selftest needs optimum-rbln {DEFAULT_SDK} or later, not {interpreter.version}. {HOW_TO_GET}")
    found = interpreter.run("machine", {})
    if not found["npu"]:
        raise SdkError("selftest needs an NPU, and the SDK finds none. Check the driver with rbln-stat.")
    if found["npu"] != npu:
        raise SdkError(f"This machine's first NPU is {found['npu']}, not {npu}. Pass --npu {found['npu']}.")
    return found["versions"]


@contextmanager
def _quietly() -> Iterator[None]:
    """Without the status lines of making a tiny model."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def _tested(check: "Check", earlier: dict[str, Claim], interpreter: Interpreter, npu: str) -> Claim:
    from .claims import TOLERANCE

    needed = check.by_default and (npu_named(npu).fp8 or not check.uses_fp8)
    claim = Claim(name=check.name, status="not run", statement=check.statement, needed=needed, detail="")
    if check.after and earlier[check.after]["status"] != "holds":
        return {**claim, "detail": f"it needs {check.after}"}
    log.info("Testing %s.", check.name)
    try:
        with _quietly():
            error = check.test(interpreter, npu)
    except SdkError as failure:
        return {**claim, "status": "fails", "detail": str(failure)}
    return {**claim, "status": "holds" if error <= TOLERANCE else "fails", "detail": f"relative error {error:.2g}"}


def check_claims(options: SelftestOptions) -> Selftest:
    output, interpreter = local_path(options.output), Interpreter(options.sdk_python)
    versions = _versions(interpreter, options.npu)
    check_result_file(output, "rbln_quant_selftest")

    from .claims import CHECKS

    claims: dict[str, Claim] = {}
    for check in CHECKS:
        claims[check.name] = _tested(check, claims, interpreter, options.npu)
    failures = [name for name, claim in claims.items() if claim["needed"] and claim["status"] == "fails"]
    result = Selftest(
        npu=options.npu,
        versions={"rbln-quant": __version__, **versions},
        claims=list(claims.values()),
        failures=failures,
        passed=not failures,
    )
    write_json(output, {"rbln_quant_selftest": 1, **result})
    return {**result, "output": str(output)}
