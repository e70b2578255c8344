"""How an option is declared, once: a function's signature, its command's flags and a recipe's keys follow from it."""

import functools
import inspect
import math
import numbers
import os
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeVar

from .errors import UsageError, check_choice, check_count, explained
from .machine import prepare_for_torch

T = TypeVar("T", bound="Options")

TYPE_NAMES = {str: "a string", int: "a whole number", float: "a number", bool: "true or false", dict: "a table"}


def as_tuple(value: object) -> tuple[Any, ...]:
    if isinstance(value, list | tuple):
        return tuple(value)
    return () if value is None else (value,)


@dataclass(frozen=True)
class Option:
    help: str = ""
    choices: Sequence[str] = ()
    least: int | None = None  # of a number
    check: Callable[[Any], object] | None = None  # raises UsageError
    # A recipe file's paths start from its folder. A "path or name" may also be a Hub id, or a program on PATH.
    path: Literal["path", "path or name"] | None = None
    metavar: str | None = None
    aliases: tuple[str, ...] = ()
    argument: bool = False  # positional on the command line
    repeatable: bool = False  # it takes one value or a list of them, and holds a tuple
    gather: Callable[[Any], tuple[Any, ...]] = as_tuple  # which makes that tuple
    commas: bool = False  # a string may hold several of those values, as in "A,B"
    on_command_line: bool = True
    in_recipes: bool = True


@dataclass(frozen=True)
class Declared:
    """An option with the name, types and default of its field."""

    name: str
    option: Option
    annotation: Any
    default: Any

    @property
    def required(self) -> bool:
        return self.default is MISSING

    @property
    def types(self) -> tuple[Any, ...]:
        return typing.get_args(self.annotation) or (self.annotation,)

    def validate(self, value: object) -> None:
        name, least = flag(self.name), self.option.least
        if value is None:
            if self.required:
                raise UsageError(f"{name} is needed. {self.option.help}")
            if type(None) in self.types:
                return
        if self.option.path and hasattr(value, "save_pretrained"):
            raise UsageError(
                f"{self.name} is a {type(value).__name__} in memory, and models are read from files, a "
                "layer at a time. "
                'Run model.save_pretrained("folder"); tokenizer.save_pretrained("folder") and give "folder".'
            )
        if self.option.choices:
            check_choice(name, value, self.option.choices)
        if least is not None and float in self.types:
            if not isinstance(value, numbers.Real) or not least <= float(value) < math.inf:
                raise UsageError(f"{name} must be a number of at least {least}, not {value!r}.")
        elif least is not None:
            check_count(name, value, least)
        if self.option.check:
            self.option.check(value)
        if not any(_is_a(value, kind) for kind in self.types):
            expected = next((TYPE_NAMES[kind] for kind in self.types if kind in TYPE_NAMES), "of another type")
            raise UsageError(f"{name} must be {expected}, not {value!r}.")


def _is_a(value: object, kind: Any) -> bool:
    """A list's items are checked one by one, so none may be a list itself."""
    kind = typing.get_origin(kind) or kind
    if isinstance(value, bool) or kind is Sequence:
        return kind is bool
    return isinstance(value, {Path: os.PathLike, float: numbers.Real}.get(kind, kind))


def declared(kind: type) -> dict[str, Declared]:
    found = {}
    for field in fields(kind):
        annotation, option = typing.get_args(field.type)
        found[field.name] = Declared(name=field.name, option=option, annotation=annotation, default=field.default)
    return found


@dataclass(frozen=True)
class Options:
    """The base of every group of options. Making one validates it."""

    def __post_init__(self) -> None:
        for name, option in declared(type(self)).items():
            if option.option.repeatable:
                object.__setattr__(self, name, option.option.gather(getattr(self, name)))
                for value in getattr(self, name):
                    option.validate(value)
            else:
                option.validate(getattr(self, name))

    def part(self, kind: type[T]) -> T:
        """Another group, with the values that this one has for it."""
        return kind(**{name: getattr(self, name) for name in declared(kind) if hasattr(self, name)})

    def changed(self) -> dict[str, Any]:
        """The values that differ from their defaults."""
        defaults = {name: () if each.option.repeatable else each.default for name, each in declared(type(self)).items()}
        return {name: getattr(self, name) for name, default in defaults.items() if getattr(self, name) != default}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_flags(values: Mapping[str, object]) -> list[str]:
    """Options as they are typed."""
    words = []
    for name, value in values.items():
        for each in value if isinstance(value, list | tuple) else [value]:
            words.append(flag(name))
            if each is not True:
                words.append(str(each))
    return words


P = ParamSpec("P")
Declaration = TypeVar("Declaration", bound=Options)
Result = TypeVar("Result")

OPTIONS_OF: dict[Callable[..., Any], type[Options]] = {}  # for the command line and for recipe files


def command(kind: Callable[P, Declaration]) -> Callable[[Callable[[Declaration], Result]], Callable[P, Result]]:
    def decorate(function: Callable[[Declaration], Result]) -> Callable[P, Result]:
        @explained
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> Result:
            prepare_for_torch()
            return function(kind(*args, **kwargs))

        assert isinstance(kind, type)
        signature, options = inspect.signature(kind), declared(kind)
        parameters = [each.replace(annotation=options[name].annotation) for name, each in signature.parameters.items()]
        returns = function.__annotations__["return"]
        vars(call)["__signature__"] = signature.replace(parameters=parameters, return_annotation=returns)
        OPTIONS_OF[call] = kind
        return call

    return decorate
