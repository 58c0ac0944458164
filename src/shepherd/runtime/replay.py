"""Counterfactual replay: run a task against a record, and go on live from the first intent that differs."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shepherd.engine.interception import maybe_await
from shepherd.engine.journal import effective
from shepherd.engine.run import Act, Run, Step
from shepherd.engine.scheduler import TaskContext
from shepherd.errors import Denied, Interruption, ShepherdError
from shepherd.presentation.summary import call
from shepherd.runtime.resume import rerun
from shepherd.runtime.task import Task
from shepherd.trace import codec, events, history
from shepherd.trace.commits import Commit
from shepherd.trace.events import Event, ToolIntent
from shepherd.trace.messages import Message, ToolSpec
from shepherd.trace.storage.objects import digest
from shepherd.workspace.branch import LiveBranch

if TYPE_CHECKING:
    from shepherd.runtime.scope import Scope

Approve = Callable[[ToolIntent], Awaitable[bool] | bool]


@dataclass(frozen=True)
class Replayed:
    """`scope` is a new branch. `diverged_at` is the first recorded commit that the task did not repeat."""

    scope: Scope
    result: Any
    diverged_at: Commit | None
    reused: int = 0
    """How many effects after that took a recorded outcome."""


def last_task(log: Sequence[Commit]) -> list[Commit]:
    """The record of the last task in a log."""
    if not (tasks := history.tasks(log)):
        raise ShepherdError(
            "No task has run on this branch, so there is nothing to replay.", hint="Run one first."
        )
    start = tasks[-1][0]
    return effective(log[start.index :], start.event.at, retry=False)


def _model_key(intent: events.ModelIntent, conversation: bytes) -> bytes:
    return digest(codec.encode((intent.model, intent.settings)) + conversation)


def _extended(conversation: bytes, parts: Sequence[Message | ToolSpec]) -> bytes:
    for part in parts:
        conversation = digest(conversation + codec.encode(part))
    return conversation


def _key(intent: Event, before: Commit) -> bytes:
    """A command's inputs are itself, the files and the shell. A pure tool's are its arguments."""
    state = (before.tree, before.shell) if isinstance(intent, events.ShellIntent) else ()
    return digest(codec.encode((intent.replace(at=""), state)))


class Replay(Run):
    """Runs on a new branch that waits at the task's start, and is moved along the record when that is left."""

    is_replay = True

    def __init__(
        self,
        branch: LiveBranch,
        record: Sequence[Commit],
        *,
        reuse: bool = False,
        approve: Approve | None = None,
        strict: bool = False,
    ) -> None:
        """With `strict` it only checks: a difference raises, and no effect happens."""
        super().__init__(branch, record)
        self.diverged_at: Commit | None = None
        self.reused = 0
        self._whole = record
        self._reuse = reuse
        self._approve = approve
        self.is_check = strict
        self._caught_up = False
        self._pool: dict[bytes, deque[Commit]] = {}
        self._irreversible = self._unanswered(record[-1].seq + 1)

    def _unanswered(self, seq: int) -> set[str]:
        """The tools that were called in the record and whose calls had no outcome before this execution."""
        answered = {
            c.event.at for c in self._whole if isinstance(c.event, events.ToolOutcome) and c.seq < seq
        }
        return {
            c.event.name
            for c in self._whole
            if isinstance(c.event, ToolIntent) and c.event.at not in answered
        }

    def diverge(self, recorded: Commit, instead: Event | None) -> None:
        if self.is_check:
            super().diverge(recorded, instead)
        leftover = self.record.leftover()
        self.diverged_at = first = leftover[0][0]
        assert first.parent_seq is not None
        self._catch_up(self.branch.store.graph.get(first.parent_seq))
        self._irreversible = self._unanswered(first.seq)
        for commit, met in leftover:
            if met:  # Out of turn, as a look at the clock can be. The new branch must have it too.
                other = None if commit.other_seq is None else self.branch.store.graph.get(commit.other_seq)
                self.commit(commit.event, info=commit.info, other=other)
        if self._reuse:
            self._fill_pool(first.seq)

    def _catch_up(self, head: Commit) -> None:
        if not self._caught_up:
            self._caught_up = True
            self.branch.move(head, remember=False)

    def commit(self, *args: Any, **kwargs: Any) -> Commit:
        self._catch_up(self._whole[-1])  # The record was of an unfinished task, and has run out.
        return super().commit(*args, **kwargs)

    async def ready(self, context: TaskContext) -> None:
        await super().ready(context)
        self._catch_up(self._whole[-1])

    async def _act_within(self, seconds: float | None, step: Step, act: Act) -> None:
        if self.is_check:
            self._fatal = Interruption(
                "The task matches the record as far as that goes, but is unfinished.", hint="Resume it."
            )
            raise self._fatal
        await super()._act_within(seconds, step, act)

    def _fill_pool(self, since: int) -> None:
        intents: dict[str, Any] = {}
        conversations: dict[str, bytes] = {}
        answered: set[str] = set()
        for commit in self._whole:
            event, at = commit.event, commit.event.at
            if isinstance(event, events.Intent):
                intents[at] = event
            elif isinstance(event, events.Intercepted):
                intents[at] = event.rewritten or intents[at]
                answered.update([at] if event.decisions[-1].action == "answer" else [])
            elif (
                isinstance(event, events.ModelOutcome | events.ShellOutcome | events.ToolOutcome)
                and not event.error
            ):
                intent = intents[at]
                if isinstance(event, events.ModelOutcome):
                    earlier = conversations.get(intent.after) or _extended(b"", intent.tools)
                    asked = _extended(earlier, intent.messages)
                    conversations[at], key = _extended(asked, [event.message]), _model_key(intent, asked)
                elif commit.seq >= since and commit.parent_seq is not None:
                    key = _key(intent, self.branch.store.graph.get(commit.parent_seq))
                if commit.seq >= since and at not in answered:
                    self._pool.setdefault(key, deque()).append(commit)

    def reuse(self, step: Step, *inputs: Any) -> bool:
        if not self._pool:
            return False
        if isinstance(step.intent, events.ModelIntent):
            messages, tools = inputs
            key = _model_key(step.intent, _extended(_extended(b"", tools), messages))
        else:
            key = _key(step.intent, self.branch.head)
        if not (found := self._pool.get(key)):
            return False
        recorded = found.popleft()  # Each is handed out once, so that repeated samples stay independent.
        assert isinstance(recorded.event, events.Outcome)
        own = ("usage", "task", "origin", "reused")
        info = {name: value for name, value in recorded.info.items() if name not in own}
        step.finish(
            recorded.event,
            recorded.state if isinstance(step.intent, events.ShellIntent) else None,
            **info,
            reused=True,
        )
        self.reused += 1
        return True

    async def may_repeat(self, step: Step) -> None:
        if step.intent.name not in self._irreversible or step.approved:
            return
        if self._approve is None or not await maybe_await(self._approve(step.intent)):
            raise Denied(
                f"{call(step.intent.name, step.intent.args)} is irreversible, and the recorded run called that "
                "tool already.",
                hint="Pass approve= to replay to allow it.",
            )

    async def play(self, task: Task | None) -> Step:
        try:
            return await self.drive(lambda context: rerun(context, self._whole, task))
        finally:
            if self.record.exhausted and not self.branch.closed:
                self._catch_up(self._whole[-1])
