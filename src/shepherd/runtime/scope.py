"""The scope: a live branch, as users see it."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

from shepherd.engine.current import actor
from shepherd.engine.interception import Handler
from shepherd.engine.options import combine
from shepherd.engine.run import Approve, current_context
from shepherd.engine.scheduler import apart_from_body
from shepherd.errors import InvalidValue, ShepherdError
from shepherd.models import registry
from shepherd.models.registry import ModelLike
from shepherd.presentation.notebook import log_html
from shepherd.runtime import compensation, directory, effects, forking, merging, running
from shepherd.runtime.bisect import Check, bisect
from shepherd.runtime.compensation import UndoReport
from shepherd.runtime.merging import MergeReport
from shepherd.runtime.operations import (
    Caller,
    OperationResult,
    observe,
    operate,
    own_context,
    report,
    start_of,
)
from shepherd.runtime.references import ReferenceCodec
from shepherd.runtime.resume import last_task
from shepherd.runtime.task import Task, as_task
from shepherd.runtime.tool import ToolUse
from shepherd.runtime.values import REFERENCE, Handle
from shepherd.runtime.watching import Watch
from shepherd.trace import events, history
from shepherd.trace.commits import Commit
from shepherd.trace.directory.apply import Source
from shepherd.trace.history import Divergence
from shepherd.trace.info import Info
from shepherd.trace.layout import PathLike
from shepherd.trace.merging.diff import Diff
from shepherd.trace.messages import Message, Usage
from shepherd.trace.store import Ref
from shepherd.trace.turns import Turn, turns_of
from shepherd.workspace.branch import BranchRef, LiveBranch
from shepherd.workspace.budget import Budget
from shepherd.workspace.policy import Interceptor

R = TypeVar("R")
OnConflict = Literal["raise", "ours", "theirs", "mark"]


def scope_of(source: LiveBranch | BranchRef) -> Scope:
    """With `ref_of`, this is the one way between the public object and what lies behind it."""
    ref = source.ref if isinstance(source, LiveBranch) else source
    if not isinstance(ref.scope, Scope):
        ref.scope = Scope(ref)
    return ref.scope


def ref_of(scope: Scope) -> BranchRef:
    return scope._ref


@dataclass(frozen=True)
class Replayed:
    """`scope` is a new branch. `diverged_at` is the first recorded commit that the task did not repeat."""

    scope: Scope
    result: Any
    diverged_at: Commit | None
    reused: int = 0
    """How many effects after that took a recorded outcome."""


class Scope(Handle):
    """A head commit, a sandbox, a model and interceptors. Get one from `sp.open`, `fork` or `sp.current`.

    Inside a task, every use of another scope is recorded as an effect of that task, reads included.
    """

    def __init__(self, ref: BranchRef) -> None:
        self._ref = ref
        self._store = ref.session.store

    def _reference(self, codec: ReferenceCodec) -> dict[str, Any]:
        return {REFERENCE: "scope", "scope": codec.scope_handle(self._ref)}

    def _commit(self, ref: Ref | Scope) -> Commit:
        return self._store.commit(ref.head if isinstance(ref, Scope) else ref)

    def __repr__(self) -> str:
        return f"<Scope {self._ref.attached.name}>" if self._ref.attached else "<Scope>"

    def _repr_html_(self) -> str:
        return log_html(self._ref.branch.name, self._store.graph, self._ref.branch.head)

    # Reading

    @property
    def name(self) -> str:
        return str(observe(self._ref, "name", lambda branch: branch.name)[0])

    @property
    def path(self) -> str:
        """The project's real directory."""
        return self._store.graph.layout.project

    @property
    def head(self) -> Commit:
        return observe(self._ref, "head", lambda branch: branch.head.id)[1]

    def log(self, start: int = 0) -> list[Commit]:
        """The commits that lead to the head by first parents, inherited ones included, from step `start` on."""
        head, branch = self.head, self._ref.attached
        if branch and head.seq == branch.head.seq:
            return branch.log()[max(start, 0) :]
        return self._store.graph.log(head.seq, max(start, 0))

    def messages(self) -> list[Message]:
        """The latest conversation, up to the last request or reply."""
        return history.conversation(self.log())[0]

    def turns(self) -> list[Turn]:
        """The agent's turns so far, inherited ones included. What its tools and subagents ask a model is no turn."""
        return turns_of(self.log())

    @property
    def usage(self) -> Usage:
        """Tokens and cost over the whole log."""
        return self._store.usage(self.head)

    def annotate(self, **values: object) -> None:
        """Label the head, with a score for example. Labels are not hashed; see `Commit.annotations`."""
        self._store.graph.annotate(self.head.seq, values)

    async def diff(self, other: Ref | Scope | None = None) -> Diff:
        """The changes to the project since the branch's start, or those that lead here from `other`."""
        start = start_of(self._ref) if other is None else self._commit(other)
        return self.head.diff(start)

    def watch(self, *, since: Ref | None = None, without: Collection[str] = ()) -> Watch:
        """An async iterator over the commits after `since` (by default, from now) until the scope closes.

        Events of the kinds in `without` are passed over, which spares a watching task from recording them.
        """
        return Watch(self._ref, self.head if since is None else self._commit(since), without)

    # Acting

    async def sh(
        self, command: str, *, timeout: float | None = 600, user: str | None = None
    ) -> events.ShellOutcome:
        """Run bash. Files, the working directory and exported variables carry over to the next command.

        With `user`, it runs as that user of the image ("" for the usual one), in a fresh shell that
        leaves the directory and variables as they are.
        """
        outcome: events.ShellOutcome = await self.emit(effects.shell_intent(command, timeout, user))
        return outcome

    async def read(self, path: PathLike) -> bytes:
        """A file's bytes. A relative path starts at the project, wherever the shell is."""
        if own_context(self._ref) is None:
            return self.head.read(path)
        return effects.content(self._ref.branch, await self.emit(events.ReadIntent(os.fsdecode(path))))

    async def write(self, path: PathLike, data: bytes | str) -> None:
        """Create or replace a file, and the directories above it."""
        if not isinstance(data, bytes | bytearray | memoryview | str):
            raise InvalidValue(
                f"Cannot write a value of type {type(data).__name__}.", hint="Give bytes or text."
            )
        content = data.encode(errors="surrogateescape") if isinstance(data, str) else bytes(data)
        await self.emit(events.WriteIntent(os.fsdecode(path), content))

    async def emit(self, effect: events.Intent | ToolUse[Any]) -> Any:
        """Perform an intent and give its outcome, or the call of a tool and give its result."""
        return await running.emit(self._ref, effect)

    async def run(self, task: Task[R], /, *args: Any, **kwargs: Any) -> R:
        """Run a task to its validated result."""
        result: R = await running.run(self._ref, as_task(task).bind(*args, **kwargs))
        return result

    async def resume(
        self, task: Task | None = None, *, unknown: Literal["retry", "skip"] | None = None
    ) -> Any:
        """Carry on the unfinished task at the head, doing nothing again that is recorded.

        After `inject`, a built-in agent that has finished takes the note as a follow-up, in the same conversation.
        `task` supplies the code or new options. `unknown` settles a tool call whose outcome was lost.
        """
        self._refuse_own("resume")
        return await running.resume(self._ref, None if task is None else as_task(task), unknown)

    async def step(self, task: Task | None = None, /, *args: Any, **kwargs: Any) -> Turn:
        """Start the task, or carry on the one at the head, for one turn. A task that has ended gives its last."""
        self._refuse_own("step")
        if task is None and (args or kwargs):
            raise InvalidValue("step takes arguments only with a task.", hint="Give the task first.")
        return await running.step(self._ref, None if task is None else as_task(task).bind(*args, **kwargs))

    # Branching

    async def fork(
        self,
        at: Ref | None = None,
        *,
        name: str | None = None,
        model: ModelLike | None = None,
        without: Collection[PathLike] | None = None,
        effort: str | None = None,
        extra: dict[str, Any] | None = None,
    ) -> Scope:
        """A new scope at the head, or at any commit or branch of the store. A `name` ending in -* gets a number.

        With `without`, it has neither those paths nor a history in which to find them.
        `effort` and `extra` are for the model calls whose task sets none, and replace those of this scope.
        """
        registry.check(model)
        if isinstance(without, str | bytes | os.PathLike):
            raise InvalidValue("without takes a list of paths.", hint=f"Write [{without!r}].")
        paths = None if without is None else [os.fsdecode(path) for path in without]
        options = combine({}, {"effort": effort, "extra": extra})
        return scope_of(await forking.fork(self._ref, at, name, model, paths, options))

    async def replay(
        self,
        task: Task | None = None,
        *,
        reuse: bool = False,
        approve: Approve | None = None,
        model: ModelLike | None = None,
        name: str | None = None,
        of: Ref | None = None,
    ) -> Replayed:
        """Run the branch's last task, or an edited `task`, against the record, on a new branch.

        It goes on live from the first intent that differs. With `reuse`, later effects whose inputs are
        unchanged take their recorded outcome too. An irreversible tool is repeated only if `approve` says so.
        With `of`, the record is that ref's, and the replay runs here: the head must lie before that task's start.
        """
        self._refuse_own("replay")
        registry.check(model)
        if of is not None and (model, name) != (None, None):
            raise InvalidValue(
                "With of=, the replay runs on this scope.", hint="Give model and name to its fork."
            )
        source = None if of is None else self._commit(of)
        edited = None if task is None else as_task(task)
        journal = last_task(log := self._store.graph.log((source or self.head).seq))
        fork = self if source else await self.fork(journal.start, name=name, model=model)
        return Replayed(fork, *await running.replay(fork._ref, log, journal, edited, reuse, approve, source))

    async def merge(self, child: Scope | Ref, *, on_conflict: OnConflict = "raise") -> MergeReport:
        """Take in another scope's changes: three-way, line by line, whole or not at all."""
        merging.preferred_side(on_conflict)
        source = self._commit(child)
        args = {"source": source.id, "on_conflict": on_conflict}
        return await merging.merge_once(self._ref, "merge", args, partial(merging.merge, source, on_conflict))

    async def sync(self, *, on_conflict: OnConflict = "raise") -> MergeReport:
        """Merge in what has been edited, pulled or committed in the real directory since the branch last saw it."""
        merging.preferred_side(on_conflict)
        args = {"on_conflict": on_conflict}
        return await merging.merge_once(self._ref, "sync", args, partial(directory.sync, on_conflict))

    async def apply(
        self,
        *,
        on_conflict: OnConflict = "raise",
        ignored: bool = False,
        undo: bool = False,
        git_branch: str | None = None,
        again: bool = False,
    ) -> MergeReport:
        """Merge the changes into the project's real directory, or with `undo` take back this branch's latest apply.

        Nothing is written into `.git`, nor to ignored paths unless `ignored` is set. With `again`, what an earlier
        apply wrote is written again. With `git_branch`, no file is written: the changes become that Git branch.
        """
        options = directory.Options(on_conflict, ignored, undo, git_branch, again)
        options.check()

        async def work(branch: LiveBranch, interrupted: Commit | None) -> MergeReport:
            if interrupted and (done := await directory.done_since(branch, interrupted, undo=undo)):
                return done
            return await directory.apply(branch.session, Source(branch.head, branch.row), options)

        return await report(self._ref, "apply", options.recorded(), MergeReport, work)

    async def bisect(
        self, check: Check, *, good: Ref | None = None, timeout: float | None = 600
    ) -> Commit | None:
        """The first commit at which `check` fails, or None if it passes at the head. Checks run in scratch forks.

        `check` is a command, or an async function of a scope that says whether it is good.
        """
        return await bisect(self, check, None if good is None else self._commit(good), timeout)

    def divergence(self, other: Scope | Ref) -> Divergence | None:
        """Where this log and another part, or None if they are the same."""
        return self._store.divergence(self.head, self._commit(other))

    async def revert(self, to: Ref) -> UndoReport:
        """Move files, shell and agent to a commit together. Reverting to the old head undoes it."""
        self._refuse_own("revert")

        async def work(branch: LiveBranch, interrupted: Commit | None) -> UndoReport:
            if interrupted and (left := branch.store.refs.reflog(branch.id, since=interrupted.time)):
                return await compensation.undo(branch, branch.head, branch.store.graph.get(left[0]))
            branch.session.anticipate(commit := forking.own_commit(branch, to))
            return await compensation.undo(branch, commit)

        return await report(self._ref, "revert", {"to": forking.ref_to_str(to)}, UndoReport, work)

    async def discard(self) -> UndoReport:
        """Stop the scope's task and processes, run compensations, and drop the branch."""
        self._refuse_own("discard")
        return await report(
            self._ref, "discard", {}, UndoReport, lambda branch, _: compensation.undo(branch, None)
        )

    async def close(self) -> None:
        """Stop the scope's task and processes, and let others open the branch, which stays in the store."""
        self._refuse_own("close")
        if self._ref.attached is not None:
            with apart_from_body():
                await self._ref.attached.close()

    def _refuse_own(self, verb: str) -> None:
        if own_context(self._ref) is not None:
            raise ShepherdError(
                f"A task cannot {verb} its own scope.", hint=f"Do the work in a fork, and {verb} that."
            )

    # Supervising

    @contextmanager
    def intercept(
        self, handler: Handler, *, required: bool = False, name: str | None = None
    ) -> Iterator[None]:
        """Within the block, `handler(intent)` runs before each effect here and in later forks.

        It returns None, `Deny`, `Rewrite` or `Answer`, or takes its time, which holds the effect. A task that
        ran under a `required` interceptor can be resumed only under one of the same name.
        """
        if not callable(handler):
            raise InvalidValue(f"{handler!r} is not a handler.", hint="Give an async function of the intent.")
        context, policy = current_context(), self._ref.policy
        name = name or getattr(handler, "__name__", type(handler).__name__)
        policy.interceptors.append(
            entry := Interceptor(handler, str(name), required, context.run.branch if context else None)
        )
        try:
            yield
        finally:
            entry.active = False
            policy.interceptors.remove(entry)

    async def inject(self, text: str) -> None:
        """Add a message to the agent's next turn."""
        if not isinstance(text, str) or not text.strip():
            raise InvalidValue(f"Cannot inject {text!r}.", hint="Give the note as text.")
        by = actor()

        async def action(caller: Caller) -> OperationResult:
            branch = self._ref.branch
            info: Info = {"origin": caller.commit.seq} if caller else {}
            if (
                caller
                and caller.resumed
                and any(
                    commit.info.get("origin") == caller.commit.seq and commit.event.kind == "inject"
                    for commit in branch.log()
                )
            ):
                return OperationResult(branch.head)
            return OperationResult(branch.append(events.Injected(text, by), info=info))

        await operate(self._ref, "inject", {"text": text}, action)

    def paused(self) -> AbstractAsyncContextManager[None]:
        """Hold the scope's tasks between effects. Entering waits for the effects that are under way."""
        self._refuse_own("pause")
        return self._ref.policy.paused()

    def budget(
        self, *, cost: float | None = None, tokens: int | None = None, calls: int | None = None
    ) -> Budget:
        """A context manager that limits what this scope and its forks spend on models, all together."""
        self._ref.policy.budgets.append(budget := Budget(cost=cost, tokens=tokens, calls=calls))
        return budget
