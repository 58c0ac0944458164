"""Who gets the credit in a tree of rollouts."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import fmean, pstdev

import shepherd as sp


@dataclass(frozen=True)
class Advantage:
    prefix: float
    """For the root's actions before the fork: its reward against those of all the roots."""
    suffix: list[float]
    """For the actions from the fork on, the root's and then each branch's: their rewards against one another."""


def _centred(rewards: list[float], standardize: bool) -> list[float]:
    if len(set(rewards)) <= 1:  # Exactly zero, whatever rounding would make of their mean.
        return [0.0] * len(rewards)
    mean, scale = fmean(rewards), pstdev(rewards) if standardize else 1.0
    return [(reward - mean) / (scale or 1.0) for reward in rewards]


def _checked(rewards: list[float]) -> list[float]:
    try:
        if all(map(math.isfinite, rewards)):
            return [float(reward) for reward in rewards]
    except TypeError:
        pass
    raise sp.InvalidValue(
        f"{rewards!r:.80} is not a list of finite rewards.", hint="Leave out rollouts that have none."
    )


def advantages(
    roots: list[float], branches: list[list[float]], *, standardize: bool = False
) -> list[Advantage]:
    """The advantages that follow from the rewards of one task's roots, and of each root's branches.

    With `standardize`, each group is also divided by its population standard deviation.
    """
    if len(roots) != len(branches):
        raise sp.InvalidValue(
            f"There are {len(roots)} roots and {len(branches)} lists of branches.",
            hint="Give a list for each root, an empty one if it has none.",
        )
    rewards = _checked(roots)
    prefixes = _centred(rewards, standardize)
    return [
        Advantage(prefix, _centred([reward, *_checked(own)], standardize))
        for prefix, reward, own in zip(prefixes, rewards, branches, strict=True)
    ]
