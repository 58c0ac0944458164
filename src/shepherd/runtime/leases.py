"""Branches for a long-lived server, which holds each only while it acts on it, so that others can use it between."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from shepherd.errors import BranchBusy, InvalidValue
from shepherd.models import registry
from shepherd.runtime.scope import scope_of
from shepherd.runtime.session import Session
from shepherd.trace.branches import check_name
from shepherd.trace.store import Ref
from shepherd.workspace.branch import LiveBranch


class BranchLeases:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.store = session.store
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    @asynccontextmanager
    async def branch(self, name: str, model: str | None = None) -> AsyncIterator[LiveBranch]:
        async with self._turns[name]:
            if (row := self.store.branch(name)).id in self.session.live:
                raise BranchBusy(
                    f"A meta-agent is working on {name}.", hint="Wait for it, or fork that branch."
                )
            branch = self.session.reopen(row, model)
            try:
                yield branch
            finally:
                for each in branch.with_forks():
                    await each.close()

    async def fork(
        self, ref: Ref | None, name: str | None, model: str | None, note: str | None
    ) -> LiveBranch:
        """A new branch, closed again. Without `ref`, it starts from the project's directory."""
        registry.check(model)
        if name is not None:
            check_name(name)
            self.store.refs.check_free(name)
        if note is not None and not note.strip():
            raise InvalidValue("The note is empty.", hint="Give some text, or leave it out.")
        branch = (
            await self.session.open(name, model) if ref is None else self.session.branch_at(ref, name, model)
        )
        try:
            if note:
                await scope_of(branch).inject(note)
        finally:
            await branch.close()
        return branch
