"""The result of a search, and its report in Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import shepherd as sp
from shepherd.meta.intervals import Comparison, compare, interval
from shepherd.meta.optimizer.records import Candidate, Run, Split, changes

_ENDINGS = {"proposer": "the proposer had no more edits"}


@dataclass(frozen=True)
class Estimate:
    mean: float
    interval: tuple[float, float] | None
    """The 95% confidence interval of the mean."""
    count: int
    errors: int = 0
    """How many of those runs crashed or looped by the candidate's own fault, and were scored on what they left."""

    @classmethod
    def of(cls, scores: Sequence[float], *, signed: bool = False) -> Estimate:
        return cls(fmean(scores), interval([[score] for score in scores], signed=signed), len(scores))

    def __str__(self) -> str:
        bounds = " ({:.2f} to {:.2f})".format(*self.interval) if self.interval else ""
        return f"{self.mean:.3f}{bounds}" + (f" with {self.errors} crashed" if self.errors else "")


def _cell(text: str) -> str:
    """Escape a proposer's text, so that it stays plain text within one cell of a Markdown table."""
    return re.sub(r"[\\`*_\[\]<>|&!]", r"\\\g<0>", " ".join(text.split())[:200])


@dataclass(frozen=True)
class OptimizationReport:
    name: str
    """The prefix of the names of the search's branches."""
    path: str
    best: Candidate
    candidates: Sequence[Candidate]
    runs: Sequence[Run]
    usage: sp.Usage
    seconds: float
    stopped: str
    """What ended the search: "candidates", "cost", "time" or "proposer"."""
    provenance: dict[str, Any] = field(default_factory=dict)
    """What it takes to repeat it: `versions`, `workflow`, `models`, `settings`, and in `data` each split's digest."""

    def _estimate(self, candidate: int, split: Split) -> Estimate:
        runs = [run for run in self.runs if (run.candidate, run.split) == (candidate, split)]
        return replace(Estimate.of([run.score for run in runs]), errors=sum(bool(run.error) for run in runs))

    def _scores(self, candidate: int, split: Split) -> dict[str, float]:
        return {
            run.example: run.score for run in self.runs if (run.candidate, run.split) == (candidate, split)
        }

    @property
    def test(self) -> Estimate:
        return self._estimate(self.best.number, "test")

    @property
    def baseline_test(self) -> Estimate:
        return self._estimate(0, "test")

    @property
    def gain(self) -> Estimate:
        """The best candidate's gain over the baseline on the test split, paired by example."""
        before, after = (self._scores(number, "test") for number in (0, self.best.number))
        return Estimate.of([after[name] - score for name, score in before.items()], signed=True)

    def compare(self, other: OptimizationReport) -> Comparison:
        """How much higher its best candidate scores than the other's, paired by test example."""
        ours, theirs = (each._scores(each.best.number, "test") for each in (self, other))
        if not (shared := sorted(ours.keys() & theirs.keys())):
            raise sp.InvalidValue(
                "The searches have no test example in common.", hint="Give both the same split."
            )
        return compare([[ours[name] - theirs[name]] for name in shared], len(ours.keys() ^ theirs.keys()))

    @property
    def diff(self) -> str:
        return changes(self.candidates[0], self.best, self.path)

    @property
    def lineage(self) -> list[int]:
        """The numbers of the candidates that lead from the baseline to the best one."""
        line = [self.best]
        while line[0].parent is not None:
            line.insert(0, self.candidates[line[0].parent])
        return [each.number for each in line]

    @property
    def curve(self) -> list[tuple[float, float]]:
        """Each time that the best dev score rose: the seconds so far, and that score."""
        points: list[tuple[float, float]] = []
        for each in self.candidates:
            if each.dev is not None and (not points or each.dev > points[-1][1]):
                points.append((each.seconds, each.dev))
        return points

    def reuse(self, candidate: int | None = None) -> float:
        """The share of effects that took a recorded outcome: for one candidate, or all but the baseline."""
        runs = [r for r in self.runs if (r.candidate > 0 if candidate is None else r.candidate == candidate)]
        return sum(run.reused for run in runs) / max(sum(run.effects for run in runs), 1)

    def _lines(self) -> Iterator[str]:
        cost = "" if self.usage.cost is None else f", ${self.usage.cost:.4f}"
        yield f"Test score: {self.test}, against the baseline's {self.baseline_test}, on {self.test.count} examples."
        yield f"Gain: {self.gain}. Intervals are 95%."
        yield f"Lineage: {' -> '.join(map(str, self.lineage))}."
        yield f"Best dev score: {', '.join(f'{score:.3f} at {time:,.0f} s' for time, score in self.curve)}."
        yield f"Reused: {self.reuse():.0%} of the candidates' effects."
        yield f"Spent: {self.seconds:,.0f} s, {self.usage.calls:,} calls, {self.usage.total_tokens:,} tokens{cost}."
        if errors := sum(bool(run.error) for run in self.runs):
            yield f"Errors: {errors} of {len(self.runs)} runs, which are scored on what they left."
        yield f"It ended because {_ENDINGS.get(self.stopped, f'its budget of {self.stopped} was used up')}."

    def markdown(self) -> str:
        rows = ["| # | Parent | Status | Dev | Seconds | Reused | Hypothesis | Reason |", "|---" * 8 + "|"]
        for each in self.candidates:
            dev = "" if each.dev is None else self._estimate(each.number, "dev")
            cells = (
                each.number,
                "" if each.parent is None else each.parent,
                each.status,
                dev,
                f"{each.seconds:,.0f}",
                f"{self.reuse(each.number):.0%}",
                _cell(each.hypothesis),
                _cell(each.reason),
            )
            rows.append(f"| {' | '.join(map(str, cells))} |")
        return "\n".join([*(f"- {line}" for line in self._lines()), "", *rows, ""])
