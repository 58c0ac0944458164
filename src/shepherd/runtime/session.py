"""`sp.open`, and what the scopes opened through it share: the store, the sandbox backend and model clients."""

from __future__ import annotations

import asyncio
import fcntl
import os
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from msgspec.structs import replace

from shepherd.engine.scheduler import in_context, tracking_tasks
from shepherd.errors import InvalidValue, ShepherdError
from shepherd.git import worktree
from shepherd.models import registry
from shepherd.models.registry import ModelLike
from shepherd.runtime.isolated.process import Guests
from shepherd.sandbox.backends import Backends, chosen
from shepherd.sandbox.config import BackendConfig, Network
from shepherd.sandbox.images.source import Image, ImageLike, as_image
from shepherd.sandbox.limits import Limits
from shepherd.sandbox.shell import split_secrets
from shepherd.sandbox.threads import in_thread
from shepherd.trace.branches import Branch, check_name
from shepherd.trace.commits import Commit, ShellState, State
from shepherd.trace.directory import aliases
from shepherd.trace.directory.importer import Import, import_project
from shepherd.trace.directory.scan import Progress
from shepherd.trace.directory.timeline import Timeline, locked
from shepherd.trace.events import EnvSet, Imported
from shepherd.trace.images import settings_of
from shepherd.trace.layout import PathLike
from shepherd.trace.storage.cache import Cache
from shepherd.trace.storage.trees import Entry
from shepherd.trace.store import Ref, Store
from shepherd.workspace.branch import LiveBranch
from shepherd.workspace.observer import Observer
from shepherd.workspace.policy import ScopePolicy

if TYPE_CHECKING:
    from shepherd.runtime.scope import Scope
    from shepherd.runtime.task import Task
    from shepherd.sandbox.images.library import Library

T = TypeVar("T")


