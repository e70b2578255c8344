"""The options that several commands share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from ..declaration import Option, Options, declared, flag
from ..errors import UsageError
from ..machine import default_memory
from ..quant.formats import FP8, INT8
from ..sizes import parse_size
from ..targets import DEFAULT_SDK, GROUP_SIZES, LAYOUTS, SDKS
from ..targets.graph import NPU
from ..targets.scheme import ACTIVATIONS, KV_CACHES, WEIGHTS
from .data import BUILTIN, InMemory, data_sources, gather_data

PathLike = str | Path

EFFORTS = ("fast", "balanced", "best")
OBSERVERS = ("minmax", "percentile", "mse")
DEFAULT_SEQ_LEN = 512

MODEL = Option(path="path or name", argument=True, in_recipes=False)
DATA_COLUMN = Option("The column to read, if not text, messages or input_ids.", metavar="NAME")


@dataclass(frozen=True, kw_only=True)
class HubOptions(Options):
    revision: Annotated[str | None, Option("A Hub model's branch, tag or commit.", in_recipes=False)] = None
    cache_dir: Annotated[PathLike | None, Option("Where Hub downloads are kept.", path="path")] = None
    local_files_only: Annotated[bool, Option("Use the Hub cache and never the network.")] = False


@dataclass(frozen=True, kw_only=True)
class SchemeOptions(Options):
    """None leaves a choice to the planner."""

    weights: Annotated[
        str | None, Option("The weights' format.  [default: the nearest to the source's]", choices=WEIGHTS)
    ] = None
    activations: Annotated[str | None, Option("[default: the source's, where they can run]", choices=ACTIVATIONS)] = (
        None
    )
    kv_cache: Annotated[str | None, Option("[default: the source's, where it can run]", choices=KV_CACHES)] = None
    npu: Annotated[str | None, NPU] = None
    sdk: Annotated[str, Option("optimum-rbln release.", choices=list(SDKS))] = DEFAULT_SDK


@dataclass(frozen=True, kw_only=True)
class LayoutOption(Options):
    layout: Annotated[
        str | None,
        Option(
            "optimum: for compile and transformers. vllm: packed, for vllm-rbln's native path and GPUs.  "
            "[default: the one that serves the model quantized on --npu; else optimum, if it takes the model]",
            choices=LAYOUTS,
        ),
    ] = None
    keep_float: Annotated[
        str | Sequence[str],
        Option(
            "Leave these projections in float, such as '*.layers.0.*' or down_proj. Repeat it for more.",
            metavar="GLOB",
            repeatable=True,
        ),
    ] = ()


@dataclass(frozen=True, kw_only=True)
class EffortOption(Options):
    effort: Annotated[
        str | None,
        Option(
            "fast rounds without data; balanced and best fit to text.  [default: balanced for four bits, else fast]",
            choices=EFFORTS,
        ),
    ] = None


def _check_group_size(size: object) -> None:
    if size not in GROUP_SIZES:
        raise UsageError(f"--group-size must be 64 or 128, which vllm-rbln's kernel reads, not {size!r}.")


@dataclass(frozen=True, kw_only=True)
class GroupOption(Options):
    group_size: Annotated[
        int | None,
        Option(
            "With --layout vllm: a scale for every so many inputs.  [default: one for each row]",
            least=1,
            check=_check_group_size,
            metavar="64|128",
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class SeedOption(Options):
    seed: Annotated[int, Option("For any random choice.", least=0)] = 0


@dataclass(frozen=True, kw_only=True)
class WindowOption(Options):
    seq_len: Annotated[int | None, Option(f"Tokens in each sample.  [default: {DEFAULT_SEQ_LEN}]", least=2)] = None


@dataclass(frozen=True, kw_only=True)
class CalibrationOptions(SeedOption, WindowOption):
    data: Annotated[
        PathLike | Sequence[Any] | InMemory | None,
        Option(
            f".txt, .jsonl, .json, .csv, .parquet, a folder, hf:NAME, or {BUILTIN}. Repeat it to mix several.  "
            f"[default: {BUILTIN}]",
            path="path",
            repeatable=True,
            gather=gather_data,
        ),
    ] = None
    data_column: Annotated[str | None, DATA_COLUMN] = None
    samples: Annotated[
        int | None,
        Option(
            "Sequences to use.  [default: up to 32, and more to fit a wide model or for best]",
            least=1,
        ),
    ] = None
    observer: Annotated[
        str | None,
        Option(
            f"How a static scale is chosen.  [default: {FP8.observer} for fp8, {INT8.observer} for int8]",
            choices=OBSERVERS,
        ),
    ] = None
    static: Annotated[bool, Option("Measure int8 input scales even where dynamic ones would run.")] = False

    @property
    def data_sources(self) -> list[str | InMemory | None]:
        return data_sources(self.data)


@dataclass(frozen=True, kw_only=True)
class ChatOptions(Options):
    system: Annotated[str | None, Option("A system message, for prompts that have none.", metavar="TEXT")] = None
    tools: Annotated[
        PathLike | list[Any] | None,
        Option("Tools as OpenAI lists them in JSON, for prompts that have none.", path="path", metavar="FILE"),
    ] = None
    thinking: Annotated[bool | None, Option("The chat template's thinking switch.  [default: the template's]")] = None

    @property
    def chat_flags(self) -> list[str]:
        """Those that were given."""
        return [flag(name) for name in declared(ChatOptions) if getattr(self, name) is not None]


@dataclass(frozen=True, kw_only=True)
class DeviceOption(Options):
    device: Annotated[str | None, Option("Where the model runs.  [default: cpu]", metavar="cpu|cuda[:N]")] = None


def _memory_size(value: str | int) -> int:
    return parse_size("--max-memory", value)


@dataclass(frozen=True, kw_only=True)
class MachineOptions(DeviceOption):
    max_memory: Annotated[
        str | int | None,
        Option(
            "Hidden states spill to disk beyond this, e.g. 8GB.  [default: half of this process's share of RAM]",
            check=_memory_size,
            metavar="SIZE",
        ),
    ] = None

    @property
    def memory(self) -> int:
        return default_memory() if self.max_memory is None else _memory_size(self.max_memory)


def _device_memory_size(value: str | int) -> int:
    return parse_size("--max-device-memory", value)


@dataclass(frozen=True, kw_only=True)
class DeviceMemoryOption(Options):
    max_device_memory: Annotated[
        str | int | None,
        Option(
            "The most to use of a GPU's memory, e.g. 20GB.  [default: nine tenths of what is free]",
            check=_device_memory_size,
            metavar="SIZE",
        ),
    ] = None

    @property
    def device_memory(self) -> int | None:
        return None if self.max_device_memory is None else _device_memory_size(self.max_device_memory)


@dataclass(frozen=True, kw_only=True)
class OverwriteOption(Options):
    overwrite: Annotated[bool, Option("Replace an output that rbln-quant wrote.", in_recipes=False)] = False


@dataclass(frozen=True, kw_only=True)
class PublishOptions(OverwriteOption):
    push_to_hub: Annotated[
        str | None, Option("Upload the output to this Hub repository, as private.", metavar="REPO", in_recipes=False)
    ] = None
    public: Annotated[bool, Option("Make that repository public.", in_recipes=False)] = False


@dataclass(frozen=True, kw_only=True)
class JobOptions(CalibrationOptions, EffortOption, GroupOption, LayoutOption, SchemeOptions):
    """Every option that affects an output's bytes."""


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
