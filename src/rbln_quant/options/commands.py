"""Each command's options. Those of the last base class are listed first."""

import os
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from ..declaration import Option, Options
from ..errors import UsageError
from ..targets import SDKS
from ..targets.graph import NPU, GraphOptions
from ..targets.scheme import WEIGHTS, QuantizationConfig
from .groups import (
    DATA_COLUMN,
    MODEL,
    AdapterOptions,
    CalibrationOptions,
    ChatOptions,
    DeviceMemoryOption,
    DeviceOption,
    EffortOption,
    GroupOption,
    HubOptions,
    LayoutOption,
    MachineOptions,
    OverwriteOption,
    PathLike,
    PublishOptions,
    SchemeOptions,
    SeedOption,
)


def _output(text: str) -> Option:
    return Option(text, path="path", aliases=("-o",))


@dataclass(frozen=True)
class InspectOptions(HubOptions, AdapterOptions, LayoutOption, SchemeOptions):
    source: Annotated[PathLike, MODEL]


@dataclass(frozen=True)
class WriteOptions(HubOptions, AdapterOptions, PublishOptions):
    source: Annotated[PathLike, MODEL]
    output: Annotated[PathLike, _output("The folder to write.")]


@dataclass(frozen=True)
class ConvertOptions(WriteOptions, LayoutOption, SchemeOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions(
    WriteOptions,
    DeviceMemoryOption,
    MachineOptions,
    CalibrationOptions,
    EffortOption,
    GroupOption,
    LayoutOption,
    SchemeOptions,
):
    # An empty field, or the default of the base class would be inherited.
    weights: Annotated[str, Option(f"The weights' format: {', '.join(WEIGHTS)}.", choices=WEIGHTS)] = field()


@dataclass(frozen=True)
class CalibrateOptions(
    WriteOptions, DeviceMemoryOption, MachineOptions, CalibrationOptions, LayoutOption, SchemeOptions
):
    pass


@dataclass(frozen=True)
class LoadOptions(HubOptions, AdapterOptions):
    source: Annotated[PathLike, MODEL]
    _: KW_ONLY
    layers: Annotated[int | None, Option("Load only this many, from the first.", least=1)] = None
    quantization: Annotated[QuantizationConfig | dict[str, Any] | None, Option("The scheme to convert to.")] = None


def _check_image(file: object) -> None:
    if not isinstance(file, str | os.PathLike):
        raise UsageError(f"--image must be the path of a file, not a {type(file).__name__}.")
    if not Path(os.path.expanduser(file)).is_file():  # noqa: PTH111
        raise UsageError(f"--image {file} is not a file. Give the path of an image on this machine.")


_IMAGE = Option(
    "An image to put before the prompt. Repeat it for more.",
    check=_check_image,
    path="path",
    metavar="FILE",
    repeatable=True,
)


@dataclass(frozen=True, kw_only=True)
class SamplingOptions(SeedOption):
    max_new_tokens: Annotated[int, Option("Stop after this many.", least=1)] = 64
    chat: Annotated[bool, Option("Send the prompt as a user's message, through the chat template.")] = False
    image: Annotated[PathLike | Sequence[PathLike], _IMAGE] = ()
    temperature: Annotated[float, Option("Sample at this temperature; 0 is greedy.", least=0)] = 0.0
    stream: Annotated[
        Callable[[str], object] | None, Option("Called with each new piece of text.", on_command_line=False)
    ] = None


@dataclass(frozen=True)
class GenerateOptions(HubOptions, DeviceOption, ChatOptions, SamplingOptions):
    checkpoint: Annotated[PathLike, MODEL]
    prompt: Annotated[str, Option(argument=True)]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.chat_flags and not self.chat:
            raise UsageError(f"{self.chat_flags[0]} goes through the chat template: add --chat.")


@dataclass(frozen=True, kw_only=True)
class SdkOptions(Options):
    dry_run: Annotated[bool, Option("Check everything that needs no closed compiler, and write nothing.")] = False
    sdk: Annotated[str | None, Option("optimum-rbln release.  [default: the installed one]", choices=list(SDKS))] = None
    sdk_python: Annotated[
        PathLike | None, Option("The Python that has the SDK.  [default: this one]", path="path or name")
    ] = None


@dataclass(frozen=True)
class CompileOptions(HubOptions, OverwriteOption, SdkOptions, GraphOptions):
    checkpoint: Annotated[PathLike, MODEL]
    output: Annotated[PathLike | None, _output("The folder to write; not used by a dry run.")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.output is None and not self.dry_run:
            raise UsageError("compile needs output, the folder to write (-o), or --dry-run.")


@dataclass(frozen=True)
class ReportOptions(Options):
    checkpoint: Annotated[PathLike, MODEL]
    output: Annotated[PathLike, _output("The page to write.")]
    _: KW_ONLY
    comparison: Annotated[
        PathLike | None,
        Option("What `compare --json` printed.  [default: what `compare --save` left]", path="path", metavar="FILE"),
    ] = None
    overwrite: Annotated[bool, Option("Replace a file that is not a report.", in_recipes=False)] = False


@dataclass(frozen=True)
class RunOptions(OverwriteOption):
    recipe: Annotated[PathLike, Option(path="path", argument=True)]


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
            "NPUs to share the model.  [default: the fewest that fit, in replicas if need be]",
            least=1,
            aliases=("--tensor-parallel-size",),
        ),
    ] = None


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
