"""What a proposer may know: every candidate, and the runs on the training split. The other splits stay hidden."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random

import shepherd as sp
from shepherd.meta.cases import log_of
from shepherd.meta.optimizer.files import Editable
from shepherd.meta.optimizer.records import Candidate, Edit, Run
from shepherd.meta.transcripts import last_task


@dataclass(frozen=True)
class Evidence:
    candidates: Sequence[Candidate]
    """Every candidate, at the index of its number. Failed and rejected ones are included."""
    best: Candidate
    runs: Mapping[int, Mapping[str, Run]]
    """The training runs, by candidate and example. The best candidate has a run of every training example."""
    task: str
    """The workflow's name in its source."""
    scope: sp.Scope
    """A branch for this proposal's own work. It has the project without its data, and the proposer's model."""
    random: Random
    """A generator that is seeded by the search's seed and the new candidate's number."""
    editable: Editable = field(default_factory=lambda: Editable(()))
    """Its `paths` are the other files, and the directories of them, that an edit may change."""
    flaw: Callable[[Edit], str] = lambda edit: ""
    """Says why an edit could not be tried, or nothing."""

    async def trace(self, run: Run) -> list[sp.Commit]:
        """The commits of a run, from the start of the workflow."""
        if self.runs.get(run.candidate, {}).get(run.example) != run:
            raise sp.InvalidValue(
                "A proposer can read only the training runs.", hint="Take one from evidence.runs."
            )
        return last_task(await log_of(self.scope, run.branch))


Proposer = Callable[[Evidence], Awaitable[Edit | None]]
"""Gives the next edit to try, or None to end the search."""
