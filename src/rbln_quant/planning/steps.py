"""A job's method: the transforms that each block goes through in order, and the settings of everything else."""

from dataclasses import asdict, dataclass
from typing import ClassVar

from ..results import Settings
from ..targets.base import Fold


@dataclass(frozen=True)
class RotateResidual:
    """Give the residual stream a random orthogonal basis."""

    seed: int

    name: ClassVar[str] = "rotate_residual"


@dataclass(frozen=True)
class RotateValues:
    """Give each value head a Hadamard basis."""

    seed: int

    name: ClassVar[str] = "rotate_values"


@dataclass(frozen=True)
class BalanceColumns:
    """Even out the weights' columns, into what feeds them."""

    name: ClassVar[str] = "balance_columns"


Transform = RotateResidual | RotateValues | BalanceColumns


@dataclass(frozen=True)
class SmoothInputs:
    """Even out the peaks of the inputs' channels, into the weights."""

    strength: float  # the exponent of each peak
    headroom: float  # more than usual, since other text is loud in other channels


@dataclass(frozen=True)
class MeasureInputScales:
    observer: str


@dataclass(frozen=True)
class MeasureCacheScales:
    observer: str
    align_keys: bool  # first turn and scale each pair of their channels to where rounding matters least


@dataclass(frozen=True)
class Refit:
    """Refit each linear to give the float model's output from the quantized model's input.

    The ridges keep the fit from following the calibration text. They are for 28 tokens per channel of the stream.
    """

    entry_ridge: float | None  # for every linear of a branch but its last
    exit_ridge: float

    reference_tokens: ClassVar[int] = 28


@dataclass(frozen=True, kw_only=True)
class Solve:
    """Choose the codes with GPTQ."""

    damping: float  # more of it keeps rounding error out of directions that only other text uses
    trials: int  # scales tried for each row, each with a full solve
    temper: bool = True  # weigh down tokens with massive activations
    sink_share: float = 0.125  # of a sequence's weight, for its first token in the fit of an attention's inputs


@dataclass(frozen=True, kw_only=True)
class WeighOutputs:
    """Pass rounding error on between a linear's rows too, into the outputs that matter least."""

    tokens: int  # on which gradients are taken
    # From the model's output, for every linear. Otherwise from an attention's, for its queries and keys.
    whole_model: bool
    seed: int


@dataclass(frozen=True)
class FitHead:
    """Let the float head undo the error that is left."""

    ridge: float


@dataclass(frozen=True, kw_only=True)
class Method:
    """By default, codes that fit are carried over and the rest are rounded to the nearest level."""

    transforms: tuple[Transform, ...] = ()
    smooth_inputs: SmoothInputs | None = None
    carry_input_scales: bool = False  # from the source
    measure_input_scales: MeasureInputScales | None = None
    carry_cache_scales: bool = False
    measure_cache_scales: MeasureCacheScales | None = None
    weigh_outputs: WeighOutputs | None = None
    search_scales: bool = False  # try several for each row before rounding
    refit: Refit | None = None
    solve: Solve | None = None
    fold_input_scales: Fold | None = None
    fit_head: FitHead | None = None

    @property
    def rotate_residual(self) -> RotateResidual | None:
        return next((each for each in self.transforms if isinstance(each, RotateResidual)), None)

    @property
    def rotates(self) -> bool:
        return any(not isinstance(each, BalanceColumns) for each in self.transforms)

    @property
    def rescales(self) -> bool:
        return BalanceColumns() in self.transforms or bool(self.smooth_inputs)

    @property
    def needs_data(self) -> bool:
        return bool(self.solve or self.measure_input_scales or self.measure_cache_scales)

    def steps(self) -> list[Settings]:
        """As the manifest records them. The fields' names are part of its format."""
        records = [{"step": each.name, **asdict(each)} for each in self.transforms]
        for name, value in list(vars(self).items())[1:]:
            if name == "solve" and value is None:
                records.append({"step": "round"})
            elif value:
                records.append({"step": name, **({} if value is True else asdict(value))})
        return records
