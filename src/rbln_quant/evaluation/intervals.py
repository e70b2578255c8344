"""95% intervals. Tokens of one window are not independent, so windows are the unit."""

import math

import numpy as np
from scipy.special import bdtr, stdtrit
from torch import Tensor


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


def _nearly_all_agree(differences: Tensor) -> bool:
    """The sign test, at 1%, in the direction of their sum."""
    against = int((differences * differences.sum() <= 0).sum())
    return 2 * float(bdtr(against, len(differences), 0.5)) <= 0.01


def kl_difference_interval(first: Tensor, second: Tensor, counts: Tensor) -> list[float] | None:
    """One window that is very hard for both can stretch Student's interval past zero, though all point the same way.

    Then the sign is certain, and the size gets an interval on a logarithmic scale.
    """
    interval = mean_interval(first - second, counts)
    if interval is None or not interval[0] < 0 < interval[1] or not _nearly_all_agree(first - second):
        return interval
    mean, margin = sum(interval) / 2, (interval[1] - interval[0]) / 2
    if margin > 3 * abs(mean):  # the few windows that disagree are the hard ones
        return interval
    return sorted(mean * math.exp(sign * margin / mean) for sign in (-1, 1))


def percentiles(values: Tensor) -> dict[str, float]:
    """Interpolated between the nearest two values."""
    shares = {"maximum": 100, "99.9": 99.9, "99": 99, "95": 95, "90": 90, "median": 50}
    shares |= {"10": 10, "5": 5, "1": 1, "0.1": 0.1, "minimum": 0}
    found = np.percentile(values.clamp(min=0).numpy(), list(shares.values()))
    return dict(zip(shares, found.tolist(), strict=True))
