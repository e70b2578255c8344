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
    """Run `forward` only until it calls `module`, and return the first thing that it passes."""
    return inputs_of(module, forward)[0]


def inputs_of(module: nn.Module, forward: Callable[[], object]) -> tuple[Tensor, ...]:
    seen = []

    def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        seen.append(inputs)
        raise _ReachedError

    try:
        with module.register_forward_pre_hook(stop):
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
