"""The options of `plan`."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from .declaration import Option
from .groups import MODEL, NPU, HubOptions, PathLike

DEFAULT_LENGTH = 4096


@dataclass(frozen=True)
class PlanOptions(HubOptions):
    source: Annotated[PathLike, MODEL]
    _: KW_ONLY
    npu: Annotated[str, NPU]
    max_seq_len: Annotated[
        int | None, Option(f"Tokens in each sequence, prompt and answer.  [default: up to {DEFAULT_LENGTH}]", least=1)
    ] = None
    batch_size: Annotated[int | None, Option("Sequences that run together.  [default: 1]", least=1)] = None
    num_devices: Annotated[
        int | None,
        Option(
            "NPUs to share the model.  [default: the fewest that fit]", least=1, aliases=("--tensor-parallel-size",)
        ),
    ] = None
