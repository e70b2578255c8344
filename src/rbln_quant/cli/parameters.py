"""A command's arguments and flags, from the options that its function declares."""

import inspect
from collections.abc import Callable
from typing import Any

import click

from ..declaration import OPTIONS_OF, Declared, as_tuple, declared, flag


def json_flag() -> click.Option:
    return click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON.")


def _type_of(field: Declared) -> click.ParamType:
    if field.option.choices:
        return click.Choice(field.option.choices)
    if field.option.path:
        return click.Path(readable=False)  # completes as a path; the library explains what is wrong with one
    if str in field.types:
        return click.STRING
    return click.FLOAT if float in field.types else click.IntRange(min=field.option.least)


def _only_value(context: click.Context, parameter: click.Parameter, values: tuple[Any, ...]) -> Any:
    """Left to itself, click keeps the last."""
    if len(set(values)) > 1:
        raise click.BadParameter(f"it is given twice, as {values[0]} and as {values[-1]}. Keep one.")
    return values[0] if values else None


def _parameter(field: Declared) -> click.Parameter:
    option = field.option
    if option.argument:
        return click.Argument([field.name], type=_type_of(field), nargs=-1 if option.repeatable else 1, required=True)
    names = [flag(field.name), *option.aliases, field.name]
    if bool in field.types and field.default is None:
        switch = [f"{names[0]}/--no-{names[0][2:]}", field.name]
        return click.Option(switch, multiple=True, default=(), callback=_only_value, help=option.help)
    if bool in field.types:
        return click.Option(names, is_flag=True, help=option.help)
    settings: dict[str, Any] = {"required": True}
    if not field.required:
        settings = {"default": as_tuple(field.default), "show_default": field.default not in (None, ())}
    settings |= {"multiple": True, "callback": None if option.repeatable else _only_value}
    return click.Option(names, type=_type_of(field), metavar=option.metavar, help=option.help, **settings)


def command_for(function: Callable[..., Any]) -> Callable[[Callable[..., None]], click.Command]:
    """Make a command that takes the function's options, and --json."""
    fields = declared(OPTIONS_OF[function])
    in_order = [fields[name] for name in inspect.signature(function).parameters]
    parameters = [_parameter(field) for field in in_order if field.option.on_command_line]
    return click.command(params=[*parameters, json_flag()])
