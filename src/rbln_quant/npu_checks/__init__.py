"""`selftest`: tiny models on a real NPU, each built to show one claim that is otherwise only inferred."""

from .run import selftest

__all__ = ["selftest"]
