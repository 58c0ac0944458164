"""`sp.open`, and the session behind it, which puts the layers together."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, Self, get_args

from msgspec.structs import replace

from shepherd.engine import hooks
from shepherd.engine.options import combine
from shepherd.engine.scheduler import InContext
from shepherd.errors import InvalidValue, ShepherdError
from shepherd.models import registry
from shepherd.models.registry import ModelLike
from shepherd.runtime.agent.mcp.tools import McpTools
from shepherd.runtime.agent.task import DefinedTask
from shepherd.runtime.isolated.task import load_task
from shepherd.runtime.scope import Scope, scope_of
from shepherd.runtime.task import Task
from shepherd.sandbox.backends import chosen
from shepherd.sandbox.config import Network, Processes
from shepherd.sandbox.devices import checked_devices
from shepherd.sandbox.images.source import Image, ImageLike, as_image
from shepherd.sandbox.limits import Limits
from shepherd.sandbox.proxy.allowlist import checked_hosts
from shepherd.trace.branches import Branch, check_name
from shepherd.trace.directory import aliases
from shepherd.trace.events import EnvSet
from shepherd.trace.images import settings_of
from shepherd.trace.layout import PathLike
from shepherd.trace.store import Ref, Store
from shepherd.workspace.branch import LiveBranch, OpenBranches
from shepherd.workspace.policy import ScopePolicy
from shepherd.workspace.resources import split_variables

LOADERS: dict[str, Any] = {
    "scope": scope_of,
    "definition": lambda reference: DefinedTask(*reference["definition"]),
    "mcp": McpTools.load,
    "source": lambda reference: load_task(reference["source"], reference["ref"]),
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
        commit = self.store.commit(ref)
        source = self.store.refs.get(ref.partition("@")[0]) if isinstance(ref, str) else None
        settings = source.settings if source else {}
        if "model" not in settings:
            calls = self.store.graph.log(commit.seq, kinds="model.intent")
            recorded = str(getattr(calls[-1].event, "model", "")) if calls else ""
            settings = {**settings, "model": recorded if ":" in recorded else None}
        parent = source.name if source else commit.id[:10]
        return self.create(name, commit, ScopePolicy.stored(settings, model), parent=parent)

    @asynccontextmanager
    async def scratch(self, ref: Ref) -> AsyncIterator[LiveBranch]:
        """A stand-in for a ref, which may be a past commit or a branch that is open elsewhere."""
        branch = self.branch_at(ref)
        try:
            yield branch
        finally:
            await branch.drop()


@asynccontextmanager
async def open(
    path: PathLike | None = ".",
    *,
    branch: str | None = None,
    model: ModelLike | None = None,
    image: ImageLike | None = None,
    network: Network = False,
    env: Mapping[str, str] | None = None,
    backend: str = "auto",
    store: PathLike | None = None,
    limits: Limits | None = None,
    secrets: Mapping[str, str] | None = None,
    processes: Processes = "keep",
    devices: Sequence[PathLike] = (),
    allow: Sequence[str] | None = None,
    effort: str | None = None,
    extra: dict[str, Any] | None = None,
) -> AsyncIterator[Scope]:
    """A scope on the branch of that name, or on a new branch whose first commit is the directory as it is.

    With `image`, the whole root is the branch, and the directory appears at its working directory unless `path` is
    None. Leaving the block stops every process that it started. Branches stay in the store.
    Commands get the variables in `env` and in `secrets`, and the latter are never recorded. Background processes
    come back in a fork with their memory, or with `processes="restart"` start again. `devices` are passed in.
    Commands reach the hosts in `allow` over HTTP and HTTPS. The branch keeps those, until it is given an empty list.
    It also keeps `effort` and `extra`, which are for the model calls whose task sets none.
    """
    image = None if image is None else as_image(image)
    if path is None and image is None and branch is None:
        raise InvalidValue(
            "With no path there is nothing to open.", hint="Give a directory, an image or a branch."
        )
    if branch is not None:
        check_name(branch)
    registry.check(model)
    options = combine({}, {"effort": effort, "extra": extra})
    backend = chosen(backend, network)
    if not isinstance(limits, Limits | None):
        raise InvalidValue(f"limits cannot be {limits!r}.", hint="Give an sp.Limits.")
    if processes not in get_args(Processes):
        raise InvalidValue(f"processes cannot be {processes!r}.", hint='Use "keep" or "restart".')
    passed, hosts = checked_devices(devices), checked_hosts(allow, network)
    split_variables(env or {}, secrets or {})
    aliases.note(os.fsdecode(path or "."))
    opened = Store("." if path is None else path, store=store, create=True)
    async with Session(
        opened,
        network=network,
        allow=hosts,
        env=env,
        secrets=secrets,
        backend=backend,
        limits=limits,
        processes=processes,
        devices=passed,
    ) as session:
        with InContext(None):
            live = await session.open(branch, model, image, project=path is not None)
            live.set_options(options)
            await live.backend()
        yield scope_of(live)
