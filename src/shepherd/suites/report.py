"""The results of an evaluation, and what can be said from them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from shepherd.errors import InvalidValue
from shepherd.meta.intervals import Comparison, compare, interval
from shepherd.trace.messages import Usage


@dataclass(frozen=True)
class Trial:
    """One attempt at one example. It has a `reward` or an `error`, never both."""

    example: str
    attempt: int
    branch: str | None = None
    reward: float | None = None
    error: str | None = None
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0
    """The agent's wall-clock time."""
    stopped: str | None = None
    """The limit that ended the agent's work, if one did. What it had done by then was scored."""
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Report:
    name: str
    trials: Sequence[Trial]
    provenance: dict[str, Any] = field(default_factory=dict)
    """What it takes to repeat it: `versions`, `agent`, `model`, `settings`, and in `data` a digest of each example."""

    def by_example(self) -> dict[str, Report]:
        groups: dict[str, list[Trial]] = {}
        for trial in self.trials:
            groups.setdefault(trial.example, []).append(trial)
        return {name: Report(name, trials) for name, trials in groups.items()}

    @property
    def rewards(self) -> list[float]:
        return [trial.reward for trial in self.trials if trial.reward is not None]

    @property
    def errors(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.reward is None]

    @property
    def mean_reward(self) -> float | None:
        """The mean over the trials that have a reward."""
        return fmean(self.rewards) if self.rewards else None

    @property
    def mean_seconds(self) -> float:
        return fmean([trial.seconds for trial in self.trials if trial.reward is not None] or [0])

    @property
    def usage(self) -> Usage:
        return sum((trial.usage for trial in self.trials), Usage())

    @property
    def interval(self) -> tuple[float, float] | None:
        """A 95% confidence interval of the mean. Attempts at one example count as far as they vary independently."""
        groups = [rewards for each in self.by_example().values() if (rewards := each.rewards)]
        return interval(groups if len(groups) > 1 else [[reward] for reward in self.rewards])

    def compare(self, other: Report) -> Comparison:
        """How much higher its mean is than the other's, paired by example. Errors are left out, and counted."""
        ours, theirs = (
            {name: each.mean_reward for name, each in report.by_example().items()} for report in (self, other)
        )
        pairs = [(ours[name], theirs.get(name)) for name in ours]
        differences = [[one - two] for one, two in pairs if one is not None and two is not None]
        if not differences:
            raise InvalidValue(
                f"{self.name} and {other.name} have no scored example in common.",
                hint="Compare two evaluations of one suite.",
            )
        return compare(differences, len(ours.keys() | theirs.keys()) - len(differences))
