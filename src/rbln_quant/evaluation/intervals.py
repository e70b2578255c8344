"""95% intervals. Tokens of one window are not independent, so windows are the unit."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit
from torch import Tensor

FEWEST_WINDOWS = 4  # fewer say too little of how windows vary
_MOST_WINDOWS = 100_000


def _spread(sums: Tensor, counts: Tensor) -> tuple[float, Tensor]:
    """The mean over all tokens, and each window's departure from it. Longer windows count for more."""
    sums, counts = sums.double(), counts.double()
    mean = sums.sum() / counts.sum()
    return float(mean), (sums - mean * counts) / counts.mean()


def _standard_error(departures: Tensor) -> float:
    return float(departures.std()) / math.sqrt(len(departures))


def mean_interval(sums: Tensor, counts: Tensor) -> list[float] | None:
    """Student's interval, from each window's sum and its number of tokens. A single window gives none."""
    if len(sums) < 2:
        return None
    mean, departures = _spread(sums, counts)
    margin = float(stdtrit(len(sums) - 1, 0.975)) * _standard_error(departures)
    return [mean - margin, mean + margin]


def kl_interval(sums: Tensor, counts: Tensor) -> list[float] | None:
    """A few windows have far more KL than most, and a sample that misses them is too low and looks too certain.

    So the interval is taken on a logarithmic scale, and its high end has the Cornish-Fisher term for skewness.
    """
    windows = len(sums)
    if windows < 2:
        return None
    mean, departures = _spread(sums.clamp(min=0), counts)
    error, quantile, skewness = _standard_error(departures), float(stdtrit(windows - 1, 0.975)), 0.0
    if error == 0:
        return [mean, mean]
    if windows > 2:
        skewness = float((departures / departures.std()).pow(3).sum()) * windows / ((windows - 1) * (windows - 2))
    further = max(skewness, 0) * (1 + 2 * quantile**2) / (6 * math.sqrt(windows))
    return [mean * math.exp(-quantile * error / mean), mean * math.exp((quantile + further) * error / mean)]


@dataclass(frozen=True)
class Ratio:
    """Of two models' mean losses on the same windows, with Student's interval on its logarithm.

    A window that is hard for one model is hard for the other in proportion, which only a ratio cancels.
    """

    value: float
    deviation: float  # of one window's effect on the logarithm
    windows: int

    @classmethod
    def of(cls, first: Tensor, second: Tensor) -> "Ratio":
        """By the jackknife, which allows for one window that outweighs the rest."""
        first, second, windows = first.double(), second.double(), len(first)
        without_each = ((first.sum() - first) / (second.sum() - second)).log()
        deviation = (windows - 1) * float(without_each.std()) if windows > 1 else 0.0
        return cls(float(first.sum() / second.sum()), deviation, windows)

    def _margin(self, windows: int) -> float:
        return float(stdtrit(windows - 1, 0.975)) * self.deviation / math.sqrt(windows)

    def is_shown_above(self, limit: float) -> bool:
        return self.windows >= FEWEST_WINDOWS and math.log(self.value / limit) > self._margin(self.windows)

    def windows_to_decide(self, limit: float) -> int | None:
        """At which the interval would lie on one side of the limit. None if no practical number would do."""
        distance = abs(math.log(self.value / limit))
        return next((n for n in range(FEWEST_WINDOWS, _MOST_WINDOWS) if self._margin(n) < distance), None)


def exact_paired_test(first: Tensor, second: Tensor) -> tuple[float, list[float]]:
    """McNemar's, for marks of 0 or 1: its p-value, and Clopper-Pearson's interval for the difference in accuracy."""
    wins, differing = int((first > second).sum()), int((first != second).sum())
    if not differing:
        most = 1 - 0.025 ** (1 / len(first))
        return 1.0, [-most, most]
    from scipy.stats import binomtest  # which takes half a second

    test = binomtest(wins, differing)
    return float(test.pvalue), [(2 * float(share) - 1) * differing / len(first) for share in test.proportion_ci()]


def percentiles(values: Tensor) -> dict[str, float]:
    """Interpolated between the nearest two values."""
    shares = {"maximum": 100, "99.9": 99.9, "99": 99, "95": 95, "90": 90, "median": 50}
    shares |= {"10": 10, "5": 5, "1": 1, "0.1": 0.1, "minimum": 0}
    found = np.percentile(values.clamp(min=0).numpy(), list(shares.values()))
    return dict(zip(shares, found.tolist(), strict=True))
