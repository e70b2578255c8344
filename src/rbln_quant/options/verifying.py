"""The options of the commands that ask real hardware: `verify` and `selftest`."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated
from urllib.parse import urlsplit

from ..errors import UsageError
from .declaration import Option, Options
from .groups import DATA_COLUMN, MODEL, NPU, HubOptions, MachineOptions, PathLike

API_KEY = "VLLM_API_KEY"  # the variable that `vllm serve` reads too
_FOR_A_SERVER = ("record", "model", "data", "data_column", "seq_len")


def _check_url(url: object) -> None:
    try:
        parts = urlsplit(str(url))
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UsageError("--url must be the server's address, such as http://localhost:8000.")
    if parts.username is not None or parts.query or parts.fragment:
        raise UsageError(f"--url takes no password and no query. Give an API key in the variable {API_KEY}.")


@dataclass(frozen=True)
class VerifyOptions(HubOptions, MachineOptions):
    checkpoint: Annotated[PathLike, MODEL]
    _: KW_ONLY
    url: Annotated[str | None, Option(f"The running server. Its key, if any, is ${API_KEY}.", check=_check_url)] = None
    model: Annotated[str | None, Option("The server's name for the model.  [default: its only one]")] = None
    record: Annotated[
        PathLike | None, Option("Only save the server's answers here; needs no torch.", path="path", metavar="FILE")
    ] = None
    recording: Annotated[
        PathLike | None, Option("Score what --record saved, in place of --url.", path="path", metavar="FILE")
    ] = None
    data: Annotated[PathLike | None, Option("Your own prompts or chats.  [default: built-in ones]", path="path")] = None
    data_column: Annotated[str | None, DATA_COLUMN] = None
    seq_len: Annotated[
        int | None, Option("Tokens in the long prompt.  [default: a cache block and a prefill chunk]", least=2)
    ] = None
    timeout: Annotated[float, Option("Seconds to wait for each answer.", least=0)] = 300.0
    tolerance: Annotated[float, Option("The gap allowed, in multiples of what bfloat16 causes.", least=0)] = 1.5
    save: Annotated[bool, Option("Record the result in the checkpoint, for its report.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.url is None) == (self.recording is None):
            raise UsageError("verify needs either --url, a running server, or --recording, its saved answers.")
        if self.recording and (given := [name for name in _FOR_A_SERVER if getattr(self, name) is not None]):
            raise UsageError(f"--{given[0].replace('_', '-')} is for asking a server: drop it, or use --url.")
        if self.record and self.save:
            raise UsageError("--record scores nothing, so there is no result to --save. Save with --recording.")
        if self.data_column and self.data is None:
            raise UsageError("--data-column needs --data, the file that has the column.")


@dataclass(frozen=True, kw_only=True)
class SelftestOptions(Options):
    npu: Annotated[str, NPU]
    output: Annotated[PathLike, Option("Where to save the result.", path="path", aliases=("-o",))] = (
        "rbln-quant-selftest.json"
    )
    sdk_python: Annotated[
        PathLike | None, Option("The Python that has the SDK.  [default: this one]", path="path or name")
    ] = None
