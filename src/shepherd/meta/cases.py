"""What a meta-agent needs of an example. The examples of `shepherd.suites` fit this protocol."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import shepherd as sp
from shepherd.meta.scratch import scratch_fork
from shepherd.meta.transcripts import shortened


@dataclass(frozen=True)
class Score:
    reward: float
    parts: dict[str, float] = field(default_factory=dict)
    """All that the verifier measured, if that is more than one number."""
    output: str = ""
    details: dict[str, Any] = field(default_factory=dict)
    """JSON values to keep with a trial's result."""


class Case(Protocol):
    @property
    def name(self) -> str:
        """Two cases of one name are the same case."""

    @property
    def timeout(self) -> float | None: ...

    def prepared(self, scope: sp.Scope) -> AbstractAsyncContextManager[tuple[Case, sp.Scope]]: ...

    def task(self, agent: sp.Task) -> sp.Task: ...

    async def verify(self, scope: sp.Scope) -> Score: ...


def described(error: Exception) -> str:
    return shortened(f"{type(error).__name__}: {error}", 1000)


def name_for(inputs: Mapping[str, Any]) -> str:
    """A short name for a case. Inputs that differ only in letter case or spacing get the same name."""
    texts = (each if isinstance(each, str) else json.dumps(each, default=repr) for each in inputs.values())
    return hashlib.sha256(ascii([text.casefold().split() for text in texts]).encode()).hexdigest()[:10]


def for_branch(name: str, length: int = 80) -> str:
    """A case's name, made fit to be part of a branch name."""
    return re.sub(r"[^A-Za-z0-9_./+-]", "_", name)[-length:]


def ending(head: sp.Commit) -> sp.events.TaskEnd | None:
    """The end of the task at this commit, if it ended there with a result."""
    event = head.event
    return event if isinstance(event, sp.events.TaskEnd) and "." not in event.at and not event.error else None


async def log_of(scope: sp.Scope, branch: str) -> list[sp.Commit]:
    """The log of another branch of the scope's store. It is empty if there is no such branch."""
    try:
        async with scratch_fork(scope, branch) as scratch:
            return scratch.log()
    except sp.UnknownRef:
        return []
