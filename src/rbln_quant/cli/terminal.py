"""Results to stdout; status lines, notes and errors to stderr."""

import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import click

from ..errors import RblnQuantError
from ..progress import log


def _plain(text: str) -> str:
    """Names come from checkpoints, so control characters in them must not reach the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text)


def write(text: str) -> None:
    """Text whose line breaks are its own."""
    click.echo(_plain(text), nl=False)


def say(*lines: str, err: bool = False) -> None:
    """A line break inside a line comes from a name, and must not start a line that looks like ours."""
    for line in lines:
        click.echo(_plain(line).replace("\n", "\\n"), err=err)


class _StatusLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), err=True)


class Commands(click.Group):
    """Lists commands in the order of use, and ends our errors with their message and status."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
        if not sys.stderr.isatty():
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        handler, level = _StatusLines(), log.level
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        try:
            return super().invoke(ctx)
        except RblnQuantError as error:
            say(f"Error: {error}", err=True)
            ctx.exit(error.exit_status)
        except KeyboardInterrupt:
            say("", "Interrupted. The same command continues from the last finished layer or step.", err=True)
            ctx.exit(130)
        finally:
            log.removeHandler(handler)
            log.setLevel(level)


def show(
    result: Mapping[str, Any], summary: Callable[[Any], Iterable[str]], as_json: bool, check: str = "evaluation gate"
) -> None:
    if os.environ.get("RANK", "0") != "0" and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        return
    for note in result.get("notes", []):
        say(f"note: {note}", err=True)
    say(*json.dumps(result, indent=2).splitlines() if as_json else summary(result))
    if not result.get("passed", True):
        scores: Any = result["steps"][-1]["result"] if "steps" in result else result
        raise RblnQuantError(f"The {check} failed: {'; '.join(scores['failures'])}.")
