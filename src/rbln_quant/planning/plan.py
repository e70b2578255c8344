"""The plan: what will be written, and the steps that lead there."""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from ..families import BlockSpec, Feed
from ..formats.describe import Source
from ..formats.output import Output
from ..notes import Note
from ..options.declaration import as_tuple, declared
from ..options.groups import JobOptions
from ..results import Serving, Settings
from ..scheme import Grid, QuantizationConfig
from ..sizing.serving import serving
from .presets import Preset
from .steps import FoldInputScales, Step

S = TypeVar("S", bound=Step)


@dataclass(frozen=True, kw_only=True)
class Plan:
    preset: Preset
    options: JobOptions
    effort: str
    output: Output
    steps: tuple[Step, ...]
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
        return any(step.needs_data for step in self.steps)

    def step(self, kind: type[S]) -> S | None:
        return next((step for step in self.steps if isinstance(step, kind)), None)

    def folded_feeds(self, block: BlockSpec) -> list[Feed]:
        """Where a block's input scales are folded away."""
        fold = self.step(FoldInputScales)
        return block.folded_feeds(fold.only_with_bias) if fold else []

    def recipe(self) -> Settings:
        """What was asked for, as the manifest records it."""
        values = {name: getattr(self.options, name) for name in declared(JobOptions)}
        names = list(map(str, as_tuple(self.options.data)))
        data = names[0] if len(names) == 1 else names or None
        return {"command": self.preset.command, **values, "effort": self.effort, "data": data}
