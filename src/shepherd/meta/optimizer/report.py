"""The result of a search, and its report in Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import shepherd as sp
from shepherd.meta.intervals import interval
from shepherd.meta.optimizer.records import Candidate, Run, Split, patch

_ENDINGS = {"proposer": "the proposer had no more edits"}


@dataclass(frozen=True)
class Estimate:
    mean: float
    interval: tuple[float, float] | None
    """The 95% confidence interval of the mean."""
    count: int

    @classmethod
    def of(cls, scores: Sequence[float], *, signed: bool = False) -> Estimate:
        return cls(fmean(scores), interval([[score] for score in scores], signed=signed), len(scores))

    def __str__(self) -> str:
        return f"{self.mean:.3f}" + (" ({:.2f} to {:.2f})".format(*self.interval) if self.interval else "")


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

    def _scores(self, candidate: int, split: Split) -> dict[str, float]:
        return {
            run.example: run.score for run in self.runs if (run.candidate, run.split) == (candidate, split)
        }

    @property
    def test(self) -> Estimate:
        return Estimate.of(list(self._scores(self.best.number, "test").values()))

    @property
    def baseline_test(self) -> Estimate:
        return Estimate.of(list(self._scores(0, "test").values()))

    @property
    def gain(self) -> Estimate:
        """The best candidate's gain over the baseline on the test split, paired by example."""
        before, after = (self._scores(number, "test") for number in (0, self.best.number))
        return Estimate.of([after[name] - score for name, score in before.items()], signed=True)

    @property
    def diff(self) -> str:
        return patch(self.candidates[0].source, self.best.source, self.path)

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
            dev = "" if each.dev is None else Estimate.of(list(self._scores(each.number, "dev").values()))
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
