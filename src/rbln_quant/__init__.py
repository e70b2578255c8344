"""Convert, quantize, check and compile language models for Rebellions (RBLN) NPUs. See docs/python.md."""

import importlib
from typing import TYPE_CHECKING, Any

from .api import (
    calibrate_scales,
    compare,
    compile,
    convert,
    evaluate,
    generate,
    inspect,
    load,
    plan,
    quantize,
    report,
    selftest,
    verify,
)
from .errors import RblnQuantError, SdkError, UsageError
from .recipe import run
from .targets.scheme import QuantizationConfig
from .version import __version__

if TYPE_CHECKING:
    from .quant.linear import Fp8Linear, Int4Linear, Int8Linear

__all__ = [
    "Fp8Linear",
    "Int4Linear",
    "Int8Linear",
    "QuantizationConfig",
    "RblnQuantError",
    "SdkError",
    "UsageError",
    "__version__",
    "calibrate_scales",
    "compare",
    "compile",
    "convert",
    "evaluate",
    "generate",
    "inspect",
    "load",
    "plan",
    "quantize",
    "report",
    "run",
    "selftest",
    "verify",
]


def __getattr__(name: str) -> Any:
    """The modules need torch, so they are imported on first use."""
    if name in __all__:
        return getattr(importlib.import_module(".quant.linear", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
