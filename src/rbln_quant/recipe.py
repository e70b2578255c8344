"""What the user asked of the pipeline, checked for what needs no checkpoint."""

from dataclasses import dataclass, fields

from .errors import UsageError, check_choice, check_count
from .scheme import ACTIVATIONS, KV_CACHES, WEIGHTS
from .target import DEFAULT_SDK, LAYOUTS, SDKS, npu_named

EFFORTS = ("fast", "balanced", "best")
OBSERVERS = ("minmax", "percentile", "mse")
DEFAULT_SAMPLES = {"fast": 32, "balanced": 32, "best": 128}
DEFAULT_SEQ_LEN = 512


@dataclass(frozen=True)
class Recipe:
    """Every choice that affects the output's bytes. None leaves a choice to the planner."""

    command: str  # convert, quantize or calibrate
    weights: str | None = None
    activations: str | None = None
    kv_cache: str | None = None
    npu: str | None = None
    sdk: str = DEFAULT_SDK
    layout: str = "optimum"
    effort: str | None = None
    data: str | None = None
    data_column: str | None = None
    samples: int | None = None
    seq_len: int | None = None
    observer: str | None = None
    static: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("--weights", self.weights, WEIGHTS)
        check_choice("--activations", self.activations, ACTIVATIONS)
        check_choice("--kv-cache", self.kv_cache, KV_CACHES)
        check_choice("--sdk", self.sdk, SDKS)
        check_choice("--layout", self.layout, LAYOUTS)
        check_choice("--effort", self.effort, EFFORTS)
        check_choice("--observer", self.observer, OBSERVERS)
        check_count("--samples", self.samples)
        check_count("--seq-len", self.seq_len, 2)
        check_count("--seed", self.seed, 0)
        if self.npu is not None:
            npu_named(self.npu)
        if self.command == "quantize" and self.weights is None:
            raise UsageError(f"quantize needs --weights: one of {', '.join(WEIGHTS)}.")
        if self.layout == "vllm" and self.sdk != DEFAULT_SDK:
            raise UsageError("--layout vllm does not go through optimum-rbln: drop --sdk.")

    def flags(self) -> list[str]:
        """The options that differ from their defaults, as they are typed."""
        changed = {f.name: getattr(self, f.name) for f in fields(self)[1:] if getattr(self, f.name) != f.default}
        return as_flags(changed)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_flags(options: dict[str, object]) -> list[str]:
    return [word for name, value in options.items() for word in [flag(name), str(value)][: 1 if value is True else 2]]
