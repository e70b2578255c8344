"""The public functions, one for each command. Heavy imports wait until a function needs them."""

from .checking import evaluate, generate, inspect, load
from .choosing import plan
from .compiling import compile
from .reporting import report
from .writing import calibrate_scales, convert, quantize

__all__ = [
    "calibrate_scales",
    "compile",
    "convert",
    "evaluate",
    "generate",
    "inspect",
    "load",
    "plan",
    "quantize",
    "report",
]
