"""The command to run before a model is downloaded."""

from typing import Any

from .. import api
from ..reporting.plan_summary import planned
from .parameters import command_for
from .terminal import show


@command_for(api.plan)
def plan(as_json: bool, **arguments: Any) -> None:
    """Say which schemes fit which NPUs, from config.json alone.

    \b
    Examples:
      rbln-quant plan someone/model-70B --npu RBLN-CA22 --max-seq-len 8192 --batch-size 4
      rbln-quant plan ./model/config.json --npu RBLN-CR03 --num-devices 1 --json
    """
    show(api.plan(**arguments), planned, as_json)
