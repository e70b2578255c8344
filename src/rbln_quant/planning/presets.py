"""The commands that write a model. They share one planner and one pipeline, and differ only in these settings."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Preset:
    command: str  # for the manifest and for messages
    requantizes: bool  # it may round codes again that could be kept, and fit them to data
    may_measure: bool  # activation and KV scales, where they are asked for or outdated
    measures_all: bool  # every scale that the target can use, whatever the source has


CONVERT = Preset(command="convert", requantizes=False, may_measure=False, measures_all=False)
QUANTIZE = Preset(command="quantize", requantizes=True, may_measure=True, measures_all=False)
CALIBRATE = Preset(command="calibrate", requantizes=False, may_measure=True, measures_all=True)
