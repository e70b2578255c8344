"""Decide what happens to every tensor, and raise every foreseeable error, before the long work starts."""

from .plan import Plan
from .planner import make_plan
from .presets import CALIBRATE, CONVERT, QUANTIZE, Preset

__all__ = ["CALIBRATE", "CONVERT", "QUANTIZE", "Plan", "Preset", "make_plan"]
