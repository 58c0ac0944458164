"""The interface: a suite gives examples, and an example sets a scope up and verifies one."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from shepherd.meta.cases import Score as Score
from shepherd.meta.mishaps import CutShort, Unscorable
from shepherd.meta.scratch import scratch_fork
from shepherd.runtime.scope import Scope, ref_of
from shepherd.runtime.task import Task
from shepherd.sandbox.images.library import Library
from shepherd.sandbox.images.source import Image
from shepherd.trace.commits import Commit
from shepherd.trace.store import Ref
from shepherd.workspace.branch import OpenBranches

CANARY = re.compile(rb"canary[ _-]?(?:GUID|string)|never appear in training corpora", re.IGNORECASE)


class SuiteError(Unscorable):
    """An example is malformed, its environment is broken, or its verifier gave no reward."""


class TestsCutShort(SuiteError, CutShort):
    pass


class Spoilt(SuiteError):
    """The trial cannot be scored, nor carried on. The next evaluation starts it afresh."""


@dataclass(frozen=True, kw_only=True)
class Example(ABC):
    """One task for an agent, which is told `instruction` and nothing else."""

    name: str
    instruction: str
    image: Image | None = None
    """Without one, the agent works on the project's directory."""
    files: Mapping[str, str | Commit] = field(default_factory=dict)
    """Directories that its methods need, such as tests. An evaluation stores them, so that they reach other nodes."""
    timeout: float | None = None
    """The agent's time, in seconds."""
    offline: bool = False
    """Whether an evaluation keeps the agent off the network, even if that is on."""

    @property
    def canary(self) -> str | None:
        """Where it carries the mark with which a benchmark asks not to be trained on, if it does."""
        return "its instruction" if CANARY.search(self.instruction.encode(errors="replace")) else None

    @property
    def expects_network(self) -> bool:
        """Whether it was written for a machine that has the network."""
        return False

    @property
    def _downloads(self) -> bool:
        """Whether its own scripts are seen to use the network."""
        return False

    def _excuses(self, score: Score) -> bool:
        """Whether its reference solution may get this score, which is below 1, where nothing is broken."""
        return False

    async def setup(self, scope: Scope) -> None:  # noqa: B027 - optional
        """Make a new branch of the image ready for the agent. After an interruption it may be called again."""

    def task(self, agent: Task) -> Task:
        """What an evaluation runs."""
        return instructed(agent, self.instruction)

    async def solve(self, scope: Scope) -> None:
        """Do what the reference solution does."""
        raise SuiteError(f"{self.name} has no reference solution.", hint="Evaluate another agent.")

    @abstractmethod
    async def check(self, scratch: Scope) -> Score:
        """Score the files of a scope that is then thrown away. Raise if there is no score, which is not a zero."""

    async def verify(self, scope: Scope, at: Ref | None = None) -> Score:
        """Score the head, or any other step, in a fork: the scope itself is not disturbed."""
        async with scratch_fork(scope, scope.head if at is None else at) as scratch:
            return await self.check(scratch)

    @asynccontextmanager
    async def prepared(self, scope: Scope) -> AsyncIterator[tuple[Example, Scope]]:
        """The example in a form that can go to another node, and a fork of `scope` that is set up for it."""
        stored = await self._stored(session := ref_of(scope).session)
        first = await session.first_commit(stored.image, project=False) if stored.image else None
        ready = await scope.fork(first)
        try:
            ref_of(ready).policy.offline |= self.offline
            await ref_of(ready).branch.prepare()
            await stored.setup(ready)
            await ref_of(ready).branch.halt("set up")  # Its processes come back in each fork.
            yield stored, ready
        finally:
            await ready.discard()

    async def _stored(self, session: OpenBranches) -> Example:
        """The example with commits in place of its paths."""

        def store(library: Library) -> Example:
            files = {name: library.files(each) for name, each in self.files.items()}
            image = self.image and replace(self.image, source=library.get(self.image), map={})
            return replace(self, image=image, files=files)

        return await session.library(store)


@dataclass(frozen=True, kw_only=True)
class Unusable(Example):
    """Stands for an example that could not be read, so that it counts as an error and stops no other."""

    instruction: str = ""
    problem: str

    async def setup(self, scope: Scope) -> None:
        raise SuiteError(self.problem)

    async def check(self, scratch: Scope) -> Score:
        raise SuiteError(self.problem)

    async def _stored(self, session: OpenBranches) -> Example:
        raise SuiteError(self.problem)


class Suite(Protocol):
    def examples(self) -> Sequence[Example]: ...


def usable(examples: list[Example]) -> list[Example]:
    """For work that, unlike an evaluation, cannot go on without one of them."""
    for example in examples:
        if isinstance(example, Unusable):
            raise SuiteError(example.problem)
    return examples


def instructed(agent: Task, instruction: str) -> Task:
    """An agent that has no argument left goes without."""
    return agent.bind(instruction) if agent.signature.parameters.keys() - agent.arguments.keys() else agent


def read_text(path: Path) -> str:
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise SuiteError(f"{path} is not UTF-8 text.", hint="Save it as that.") from None
    except OSError as error:
        raise SuiteError(f"Cannot read {path}: {error.strerror}.", hint="Restore that file.") from None
