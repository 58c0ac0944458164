"""Starting workers, and carrying out the actions that a policy decides on."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import shepherd as sp
from shepherd.meta.supervisor import records
from shepherd.meta.supervisor.records import Action
from shepherd.meta.supervisor.worker import Attempt, Worker, clipped

_UNWATCHED_KINDS = (
    "model.outcome",
    *(f"{kind}.intent" for kind in ("model", "shell", "read", "write", "edit", "tool")),
)
"""Event kinds that the watcher skips. Their commits are read from the log along with the next watched one."""


class Stepped(NamedTuple):
    """A worker has made a commit."""

    attempt: Attempt
    commit: sp.Commit


class Ended(NamedTuple):
    """A worker's task has returned, or has raised `error`."""

    attempt: Attempt
    error: str | None


def explained(error: Exception) -> str:
    """An error as it is reported. `WorkerReport.error_type` reads the name of its class back."""
    return f"{type(error).__name__}: {clipped(str(error), 600)}"


class WorkerPool:
    """The workers and their attempts. `spawn` starts an asyncio task, and `post` hands an event to the supervisor."""

    def __init__(
        self,
        tasks: Mapping[str, sp.Task],
        base: sp.Commit,
        spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
        post: Callable[[Stepped | Ended], None],
        *,
        restates_task: bool,
    ) -> None:
        """With `restates_task`, a handoff's note ends with the worker's own task, which a weak model would forget."""
        self._restates_task = restates_task
        self.workers = {name: Worker(name, task) for name, task in tasks.items()}
        self.usage = sp.Usage()
        """What the attempts that have been replaced spent."""
        self._base = base
        self._spawn = spawn
        self._post = post

    @property
    def attempts(self) -> list[Attempt]:
        return [worker.attempt for worker in self.workers.values()]

    async def _fork(self, worker: Worker, at: sp.Commit | str, suffix: str = "") -> sp.Scope:
        stem = re.sub(r"\W+", "-", worker.name).strip("-")[:60] or "worker"
        return await sp.current().fork(at, name=f"{stem}{suffix}-*")

    async def start(self) -> None:
        for worker in self.workers.values():
            scope = await self._fork(worker, self._base)
            await self._launch(worker, scope, resume=False)

    async def _launch(self, worker: Worker, scope: sp.Scope, *, resume: bool) -> None:
        attempt = Attempt(worker, scope, self._base)
        worker.attempt = attempt
        await records.started(worker.name, attempt.branch)

        async def watch() -> None:
            with suppress(sp.ShepherdError):  # Its scope was discarded just before a crash.
                async for commit in scope.watch(since=attempt.start, without=_UNWATCHED_KINDS):
                    self._post(Stepped(attempt, commit))

        async def work() -> None:
            try:
                await (scope.resume(worker.task) if resume else scope.run(worker.task))
            except Exception as error:
                self._post(Ended(attempt, explained(error)))
            else:
                self._post(Ended(attempt, None))

        attempt.watching = self._spawn(watch())
        self._spawn(work())

    def objection(self, action: Action, most_restarts: int) -> str | None:
        """Why the action cannot be taken, if so."""
        if unknown := [name for name in (action.worker, action.source) if name and name not in self.workers]:
            return f"there is no worker {clipped(unknown[0], 60)!r}"
        if (worker := self.workers.get(action.worker)) is None:
            return "it names no worker"
        if action.kind == "inject" and not action.message.strip():
            return "it has no message"
        restarts = action.kind != "inject" or worker.attempt.status != "running"
        if restarts and worker.restarts >= most_restarts:
            return f"{worker.name} has been restarted {worker.restarts} times already"
        return None

    async def take(self, action: Action) -> None:
        worker = self.workers[action.worker]
        worker.last_action = action, sp.now().timestamp()
        await records.acted(action)
        if action.kind != "inject":
            await self._restart(worker, action)
        elif worker.attempt.status == "running":
            worker.attempt.note_pending = True
            await worker.attempt.scope.inject(action.message)
        else:
            await self.reopen(worker, [action.message])

    async def reopen(self, worker: Worker, notes: list[str]) -> None:
        """Have a worker that has ended carry its conversation on, from just before the end."""
        log = worker.attempt.scope.log()
        while log[-1].event.kind in ("task.end", "inject"):
            log.pop()
        scope = await self._fork(worker, log[-1])
        for note in notes:
            await scope.inject(note)
        await self._retire(worker, keep=False)
        await self._launch(worker, scope, resume=True)

    async def _restart(self, worker: Worker, action: Action) -> None:
        """Start a new attempt in a fork of the base. A handoff merges in files, but no conversation or shell state."""
        scope, notes = await self._fork(worker, self._base), [action.message]
        if action.kind == "discard":
            worker.follows = []
        elif action.source in (None, worker.name):
            await scope.merge(worker.attempt.scope.head)
            notes.insert(0, "The files hold an earlier attempt at this task. Look at them, and finish it.")
        else:
            assert action.source is not None
            wanted = dict.fromkeys([action.source, *worker.follows])
            worker.follows = []
            for leader in (self.workers[name] for name in wanted):
                with suppress(sp.MergeConflict):  # A conflict between two leaders is a finding of its own.
                    await scope.merge(leader.attempt.scope.head)
                    worker.follows.append(leader.name)
            others = "".join(f"\n- {self.workers[name].purpose}" for name in worker.follows)
            notes.insert(
                0,
                f"The files hold other agents' work. Do your task on top of it, and keep it working:{others}",
            )
            if self._restates_task:
                notes.append(f"The files do not have your own work yet. Add it now: {worker.purpose}")
        if note := "\n\n".join(filter(None, notes)).strip():
            await scope.inject(note)
        await self._retire(worker, keep=True)
        await self._launch(worker, scope, resume=False)

    async def _retire(self, worker: Worker, *, keep: bool) -> None:
        """Stop the worker's attempt, and compensate the effects that no other branch has taken over."""
        attempt = worker.attempt
        worker.restarts += 1
        log = attempt.scope.log()
        last = (await attempt.scope.discard()).previous
        if keep:
            kept = await self._fork(worker, last, "-abandoned")
            worker.abandoned.append(kept.name)
        self.usage += spent(attempt, log)


def spent(attempt: Attempt, log: list[sp.Commit]) -> sp.Usage:
    return sum((commit.usage for commit in log[attempt.start.index + 1 :]), sp.Usage())
