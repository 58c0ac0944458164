"""The session behind `sp.open` and each command, which puts the layers together."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self

from msgspec.structs import replace

from shepherd.engine import hooks
from shepherd.engine.scheduler import InContext
from shepherd.errors import InvalidValue, ShepherdError
from shepherd.models.registry import ModelLike
from shepherd.sandbox.images.source import Image
from shepherd.trace.branches import Branch
from shepherd.trace.events import EnvSet
from shepherd.trace.images import settings_of
from shepherd.trace.store import Ref, Store
from shepherd.workspace.branch import LiveBranch, OpenBranches
from shepherd.workspace.origin import origin_of
from shepherd.workspace.policy import ScopePolicy

if TYPE_CHECKING:
    from shepherd.runtime.task import Task


def _module(name: str) -> Any:
    """Most commands load nothing from a trace, and start sooner without these modules."""
    return import_module(f"shepherd.runtime.{name}")


LOADERS: dict[str, Any] = {
    "scope": lambda source: _module("scope").scope_of(source),
    "definition": lambda reference: _module("agent.task").DefinedTask(*reference["definition"]),
    "mcp": lambda *given: _module("agent.mcp.tools").McpTools.load(*given),
    "source": lambda reference: _module("isolated.task").load_task(reference["source"], reference["ref"]),
}


class Session(OpenBranches):
    """An async context manager."""

    def __init__(self, store: Store, **settings: Any) -> None:
        super().__init__(store, LOADERS, **settings)

    async def __aenter__(self) -> Self:
        self.exits.callback(self.store.close)
        self.exits.enter_context(hooks.installed())
        self.exits.push_async_callback(self.models.close)
        return self

    async def __aexit__(self, *exception: object) -> None:
        with InContext(None):
            await asyncio.shield(self._close())

    async def _close(self) -> None:
        async with self.exits:
            await self.close_branches()

    async def open(
        self,
        name: str | None,
        model: ModelLike | None = None,
        image: Image | None = None,
        *,
        project: bool = True,
    ) -> LiveBranch:
        """The branch of that name, or a new one."""
        if name is not None and (row := self.store.refs.get(name)):
            if image and not settings_of(self.store.graph.trees, self.store.graph.get(row.head).root):
                raise ShepherdError(
                    f"The branch {name} exists, and has no image.", hint="Choose another name."
                )
            return self.reopen(row, model)
        if image is None and not project:
            raise InvalidValue(
                f"There is no branch {name}, and no path or image to start it from.", hint="Give one."
            )
        first = await self.first_commit(image, project=project)
        await self.backends.get(first.snapshot)
        branch = self.create(name, first, ScopePolicy(model))
        self.observer.commit(branch.name, first)
        await branch.prepare()
        return branch

    def check_model(self, task: Task, model: ModelLike | None, name: str | None = None) -> None:
        """Fail before any work if an agent would have no model on the branch of that name."""
        if task.is_agent and "model" not in task.settings:
            row = self.store.refs.get(name or "")
            self.models.get(ScopePolicy.stored(row.settings if row else {}, model).model)

    def reopen(self, row: Branch, model: ModelLike | None = None) -> LiveBranch:
        branch = self.attach(row, policy := ScopePolicy.stored(row.settings, model))
        if isinstance(model, str):
            self.store.refs.configure(row.id, {**branch.row.settings, **policy.settings()})
        shell = branch.head.shell
        if changed := sorted(name for name, value in self.env.items() if shell.env.get(name) != value):
            shell = replace(shell, env=dict(sorted({**shell.env, **self.env}.items())))
            branch.append(EnvSet(tuple(changed)), replace(branch.head.state, shell=shell))
        return branch

    def branch_at(self, ref: Ref, name: str | None = None, model: str | None = None) -> LiveBranch:
        """A new branch at a ref, with the model and the allowed hosts of the branch that the ref goes through."""
        commit, parent, settings = origin_of(self.store, ref)
        return self.create(name, commit, ScopePolicy.stored(settings, model), parent=parent)

    @asynccontextmanager
    async def scratch(self, ref: Ref) -> AsyncIterator[LiveBranch]:
        """A stand-in for a ref, which may be a past commit or a branch that is open elsewhere."""
        branch = self.branch_at(ref)
        try:
            yield branch
        finally:
            await branch.drop()
