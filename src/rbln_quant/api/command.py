"""A public function takes the fields of its options as arguments."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from ..errors import explained
from ..formats.checkpoint import Checkpoint, open_checkpoint
from ..options.adapter import AdapterOptions
from ..options.declaration import Options, declared
from ..options.groups import HubOptions, PathLike

P = ParamSpec("P")
Declaration = TypeVar("Declaration", bound=Options)
Result = TypeVar("Result")

OPTIONS_OF: dict[Callable[..., Any], type[Options]] = {}  # for the command line and for recipe files


def command(kind: Callable[P, Declaration]) -> Callable[[Callable[[Declaration], Result]], Callable[P, Result]]:
    def decorate(function: Callable[[Declaration], Result]) -> Callable[P, Result]:
        @explained
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> Result:
            return function(kind(*args, **kwargs))

        assert isinstance(kind, type)
        signature, options = inspect.signature(kind), declared(kind)
        parameters = [each.replace(annotation=options[name].annotation) for name, each in signature.parameters.items()]
        returns = function.__annotations__["return"]
        vars(call)["__signature__"] = signature.replace(parameters=parameters, return_annotation=returns)
        OPTIONS_OF[call] = kind
        return call

    return decorate


def open_model(name: PathLike, hub: HubOptions) -> Checkpoint:
    """With the adapter that the options name, if they have one. `options.part(HubOptions)` leaves it out."""
    given = hub.part(AdapterOptions)
    return open_checkpoint(
        name,
        revision=hub.revision,
        cache_dir=hub.cache_dir,
        adapter=given.adapter,
        adapter_revision=given.adapter_revision,
        local_files_only=hub.local_files_only,
    )
