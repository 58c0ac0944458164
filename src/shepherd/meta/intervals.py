"""Confidence intervals of mean scores, and the paired test between two results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from random import Random
from statistics import fmean

_Z = 1.959964
_T = (12.706, 4.303, 3.182, 2.776)
_MOST_EXACT, _DRAWS = 14, 20_000


def _t(freedom: int) -> float:
    """Student's t at 97.5%. Past the table, the Cornish-Fisher expansion is right to two decimals."""
    if freedom <= len(_T):
        return _T[freedom - 1]
    return _Z + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3


def interval(groups: Sequence[Sequence[float]], *, signed: bool = False) -> tuple[float, float] | None:
    """A 95% confidence interval of the mean of all values. Values within a group may be correlated.

    Rewards from 0 to 1 get the Wilson score interval, at the effective sample size that the cluster-robust variance
    implies. Other values get the normal interval. `signed` values, such as differences, could have been negative
    even if none is, and get Student's.
    """
    values = [value for group in groups for value in group]
    if not values:
        return None
    mean, count, clusters = fmean(values), len(values), len(groups)
    spread = sum((sum(group) - mean * len(group)) ** 2 for group in groups)
    variance = spread / count**2 * clusters / max(clusters - 1, 1)
    if signed or not all(0 <= value <= 1 for value in values):
        half = (_t(max(clusters - 1, 1)) if signed else _Z) * math.sqrt(variance)
        return (mean - half, mean + half) if clusters > 1 else None
    size = min(max(mean * (1 - mean) / max(variance, 1e-12), clusters), count)
    centre = (mean + _Z**2 / (2 * size)) / (1 + _Z**2 / size)
    half = _Z * math.sqrt(mean * (1 - mean) / size + _Z**2 / (4 * size**2)) / (1 + _Z**2 / size)
    return max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half))


@dataclass(frozen=True)
class Comparison:
    """How much higher one result is than another, on the examples that both have a score for."""

    difference: float
    interval: tuple[float, float] | None
    """The 95% confidence interval of the difference."""
    p: float
    """The two-sided p-value of the paired permutation test."""
    count: int
    left_out: int = 0
    """The examples that only one side has, or on which one had only errors."""

    def __str__(self) -> str:
        bounds = "{:+.3f} to {:+.3f}, ".format(*self.interval) if self.interval else ""
        lost = f", with {self.left_out} left out" if self.left_out else ""
        return f"{self.difference:+.3f} ({bounds}p = {self.p:.3f}) on {self.count} examples{lost}"


def compare(groups: Sequence[Sequence[float]], left_out: int = 0) -> Comparison:
    """From each example's difference in score. The examples of a group may be correlated, so they flip together."""
    groups = [group for group in groups if group]
    values = [value for group in groups for value in group]
    sums = [total for total in map(sum, groups) if total]
    if len(sums) <= _MOST_EXACT:
        flips: list[Sequence[int]] = list(product((1, -1), repeat=len(sums)))
    else:
        random = Random(0)
        flips = [[1] * len(sums), *(random.choices((1, -1), k=len(sums)) for _ in range(_DRAWS))]
    observed = abs(sum(sums)) - 1e-9
    p = fmean(
        abs(sum(sign * total for sign, total in zip(signs, sums, strict=True))) >= observed for signs in flips
    )
    return Comparison(fmean(values), interval(groups, signed=True), p, len(values), left_out)
