"""Forking and running from the page, and the list of what has been done there, each with its undoing."""

from __future__ import annotations

import asyncio
from collections import deque
from contextlib import AsyncExitStack, suppress
from time import time
from typing import Any

from shepherd.errors import BranchBusy, InvalidValue, ShepherdError
from shepherd.models import registry
from shepherd.models.registry import ModelLike
from shepherd.presentation.overview import last_task
from shepherd.runtime.leases import BranchLeases
from shepherd.runtime.resume import finished_agent, has_follow_up, unfinished, with_options
from shepherd.runtime.scope import scope_of
from shepherd.runtime.task import Task
from shepherd.trace.commits import Commit
from shepherd.viewer.outline import Json
from shepherd.workspace.branch import LiveBranch

_REMEMBERED = 50
_NO_READER = (
    "No agent would read the note: no task is under way there, and none that has ended takes a follow-up."
)


class Actions:
    def __init__(self, leases: BranchLeases, model: ModelLike | None = None) -> None:
        """`model` is for the branches that have none of their own."""
        self._leases, self._store, self._model = leases, leases.store, model
        self._running: dict[str, asyncio.Task[None]] = {}
        self._history: deque[Json] = deque(maxlen=_REMEMBERED)

    def jobs(self) -> Json:
        return {"running": list(self._running), "history": list(self._history)}

    def done(self, text: str, undo: Json | None) -> Json:
        """Note an action. `undo` holds the arguments of the change that takes it back: see `viewer.changes`."""
        self._history.append(entry := {"done": text, "undo": undo, "time": time()})
        return entry

    async def close(self) -> None:
        for name in list(self._running):
            await self.stop(name)

    async def fork(self, seq: int, branch: str | None, name: str, note: str, model: str, run: bool) -> Json:
        """`branch` is the one on which the user found the commit, and whose model the fork takes."""
        commit = self._store.graph.get(seq)
        ref: Commit | str = commit
        with suppress(ShepherdError):
            place = f"{branch}@{commit.index}"
            if self._store.commit(place).seq == commit.seq:
                ref = place
        made = await self._leases.fork(ref, name.strip() or None, model.strip() or None, note.strip() or None)
        can_run = last_task(self._store, made.head.seq)[1] in ("unfinished", "failed") or has_follow_up(made)
        if note.strip() and not can_run:
            async with self._leases.branch(made.name) as live:
                await live.drop()
            raise InvalidValue(_NO_READER, hint="Fork at a step inside a task, or leave the note out.")
        if run and can_run:
            await self._start(made.name)
        text = (
            f"Forked {made.name}." if can_run else f"Forked {made.name}. No task was under way at that step."
        )
        undo = {"action": "discard", "seq": seq, "branch": made.name}
        return {"branch": made.name, "unfinished": can_run, **self.done(text, undo)}

    async def resume(
        self,
        branch: str,
        note: str = "",
        model: str = "",
        max_turns: int | None = None,
        max_tokens: int | None = None,
        timeout: float | None = None,
        max_cost: float | None = None,
    ) -> Json:
        """Carry on a task, or with a note follow up a finished agent. What is left out stays as it was."""
        limits = {"max_turns": max_turns, "max_tokens": max_tokens, "timeout": timeout}
        options = {name: value for name, value in limits.items() if value is not None}
        head = self._store.branch(branch).head
        await self._start(branch, note.strip(), model.strip() or None, options, max_cost)
        return self.done(f"Resumed {branch}.", {"action": "revert", "seq": head, "branch": branch})

    async def _start(
        self,
        name: str,
        note: str = "",
        model: str | None = None,
        options: dict[str, Any] | None = None,
        max_cost: float | None = None,
    ) -> None:
        """Whatever keeps the run from starting is raised. What stops it later is kept in the store."""
        self.check_idle(name)
        registry.check(model)
        async with AsyncExitStack() as lease:
            branch = await lease.enter_async_context(self._leases.branch(name, model))
            branch.policy.model = branch.policy.model or self._model
            task = with_options(branch.session, branch.log(), options or {})
            if not ((note or branch.notes()) and finished_agent(branch)):
                if note and last_task(self._store, branch.head.seq)[1] in ("idle", "done"):
                    raise InvalidValue(_NO_READER, hint="Fork at a step inside a task.")
                unfinished(branch)
            if max_cost is not None:
                lease.enter_context(scope_of(branch).budget(cost=max_cost))
            if note:
                await scope_of(branch).inject(note)
            self._running[name] = running = asyncio.create_task(_run(lease.pop_all(), branch, task))
            running.add_done_callback(lambda _: self._running.pop(name, None))
        await asyncio.sleep(0)  # Once the run has begun, it lets go of the branch however it ends.

    async def stop(self, branch: str) -> Json:
        if (task := self._running.get(branch)) is not None:
            task.cancel()
            await asyncio.wait([task])
        return {}

    def check_idle(self, branch: str) -> None:
        if branch in self._running:
            raise BranchBusy(f"{branch} is running.", hint="Stop it, or wait for its end.")


async def _run(lease: AsyncExitStack, branch: LiveBranch, task: Task | None) -> None:
    async with lease:
        began = time()
        try:
            await scope_of(branch).resume(task)
        except Exception as error:
            branch.note_stop(error, began)
