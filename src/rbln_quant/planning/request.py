"""What the planner is given."""

from dataclasses import dataclass

from ..formats.describe import Source
from ..options.groups import JobOptions
from ..targets import Target, npu_named
from .presets import Preset


@dataclass(frozen=True, kw_only=True)
class Request:
    source: Source
    preset: Preset
    options: JobOptions
    target: Target

    @property
    def npu_has_fp8(self) -> bool:
        return self.options.npu is None or npu_named(self.options.npu).fp8
