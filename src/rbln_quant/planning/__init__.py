"""Decide what happens to every tensor, and raise every foreseeable error, before the long work starts."""

from .as_stored import plan_as_stored
from .plan import Plan, make_plan

__all__ = ["Plan", "make_plan", "plan_as_stored"]