class Session:
    """An async context manager. The sandbox backend is started only when something needs it."""

    def __init__(
        self,
        store: Store,
        *,
        network: Network = False,
        env: Mapping[str, str] | None = None,
        backend: str = "auto",
        limits: Limits | None = None,
        observer: Observer | None = None,
    ) -> None:
        self.store = store
        self.observer = observer or Observer()
        self.models = registry.Models()
        self.guests = Guests(self)
        self.live: dict[int, LiveBranch] = {}
        self.started: dict[int, Any] = {}
        """By execution, the tasks that started here: they may have no importable name."""
        self.called: dict[int, Any] = {}
        """The same for compensable tools. One execution can be in both, as the first of an edited task."""
        self.last_import = b""
        self.settings: dict[str, Any] = {"network": network, "env": env, "backend": backend, "limits": limits}
        """What a session elsewhere needs to be like this one."""
        self.env, self._secrets = split_secrets(env or {})
        self._exits = AsyncExitStack()
        self._closing = False

    @cached_property
    def cache(self) -> Cache:
        self._exits.callback((cache := Cache(self.store.location)).close)
        return cache

    @cached_property
    def mergers(self) -> ThreadPoolExecutor:
        """Apart from the default pool, where a small merge would wait behind the captures of busy scopes."""
        self._exits.callback((pool := ThreadPoolExecutor()).shutdown, wait=False)
        return pool

    @cached_property
    def backends(self) -> Backends:
        observer = self.observer
        setting = BackendConfig(
            self.store,
            self.cache,
            self._secrets,
            self.settings["network"],
            self.settings["limits"] or Limits(),
            observer.progress,
            observer.warn,
        )
        self._exits.push_async_callback((made := Backends(self.settings["backend"], setting)).close)
        return made

    async def __aenter__(self) -> Self:
        self._exits.callback(self.store.close)
        self._exits.enter_context(tracking_tasks())
        self._exits.push_async_callback(self.models.close)
        return self

    async def __aexit__(self, *exception: object) -> None:
        with in_context(None):
            await asyncio.shield(self._close())

    async def _close(self) -> None:
        async with self._exits:
            self._closing = True
            while self.live:  # Oldest first, so that a meta-agent stops before it can see its workers stop.
                await next(iter(self.live.values())).close()
            await self.guests.close()

    def scanner(self) -> Callable[[Progress], Import]:
        """A function, for any thread, that reads the project's directory as it is then."""
        graph, location = self.store.graph, self.store.location
        return partial(
            import_project, graph.trees, graph.layout.project, location, self.cache.path, worktree.read
        )

    async def scan(self) -> Import:
        return await in_thread(self.scanner(), self.observer.progress)

    async def import_directory(
        self, shell: ShellState, image: Commit | None = None, place: Callable[[Entry], Entry] | None = None
    ) -> Commit:
        """A first commit of the directory as it is now, which joins its history. `place` puts it into the `image`."""
        scan, graph = self.scanner(), self.store.graph

        def work(progress: Progress) -> Commit:
            with locked(self.store, fcntl.LOCK_SH):
                if (timeline := Timeline(self.store)).unfinished:
                    raise ShepherdError(
                        "An apply was cut short, so the directory is half changed.",
                        hint="Finish it with `shepherd apply "
                        "BRANCH`, or take it back with `shepherd apply BRANCH --undo`.",
                    )
                top, skipped, self.last_import = scan(progress)
                top = place(top) if place else top
                event = Imported(skipped, getattr(image and image.event, "image", ""))
                return graph.append(
                    None, event, State(top.ref, top.tree, shell), other=image, also=timeline.add_state
                )

        return await in_thread(work, self.observer.progress)

    async def library(self, work: Callable[[Library], T]) -> T:
        """Do something with the store's images, off the event loop."""
        from shepherd.sandbox.images.library import Library

        cache, warn = self.cache, self.observer.warn
        return await in_thread(
            lambda progress: work(Library(self.store, cache, progress, warn)), self.observer.progress
        )

    async def first_commit(self, image: Image | None, *, project: bool = True) -> Commit:
        """The project's directory as it is now, the image, or the one in the other."""
        graph, shell = self.store.graph, ShellState(env=dict(sorted(self.env.items())))
        if image is None:
            self.backends.launch()
            first = await self.import_directory(shell)
            await self.backends.get(first.snapshot)
            return first
        from shepherd.sandbox.images.start import first_snapshot

        base = await self.library(lambda library: library.get(image))
        label = getattr(base.event, "image", "")
        place = partial(first_snapshot, graph.trees, base.root, label, image)
        if project:
            return await self.import_directory(shell, base, place)
        top = await in_thread(lambda _: place(None))
        return graph.append(None, Imported((), label), State(top.ref, top.tree, shell), other=base)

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
            self.store.refs.configure(row.id, {**row.settings, **policy.settings()})
        shell = branch.head.shell
        if changed := sorted(name for name, value in self.env.items() if shell.env.get(name) != value):
            shell = replace(shell, env=dict(sorted({**shell.env, **self.env}.items())))
            branch.append(EnvSet(tuple(changed)), replace(branch.head.state, shell=shell))
        return branch

    def branch_at(self, ref: Ref, name: str | None = None, model: str | None = None) -> LiveBranch:
        """A new branch at a ref, with the model of the branch that the ref goes through."""
        commit = self.store.commit(ref)
        source = self.store.refs.get(ref.partition("@")[0]) if isinstance(ref, str) else None
        settings = source.settings if source else {}
        if "model" not in settings:
            calls = self.store.graph.log(commit.seq, kinds="model.intent")
            recorded = str(getattr(calls[-1].event, "model", "")) if calls else ""
            settings = {"model": recorded if ":" in recorded else None}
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

    def _check_open(self) -> None:
        if self._closing:
            raise ShepherdError("The sp.open block of this scope has ended.", hint="Open the project again.")

    def attach(self, row: Branch, policy: ScopePolicy) -> LiveBranch:
        self._check_open()
        if (branch := self.live.get(row.id)) is not None:
            policy.absorb(branch.policy)
            branch.policy = policy
            return branch
        row = self.store.refs.lock(row)
        try:
            head = self.store.graph.get(row.head)
        except ShepherdError:
            self.store.refs.unlock(row.id)
            raise
        self.live[row.id] = branch = LiveBranch(self, row, head, policy)
        return branch

    def create(
        self, name: str | None, head: Commit, policy: ScopePolicy, parent: str | None = None
    ) -> LiveBranch:
        self._check_open()
        settings = policy.settings()
        stem = "main" if parent is None else "fork-"
        row = self.store.refs.create(
            name, stem, head.seq, {**settings, **({"from": parent} if parent else {})}
        )
        self.live[row.id] = branch = LiveBranch(self, row, head, policy)
        return branch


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
) -> AsyncIterator[Scope]:
    """A scope on the branch of that name, or on a new branch whose first commit is the directory as it is.

    With `image`, the whole root is the branch, and the directory appears at its working directory unless `path` is
    None. Leaving the block stops every process that it started. Branches stay in the store.
    """
    image = None if image is None else as_image(image)
    if path is None and image is None and branch is None:
        raise InvalidValue(
            "With no path there is nothing to open.", hint="Give a directory, an image or a branch."
        )
    if branch is not None:
        check_name(branch)
    registry.check(model)
    backend = chosen(backend, network)
    if not isinstance(limits, Limits | None):
        raise InvalidValue(f"limits cannot be {limits!r}.", hint="Give an sp.Limits.")
    split_secrets(env or {})
    aliases.note(os.fsdecode(path or "."))
    opened = Store("." if path is None else path, store=store, create=True)
    async with Session(opened, network=network, env=env, backend=backend, limits=limits) as session:
        with in_context(None):
            live = await session.open(branch, model, image, project=path is not None)
            await session.backends.get(live.head.snapshot)
        yield live.scope
