"""A search's candidates and runs. They are labels on the search's own branch, so that it can be carried on."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import TypeVar

import msgspec

import shepherd as sp
from shepherd.meta.optimizer.records import Candidate, Run

T = TypeVar("T", Candidate, Run)


class SearchState:
    def __init__(self, scope: sp.Scope) -> None:
        self._scope = scope
        labels = scope.head.annotations

        def read(stem: str, kind: type[T]) -> list[T]:
            return [
                msgspec.convert(value, kind)
                for key, value in labels.items()
                if value and key.startswith(stem)
            ]

        self.candidates = sorted(read("candidate.", Candidate), key=lambda each: each.number)
        self.runs = {(run.candidate, run.example): run for run in read("run.", Run)}
        self._began = time.monotonic() - labels.get("seconds", 0)

    @property
    def seconds(self) -> float:
        """How long the search has run, summed over all the times that it was carried on."""
        return float(time.monotonic() - self._began)

    @property
    def usage(self) -> sp.Usage:
        spenders: list[Candidate | Run] = [*self.candidates, *self.runs.values()]
        return sum((each.usage for each in spenders), sp.Usage())

    @property
    def best(self) -> Candidate:
        """The promoted candidate with the highest dev score. A tie goes to a child that mended training examples."""
        best = self.candidates[0]
        for each in (each for each in self.candidates if each.status == "promoted"):
            is_better_child = each.parent == best.number and bool(each.fix)
            if (each.dev or 0) > (best.dev or 0) or (each.dev == best.dev and is_better_child):
                best = each
        return best

    def save(self, record: Candidate | Run) -> None:
        if isinstance(record, Run):
            self.runs[record.candidate, record.example] = record
            key = f"run.{record.candidate}.{record.example}"
        else:
            if record.number < len(self.candidates):
                self.candidates[record.number] = record
            else:
                self.candidates.append(record)
            key = f"candidate.{record.number}"
        self._scope.annotate(**{key: msgspec.to_builtins(record), "seconds": self.seconds})

    def forget(self, runs: Iterable[Run]) -> None:
        """Drop runs from the state, so that a later search does them again, by replay."""
        for run in runs:
            del self.runs[run.candidate, run.example]
            self._scope.annotate(**{f"run.{run.candidate}.{run.example}": None})
