"""What the planner is given, and what it decides: what will be written, and by which method."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

from ..declaration import as_tuple, declared
from ..errors import RblnQuantError
from ..families import BlockSpec, InputGroup
from ..formats.describe import Source
from ..notes import Note
from ..options.groups import JobOptions
from ..output.layout import Output
from ..output.serving import serving
from ..quant.formats import Grid
from ..results import Serving, Settings
from ..targets import Target, npu_named
from ..targets.scheme import QuantizationConfig
from .steps import Method


@dataclass(frozen=True, kw_only=True)
class Preset:
    command: str  # for the manifest and for messages
    requantizes: bool  # it may round codes again that could be kept, and fit them to data
    may_measure: bool  # activation and KV scales, where they are asked for or outdated
    measures_all: bool  # every scale that the target can use, whatever the source has


CONVERT = Preset(command="convert", requantizes=False, may_measure=False, measures_all=False)
QUANTIZE = Preset(command="quantize", requantizes=True, may_measure=True, measures_all=False)
CALIBRATE = Preset(command="calibrate", requantizes=False, may_measure=True, measures_all=True)


@dataclass(frozen=True, kw_only=True)
class Request:
    source: Source
    preset: Preset
    options: JobOptions
    target: Target
    for_npu: bool  # false if a layout was asked for and no NPU, which may be for a GPU

    @cached_property
    def kept(self) -> frozenset[str]:
        """The projections that --keep-float names, and those that a runtime fuses with them."""
        patterns, architecture = self.options.keep_float, self.source.architecture
        if not patterns:
            return frozenset()
        names, named = [name for name, _ in self.source.projections()], set[str]()
        for pattern in patterns:
            found = [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")]
            if not found:
                raise RblnQuantError(
                    f"--keep-float {pattern} matches no projection. They have names such as {names[0]}."
                )
            named.update(found)
        if reason := self.target.unsupported_float(architecture):
            raise RblnQuantError(f"--keep-float is not possible: {reason}, or drop the option.")
        kept = frozenset(name for fused in architecture.fused_projections() if named & set(fused) for name in fused)
        stacked = (block.experts.interleaved for block in architecture.blocks if block.experts)
        if any(stacked):
            raise RblnQuantError(
                "--keep-float is not possible: only these experts are quantized, and all of them must be."
            )
        if len(kept) == len(names):
            raise RblnQuantError("--keep-float leaves nothing to quantize. Narrow it, or compile the float model.")
        return kept

    @property
    def npu_has_fp8(self) -> bool:
        return self.options.npu is None or npu_named(self.options.npu).fp8


@dataclass(frozen=True, kw_only=True)
class Plan:
    preset: Preset
    options: JobOptions
    effort: str
    output: Output
    method: Method
    multiplied: frozenset[str]  # projections whose pre-scale goes into the weight, not into what feeds it
    notes: tuple[Note, ...] = ()  # on the scheme, and from the checks before the work

    @property
    def source(self) -> Source:
        return self.output.source

    @property
    def scheme(self) -> QuantizationConfig:
        return self.output.scheme

    @property
    def grid(self) -> Grid:
        return self.output.grid

    @cached_property
    def serving(self) -> Serving:
        return serving(self.output.contents, self.output.target, self.source.checkpoint.folder)

    @property
    def needs_data(self) -> bool:
        return self.method.needs_data

    @property
    def leaves_experts_in_float(self) -> bool:
        architecture = self.source.architecture
        return architecture.has_experts and not self.output.target.quantizes_experts(architecture)

    def folded_groups(self, block: BlockSpec) -> list[InputGroup]:
        """Where a block's input scales are folded away."""
        fold = self.method.fold_input_scales
        return block.folded_groups(fold.only_with_bias) if fold else []

    def recipe(self) -> Settings:
        """What was asked for, as the manifest records it."""
        values = {name: getattr(self.options, name) for name in declared(JobOptions)}
        names = list(map(str, as_tuple(self.options.data)))
        data = names[0] if len(names) == 1 else names or None
        return {
            "command": self.preset.command,
            **values,
            "effort": self.effort,
            "data": data,
            "keep_float": list(self.options.keep_float),
        }
