"""`run`: the steps of a recipe file in sequence."""

from .steps import run

__all__ = ["run"]
