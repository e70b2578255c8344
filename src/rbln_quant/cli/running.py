"""The commands that drive something else: the SDK, a recipe file, or the shell."""

from typing import Any

import click
from click.shell_completion import get_completion_class

from .. import api, workflow
from ..reporting import summaries
from ..reporting.recipes import ran
from .parameters import command_for, json_flag
from .terminal import show


@command_for(api.compile)
def compile(as_json: bool, **arguments: Any) -> None:
    """Check the options, then have the SDK write .rbln files.

    \b
    Examples:
      rbln-quant compile ready --npu RBLN-CA22 --dry-run
      rbln-quant compile ready -o compiled --npu RBLN-CR03 --max-seq-len 65536 --sdk-python sdk/bin/python
    """
    show(api.compile(**arguments), summaries.compiled, as_json)


@command_for(workflow.run)
def run(as_json: bool, **arguments: Any) -> None:
    """Run a recipe file's steps, skipping what is up to date.

    \b
    Example:
      rbln-quant run examples/atom-int4.toml
    """
    result = workflow.run(**arguments)
    notes = [f"[{step['step']}] {note}" for step in result["steps"] for note in step["result"].get("notes", [])]
    show({**result, "notes": notes}, ran, as_json)


@click.command(params=[click.Argument(["shell"], type=click.Choice(["bash", "zsh", "fish"])), json_flag()])
def completion(shell: str, as_json: bool) -> None:
    """Print a shell's completion script.

    \b
    Examples:
      eval "$(rbln-quant completion bash)"
      rbln-quant completion fish | source
    """
    kind = get_completion_class(shell)
    assert kind
    script = kind(click.get_current_context().find_root().command, {}, "rbln-quant", "_RBLN_QUANT_COMPLETE").source()
    show({"shell": shell, "script": script}, lambda result: result["script"].splitlines(), as_json)
