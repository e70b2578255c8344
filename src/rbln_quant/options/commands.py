"""Each command's options. Those of the last base class are listed first."""

import os
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Annotated, Any

from ..errors import UsageError
from ..scheme import WEIGHTS, QuantizationConfig
from ..targets import SDKS
from .adapter import AdapterOptions
from .declaration import Option, Options
from .groups import (
    DATA_COLUMN,
    MODEL,
    CalibrationOptions,
    DeviceOption,
    EffortOption,
    GraphOptions,
    HubOptions,
    LayoutOption,
    MachineOptions,
    OverwriteOption,
    PathLike,
    PublishOptions,
    SchemeOptions,
    SeedOption,
    WindowOption,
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
class QuantizeOptions(WriteOptions, MachineOptions, CalibrationOptions, EffortOption, LayoutOption, SchemeOptions):
    # An empty field, or the default of the base class would be inherited.
    weights: Annotated[str, Option(f"The weights' format: {', '.join(WEIGHTS)}.", choices=WEIGHTS)] = field()


@dataclass(frozen=True)
class CalibrateOptions(WriteOptions, MachineOptions, CalibrationOptions, LayoutOption, SchemeOptions):
    pass


@dataclass(frozen=True)
class LoadOptions(HubOptions, AdapterOptions):
    source: Annotated[PathLike, MODEL]
    _: KW_ONLY
    layers: Annotated[int | None, Option("Load only this many, from the first.", least=1)] = None
    quantization: Annotated[QuantizationConfig | dict[str, Any] | None, Option("The scheme to convert to.")] = None


@dataclass(frozen=True, kw_only=True)
class ScoringOptions(WindowOption):
    data: Annotated[PathLike, Option("Text to score; not the text used for calibration.", path="path")]
    data_column: Annotated[str | None, DATA_COLUMN] = None
    reference: Annotated[
        PathLike | None, Option("The float model, or the checkpoint that was converted.", path="path or name")
    ] = None
    reference_revision: Annotated[str | None, Option("A Hub reference's branch, tag or commit.")] = None
    samples: Annotated[int, Option("Evenly spaced windows to score.", least=1, aliases=("--windows",))] = 16
    max_kl: Annotated[float | None, Option("Exit with status 1 if KL is above this.", least=0)] = None
    min_cosine: Annotated[
        float | None, Option("For an embedding model: exit with status 1 if the cosine is below this.", least=0)
    ] = None
    save: Annotated[bool, Option("Record the result in the checkpoint, for its model card and report.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_kl is not None and self.reference is None:
            raise UsageError("--max-kl needs --reference, the model to measure KL from.")
        if self.min_cosine is not None and self.reference is None:
            raise UsageError("--min-cosine needs --reference, the model whose embeddings to compare with.")


@dataclass(frozen=True)
class EvaluateOptions(HubOptions, AdapterOptions, MachineOptions, ScoringOptions):
    checkpoint: Annotated[PathLike, MODEL]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.adapter is not None and self.reference is None:
            raise UsageError("--adapter needs --reference, the base model to merge it into.")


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
    overwrite: Annotated[bool, Option("Replace a file that is not a report.", in_recipes=False)] = False


@dataclass(frozen=True)
class RunOptions(OverwriteOption):
    recipe: Annotated[PathLike, Option(path="path", argument=True)]
