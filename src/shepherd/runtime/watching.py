"""Watching a scope's commits."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Self

from shepherd.errors import ShepherdError
from shepherd.runtime.branch import Feed
from shepherd.runtime.lanes import current_lane
from shepherd.runtime.operations import Done, operate, own_lane
from shepherd.runtime.run import Step
from shepherd.trace.commits import Commit

if TYPE_CHECKING:
    from shepherd.runtime.scope import Scope


class Watch:
    """Commits queue up from the moment of the call, so a slow watcher misses none and holds nothing up."""

    def __init__(self, scope: Scope, since: Commit, without: Collection[str] = ()) -> None:
        if own_lane(scope) is not None:
            raise ShepherdError(
                "A task cannot watch its own scope: each look would be a commit. Watch a fork."
            )
        self._scope = scope
        self._seen = since
        self._without = {without} if isinstance(without, str) else set(without)
        lane = current_lane.get()
        self._feed: Feed | None = (
            None if lane and not lane.run.record.exhausted else scope._branch.feed(since)
        )

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Commit:
        done = await operate(self._scope, "watch", {}, self._next)
        if done.result == "closed":
            raise StopAsyncIteration
        self._seen = done.head
        return done.head

    async def _next(self, _: Step | None) -> Done:
        if self._feed is None:
            self._feed = self._scope._branch.feed(self._seen)
        while (commit := await self._feed.next()) and commit.event.kind in self._without:
            pass
        return Done(commit) if commit else Done(self._scope._branch.head, "closed")
