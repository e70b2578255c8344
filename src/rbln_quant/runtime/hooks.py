"""Look into a forward pass, cut it short, or skip a part whose result is known."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


@contextmanager
def watching_input(module: nn.Module, see: Callable[[Tensor], object]) -> Iterator[None]:
    def hook(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        see(inputs[0])

    with module.register_forward_pre_hook(hook):
        yield


@contextmanager
def watching_output(module: nn.Module, see: Callable[[Any], object]) -> Iterator[None]:
    def hook(_: nn.Module, inputs: object, output: object) -> None:
        see(output)

    with module.register_forward_hook(hook):
        yield


class _ReachedError(Exception):
    """Ends a forward pass."""


def input_of(module: nn.Module, forward: Callable[[], object]) -> Tensor:
    """Run `forward` only until it calls `module`, and return what it passes."""
    seen = []

    def stop(values: Tensor) -> None:
        seen.append(values)
        raise _ReachedError

    try:
        with watching_input(module, stop):
            forward()
    except _ReachedError:
        return seen[0]
    raise AssertionError(f"the forward pass never reached its {type(module).__name__}")


@contextmanager
def replaying(module: nn.Module, output: object) -> Iterator[None]:
    """Have a module return `output` without computing it."""
    module.forward = lambda *args, **kwargs: output
    try:
        yield
    finally:
        del module.forward
