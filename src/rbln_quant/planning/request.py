"""What the planner is given."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

from ..errors import RblnQuantError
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

    @cached_property
    def kept(self) -> frozenset[str]:
        """The projections that --keep-float names, and those that a runtime fuses with them."""
        patterns, architecture = self.options.keep_float, self.source.architecture
        if not patterns:
            return frozenset()
        if obstacle := self.target.float_obstacle(architecture):
            raise RblnQuantError(f"--keep-float is not possible: {obstacle}, or drop the option.")
        names, named = [name for name, _ in self.source.projections()], set[str]()
        for pattern in patterns:
            found = [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")]
            if not found:
                raise RblnQuantError(
                    f"--keep-float {pattern} matches no projection. They have names such as {names[0]}."
                )
            named.update(found)
        kept = frozenset(name for fused in architecture.fused_projections() if named & set(fused) for name in fused)
        if len(kept) == len(names):
            raise RblnQuantError("--keep-float leaves nothing to quantize. Narrow it, or compile the float model.")
        return kept

    @property
    def npu_has_fp8(self) -> bool:
        return self.options.npu is None or npu_named(self.options.npu).fp8
