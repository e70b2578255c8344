"""Decide what happens to every tensor, and raise every foreseeable error, before the long work starts."""

from .plan import CALIBRATE, CONVERT, QUANTIZE, Plan, Preset
from .planner import make_plan

__all__ = ["CALIBRATE", "CONVERT", "QUANTIZE", "Plan", "Preset", "make_plan"]
