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


def _by_paper(groups: list[list[float]], standardize: bool) -> list[Advantage]:
    return advantages([each[0] for each in groups], [each[1:] for each in groups], standardize=standardize)


def _by_value(groups: list[list[float]], standardize: bool) -> list[Advantage]:
    """A prefix is judged by the value of the state that it led to, which all the rollouts from there estimate."""
    prefixes = _centred([fmean(each) for each in groups], standardize)
    return [Advantage(one, _centred(group, standardize)) for one, group in zip(prefixes, groups, strict=True)]


def _by_siblings(groups: list[list[float]], standardize: bool) -> list[Advantage]:
    """A prefix is not judged at all. A root that was not forked is judged against the others, as in flat GRPO."""
    given = zip(_by_paper(groups, standardize), groups, strict=True)
    return [Advantage(0.0, each.suffix) if len(group) > 1 else each for each, group in given]


_METHODS = {"paper": _by_paper, "value": _by_value, "siblings": _by_siblings}


@dataclass(frozen=True)
class Credit:
    """How the rewards of a task's trees become advantages."""

    method: str = "paper"
    """What a prefix is judged by: "paper" takes its root's reward, "value" its tree's mean, and "siblings" nothing."""
    prefix_weight: float = 1.0
    """A factor for the advantage of the actions before a fork."""

    def __post_init__(self) -> None:
        if self.method not in _METHODS:
            raise sp.InvalidValue(
                f"There is no way of giving credit called {self.method!r}.",
                hint=f"Give one of {', '.join(_METHODS)}.",
            )
        if not (isinstance(self.prefix_weight, int | float) and 0 <= self.prefix_weight < math.inf):
            raise sp.InvalidValue(
                f"prefix_weight cannot be {self.prefix_weight!r}.", hint="Give a number from 0 up."
            )

    def advantages(self, groups: list[list[float]], *, standardize: bool = False) -> list[Advantage]:
        """Each group is the reward of one root, and then those of its branches."""
        given = _METHODS[self.method](groups, standardize)
        return [
            Advantage(each.prefix * self.prefix_weight, each.suffix) if len(group) > 1 else each
            for each, group in zip(given, groups, strict=True)
        ]
