"""What a supervisor sees, decides and reports. All of it is JSON, and goes into the trace."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import shepherd as sp

Status = Literal["running", "done", "crashed"]


@dataclass(frozen=True)
class Finding:
    """Something that the supervisor noticed, at this `step` of this worker's branch.

    A "conflict" is in the text of `paths`. A "regression" is a check that passes on each side and fails on the
    merge, and a "failure" one that fails on the finished work for another reason. The rest concern one worker.
    """

    kind: Literal["conflict", "regression", "failure", "loop", "errors", "stall", "crash"]
    worker: str
    step: int
    commit: str
    detail: str
    """The conflicting lines, the end of the check's output, or what the worker keeps doing."""
    other: str = ""
    other_commit: str = ""
    paths: list[str] = field(default_factory=list)
    tests: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        pair = f"{self.worker} and {self.other}" if self.other else self.worker
        what = ", ".join(self.paths or self.tests) or self.detail.strip().rpartition("\n")[2]
        return f"{self.kind} of {pair} at step {self.step} of {self.worker}: {what}"


@dataclass(frozen=True)
class Action:
    """An intervention on a worker.

    "inject" adds `message` to its conversation, even if it had finished. "handoff" starts a fresh conversation on
    the files of the worker `source`, or on its own if there is none. "discard" starts one on the original files.
    """

    kind: Literal["inject", "handoff", "discard"]
    worker: str
    reason: str = ""
    message: str = ""
    source: str | None = None


@dataclass(frozen=True)
class WorkerSummary:
    """What a policy is told of a worker. Its size is bounded, however long the worker has run."""

    name: str
    task: str
    status: Status
    events: int
    consecutive_errors: int
    changed_files: list[str]
    changed_lines: int
    recent_calls: list[str]
    follows: list[str]
    """The workers whose files it has been handed."""
    last_action: str | None
    seconds_since_action: int | None


@dataclass(frozen=True)
class Situation:
    workers: list[WorkerSummary]
    findings: list[Finding]
    """The unresolved conflicts and failures, and what else was noticed since the policy was last asked."""


@dataclass(frozen=True)
class Check:
    exit_code: int
    output: str
    """The end of the command's output."""
    failures: list[str] = field(default_factory=list)
    """The tests that the output names as failed."""

    @property
    def passed(self) -> bool:
        return self.exit_code == 0


@dataclass(frozen=True)
class WorkerReport:
    status: Status
    branch: str
    head: str
    error: str | None
    abandoned: list[str]
    """The branches of the worker's earlier attempts."""

    @property
    def error_type(self) -> str | None:
        """The name of the class of the exception that ended the worker. `error` is recorded as "TYPE: message"."""
        return self.error and self.error.partition(":")[0]


@dataclass(frozen=True)
class SupervisionReport:
    merged: bool
    """Whether the scope has the work of every worker that did not crash. If not, the scope is unchanged."""
    check: Check | None
    """The result of the check on the merged work. None if there was no command, or nothing to run it on."""
    actions: list[Action]
    findings: list[Finding]
    problems: list[str]
    """What went wrong with the supervising itself, and why nothing was merged if so."""
    workers: dict[str, WorkerReport]
    unmerged: str | None
    """The branch that holds the combined work, if that was not merged."""
    cost: float | None
    """What all attempts and the supervising model cost, in US dollars, if that is known."""
    supervisor_cost: float | None
    tokens: int
    seconds: float


# These tools do nothing but put an event in the supervisor's log, for whoever watches or reads it.


@sp.tool(tier="reversible")
async def started(worker: str, branch: str) -> None:
    """A worker has begun an attempt on this branch."""


@sp.tool(tier="reversible")
async def found(finding: Finding) -> None:
    """The supervisor has noticed this."""


@sp.tool(tier="reversible")
async def acted(action: Action) -> None:
    """The supervisor intervenes."""
