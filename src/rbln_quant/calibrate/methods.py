"""Which steps each scheme and effort takes. docs/benchmarks.md has the ablations behind these choices."""

from dataclasses import dataclass, replace

from ..planning import Plan


@dataclass(frozen=True)
class Method:
    rotate: bool = False  # the residual stream and each value head
    balance: bool = False  # even out the weights' columns, into what feeds them
    smooth: float = 0.0  # exponent with which the inputs' peaks are evened out, into the weights
    spare: float = 1.0  # more headroom for smoothed inputs, since other text is loud in other channels
    align: bool = False  # move each input channel to where the fp8 grid is finest
    # Each linear is first refitted to give the float model's output from the quantized model's input. The ridges keep
    # that fit from following the calibration text; they are for REFERENCE_TOKENS per input channel. None: no refit.
    ridges: tuple[float, float] | None = (2.0, 8.0)  # for a branch's first linears, and for its last
    temper: bool = True  # weigh down tokens with massive activations
    damping: float = 0.03  # more of it keeps rounding error out of directions that only other text uses
    trials: int = 2  # scales tried for each row, each with a full solve
    passes: int = 1  # of coordinate descent
    fit_head: bool = False  # let the float head undo the error that is left


REFERENCE_TOKENS = 28


def method_for(plan: Plan) -> Method:
    scheme, method = plan.scheme, Method(rotate=plan.rotates)
    if scheme.weights == "int4":
        method = replace(method, balance=True, ridges=(0.3, 1.5), trials=4, fit_head=True)
    if scheme.activations == "int8":
        method = replace(method, smooth=0.5)
    if scheme.activations == "fp8":
        method = replace(method, smooth=0.5, spare=4.0, align=True, damping=1.0)
    return replace(method, trials=12, passes=3) if plan.effort == "best" else method
