"""The options that name a LoRA adapter."""

from dataclasses import dataclass
from typing import Annotated

from ..errors import UsageError
from .declaration import Option, Options
from .groups import PathLike


@dataclass(frozen=True, kw_only=True)
class AdapterOptions(Options):
    adapter: Annotated[
        PathLike | None,
        Option("A LoRA adapter to merge into the source or reference.", path="path or name", metavar="FOLDER_OR_ID"),
    ] = None
    adapter_revision: Annotated[str | None, Option("A Hub adapter's branch, tag or commit.")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.adapter == "":
            raise UsageError("--adapter is empty. Give the adapter's folder or Hub id, or drop the option.")
        if self.adapter_revision and self.adapter is None:
            raise UsageError("--adapter-revision needs --adapter, the adapter's Hub id.")
