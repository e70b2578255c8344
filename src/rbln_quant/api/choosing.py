"""The function that says which schemes fit which devices."""

from ..compiler.choosing import choose
from ..formats.outline import read_outline
from ..options.choosing import PlanOptions
from ..results import Choices
from .command import command


@command(PlanOptions)
def plan(options: PlanOptions) -> Choices:
    """From config.json alone: each scheme that the NPU takes, the devices that it needs, and which one to use."""
    return choose(read_outline(options.source, options), options)
