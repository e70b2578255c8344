"""The plan: what will be written, and by which method."""

from dataclasses import dataclass
from functools import cached_property

from ..families import BlockSpec, Feed
from ..formats.describe import Source
from ..formats.output import Output
from ..notes import Note
from ..options.declaration import as_tuple, declared
from ..options.groups import JobOptions
from ..quant.formats import Grid
from ..results import Serving, Settings
from ..sizing.serving import serving
from ..targets.scheme import QuantizationConfig
from .presets import Preset
from .steps import Method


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

    def folded_feeds(self, block: BlockSpec) -> list[Feed]:
        """Where a block's input scales are folded away."""
        fold = self.method.fold_input_scales
        return block.folded_feeds(fold.only_with_bias) if fold else []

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
