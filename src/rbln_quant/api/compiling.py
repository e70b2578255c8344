"""The function that hands a model to the SDK."""

from ..options.commands import CompileOptions
from ..results import Compilation
from .command import command, open_model


@command(CompileOptions)
def compile(options: CompileOptions) -> Compilation:
    """Check the options, then have the SDK compile into `output`. A dry run writes nothing and needs no compiler."""
    from ..compiler.handoff import compile_checkpoint

    return compile_checkpoint(open_model(options.checkpoint, options), options)
