"""The public functions, one for each command. Heavy imports wait until a function needs them."""

from .checking import generate, inspect, load
from .choosing import plan
from .compiling import compile
from .reporting import report
from .scoring import compare, evaluate
from .verifying import verify
from .writing import calibrate_scales, convert, quantize

__all__ = [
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
    "verify",
]
