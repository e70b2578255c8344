"""Each command's options. Those of the last base class are listed first."""

import os
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Annotated, Any

from ..errors import UsageError
from ..targets import SDKS
from ..targets.scheme import WEIGHTS, QuantizationConfig
from .adapter import AdapterOptions
from .declaration import Option, Options
from .groups import (
    MODEL,
    CalibrationOptions,
    DeviceMemoryOption,
    DeviceOption,
    EffortOption,
    GraphOptions,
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
class GenerateOptions(HubOptions, DeviceOption, SamplingOptions):
    checkpoint: Annotated[PathLike, MODEL]
    prompt: Annotated[str, Option(argument=True)]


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
