"""Confidence intervals of mean scores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean

_Z = 1.959964


def interval(groups: Sequence[Sequence[float]], *, signed: bool = False) -> tuple[float, float] | None:
    """A 95% confidence interval of the mean of all values. Values within a group may be correlated.

    Rewards from 0 to 1 get the Wilson score interval, at the effective sample size that the cluster-robust variance
    implies. Other values get the normal interval. So do `signed` values, such as differences, which could have been
    negative even if none is.
    """
    values = [value for group in groups for value in group]
    if not values:
        return None
    mean, count, clusters = fmean(values), len(values), len(groups)
    spread = sum((sum(group) - mean * len(group)) ** 2 for group in groups)
    variance = spread / count**2 * clusters / max(clusters - 1, 1)
    if signed or not all(0 <= value <= 1 for value in values):
        return (mean - _Z * math.sqrt(variance), mean + _Z * math.sqrt(variance)) if clusters > 1 else None
    size = min(max(mean * (1 - mean) / max(variance, 1e-12), clusters), count)
    centre = (mean + _Z**2 / (2 * size)) / (1 + _Z**2 / size)
    half = _Z * math.sqrt(mean * (1 - mean) / size + _Z**2 / (4 * size**2)) / (1 + _Z**2 / size)
    return max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half))
