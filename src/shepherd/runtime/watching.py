"""Watching a scope's commits."""

from __future__ import annotations

from collections.abc import Collection
from typing import Self

from shepherd.engine.run import current_context
from shepherd.errors import ShepherdError
from shepherd.runtime.operations import Caller, OperationResult, operate, own_context
from shepherd.trace.commits import Commit
from shepherd.workspace.branch import BranchRef, Feed


class Watch:
    """Commits queue up from the moment of the call, so a slow watcher misses none and holds nothing up."""

    def __init__(self, ref: BranchRef, since: Commit, without: Collection[str] = ()) -> None:
        if own_context(ref) is not None:
            raise ShepherdError(
                "A task cannot watch its own scope: each look would be a commit.", hint="Watch a fork."
            )
        self._ref = ref
        self._seen = since
        self._without = {without} if isinstance(without, str) else set(without)
        context = current_context()
        self._feed: Feed | None = (
            None if context and not context.run.replayer.is_done else ref.branch.feed(since)
        )

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Commit:
        done = await operate(self._ref, "watch", {}, self._next)
        if done.result == "closed":
            raise StopAsyncIteration
        self._seen = done.head
        return done.head

    async def _next(self, _: Caller) -> OperationResult:
        if self._feed is None:
            self._feed = self._ref.branch.feed(self._seen)
        while (commit := await self._feed.next()) and commit.event.kind in self._without:
            pass
        return OperationResult(commit) if commit else OperationResult(self._ref.branch.head, "closed")
