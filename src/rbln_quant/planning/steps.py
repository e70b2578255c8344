"""The steps that a plan lists, each with its settings. The manifest records them, and an ablation edits them."""

import re
from dataclasses import asdict, dataclass
from typing import ClassVar

from ..results import Settings


@dataclass(frozen=True)
class Step:
    needs_data: ClassVar[bool] = True

    def record(self) -> Settings:
        name = re.sub(r"(?<=.)(?=[A-Z])", "_", type(self).__name__).lower()
        return {"step": name, **asdict(self)}


@dataclass(frozen=True)
class CarryInputScales(Step):
    """Take the static input scales from the source."""

    needs_data = False


@dataclass(frozen=True)
class CarryCacheScales(Step):
    """Take the K and V scales from the source."""

    needs_data = False


@dataclass(frozen=True)
class RotateResidual(Step):
    """Give the residual stream a random orthogonal basis."""

    seed: int


@dataclass(frozen=True)
class RotateValues(Step):
    """Give each value head a Hadamard basis."""

    seed: int


@dataclass(frozen=True)
class BalanceColumns(Step):
    """Even out the weights' columns, into what feeds them."""


@dataclass(frozen=True)
class SmoothInputs(Step):
    """Even out the peaks of the inputs' channels, into the weights."""

    strength: float  # the exponent of each peak
    headroom: float  # more than usual, since other text is loud in other channels


@dataclass(frozen=True)
class AlignInputs(Step):
    """Move each input channel to where the fp8 grid is finest."""


@dataclass(frozen=True)
class MeasureInputScales(Step):
    observer: str


@dataclass(frozen=True)
class MeasureCacheScales(Step):
    observer: str
    align_keys: bool  # first turn and scale each pair of their channels to where rounding matters least


@dataclass(frozen=True)
class Refit(Step):
    """Refit each linear to give the float model's output from the quantized model's input.

    The ridges keep the fit from following the calibration text. They are for 28 tokens per channel of the stream.
    """

    entry_ridge: float | None  # for a branch's first linears
    exit_ridge: float  # and for its last

    reference_tokens: ClassVar[int] = 28


@dataclass(frozen=True, kw_only=True)
class Solve(Step):
    """Choose the codes with GPTQ."""

    damping: float  # more of it keeps rounding error out of directions that only other text uses
    trials: int  # scales tried for each row, each with a full solve
    temper: bool = True  # weigh down tokens with massive activations
    sink_share: float = 0.125  # of a sequence's weight, for its first token in the fit of an attention's inputs


@dataclass(frozen=True, kw_only=True)
class WeighOutputs(Step):
    """Pass rounding error on between a linear's rows too, into the outputs that matter least."""

    tokens: int  # on which gradients are taken
    # From the model's output, for every linear. Otherwise from an attention's, for its queries and keys.
    whole_model: bool
    seed: int


@dataclass(frozen=True)
class Round(Step):
    """Carry over the codes that fit, and round the rest to the nearest level."""

    needs_data = False


@dataclass(frozen=True)
class SearchScales(Step):
    """Before rounding to fp8, try several scales for each row. Beside a pass over data, that takes no time."""

    needs_data = False


@dataclass(frozen=True)
class FoldInputScales(Step):
    """Move the input scales that the SDK would mishandle into what feeds the linears."""

    only_with_bias: bool

    needs_data = False


@dataclass(frozen=True)
class FitHead(Step):
    """Let the float head undo the error that is left."""

    ridge: float
