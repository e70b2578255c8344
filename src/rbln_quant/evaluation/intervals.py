"""95% intervals. Tokens of one window are not independent, so windows are the unit."""

import math

import numpy as np
from scipy.special import stdtrit
from torch import Tensor


def _margin(sums: Tensor, counts: Tensor) -> float:
    """Student's, for the mean over all tokens of windows whose lengths may differ."""
    windows, mean = len(sums), sums.sum() / counts.sum()
    error = float(((sums - mean * counts).square().sum() / (windows * (windows - 1))).sqrt() / counts.mean())
    return float(stdtrit(windows - 1, 0.975)) * error


def mean_interval(sums: Tensor, counts: Tensor) -> list[float] | None:
    """From each window's sum and its number of tokens. A single window gives none."""
    if len(sums) < 2:
        return None
    sums, counts = sums.double(), counts.double()
    mean, margin = float(sums.sum() / counts.sum()), _margin(sums, counts)
    return [mean - margin, mean + margin]


def kl_interval(sums: Tensor, counts: Tensor) -> list[float] | None:
    """A few windows have far more KL than most, so the interval is even on a logarithmic scale."""
    interval = mean_interval(sums.clamp(min=0), counts)
    if interval is None or interval[1] == 0:
        return interval
    low, high = interval
    mean, factor = (low + high) / 2, math.exp((high - low) / (low + high))
    return [mean / factor, mean * factor]


def percentiles(values: Tensor) -> dict[str, float]:
    """Those that llama.cpp prints, interpolated as it does."""
    shares = {"maximum": 100, "99.9": 99.9, "99": 99, "95": 95, "90": 90, "median": 50}
    shares |= {"10": 10, "5": 5, "1": 1, "0.1": 0.1, "minimum": 0}
    found = np.percentile(values.clamp(min=0).numpy(), list(shares.values()))
    return dict(zip(shares, found.tolist(), strict=True))
