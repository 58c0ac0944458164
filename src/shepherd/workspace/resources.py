"""What the branches of one session share: the store, the sandbox backends and the model clients."""

from __future__ import annotations

import fcntl
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, closing, nullcontext
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

from shepherd.errors import ShepherdError
from shepherd.git import worktree
from shepherd.models import registry
from shepherd.sandbox.backends import Backends
from shepherd.sandbox.config import BackendConfig, Network, Processes
from shepherd.sandbox.images.source import Image
from shepherd.sandbox.limits import Limits
from shepherd.sandbox.shell import split_secrets
from shepherd.sandbox.threads import in_thread
from shepherd.trace.commits import Commit, ShellState, State
from shepherd.trace.directory.importer import Import, import_project
from shepherd.trace.directory.scan import Mirror, Progress
from shepherd.trace.directory.timeline import Timeline, locked
from shepherd.trace.events import Imported
from shepherd.trace.storage.cache import Cache
from shepherd.trace.storage.trees import Entry
from shepherd.trace.store import Store
from shepherd.workspace.observer import Observer

if TYPE_CHECKING:
    from shepherd.sandbox.images.library import Library
    from shepherd.sandbox.overlay.first_layer import FirstLayer

T = TypeVar("T")


class Resources:
    """Each is started only when something needs it, and ended with `exits`."""

    def __init__(
        self,
        store: Store,
        *,
        network: Network = False,
        allow: tuple[str, ...] | None = None,
        env: Mapping[str, str] | None = None,
        secrets: Mapping[str, str] | None = None,
        backend: str = "auto",
        limits: Limits | None = None,
        processes: Processes = "keep",
        devices: Sequence[str] = (),
        observer: Observer | None = None,
    ) -> None:
        self.store = store
        self.observer = observer or Observer()
        self.models = registry.Models()
        self.last_import = b""
        self.settings: dict[str, Any] = {
            "network": network, "env": env, "secrets": secrets, "backend": backend, "limits": limits,
            "processes": processes, "devices": tuple(devices), "allow": allow,
        }  # fmt: skip
        """What a session elsewhere needs to be like this one."""
        self.env, self._secrets = split_variables(env or {}, secrets or {})
        self.exits = AsyncExitStack()
        self._shared: dict[object, Any] = {}

    def shared(self, make: Callable[[Resources], T]) -> T:
        """The session's one instance of a resource that a higher layer defines."""
        if make not in self._shared:
            self._shared[make] = make(self)
        found: T = self._shared[make]
        return found

    @cached_property
    def cache(self) -> Cache:
        self.exits.callback((cache := Cache(self.store.location)).close)
        return cache

    @cached_property
    def mergers(self) -> ThreadPoolExecutor:
        """Apart from the default pool, where a small merge would wait behind the captures of busy scopes."""
        self.exits.callback((pool := ThreadPoolExecutor()).shutdown, wait=False)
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
            self.settings["processes"],
            self.settings["devices"],
            self.settings["allow"] or (),
        )
        self.exits.push_async_callback((made := Backends(self.settings["backend"], setting)).close)
        return made

    def anticipate(self, commit: Commit) -> None:
        """Have a sandbox mount the commit's files on another core, while this one records the fork or the revert."""
        if "backends" in vars(self):
            self.backends.anticipate(commit)

    def scanner(self, mirror: Mirror | None = None) -> Callable[[Progress], Import]:
        """A function, for any thread, that reads the project's directory as it is then."""
        graph, location = self.store.graph, self.store.location
        arguments = (graph.trees, graph.layout.project, location, self.cache.path, worktree.read)
        return partial(import_project, *arguments, mirror=mirror)

    async def scan(self) -> Import:
        return await in_thread(self.scanner(), self.observer.progress)

    async def import_directory(
        self,
        shell: ShellState,
        image: Commit | None = None,
        place: Callable[[Entry], Entry] | None = None,
        layer: FirstLayer | None = None,
    ) -> Commit:
        """A first commit of the directory as it is now, which joins its history. `place` puts it into the `image`."""
        scan, graph = self.scanner(layer), self.store.graph

        def work(progress: Progress) -> Commit:
            with locked(self.store, fcntl.LOCK_SH):
                if (timeline := Timeline(self.store)).unfinished:
                    raise ShepherdError(
                        "An apply was cut short, so the directory is half changed.",
                        hint="Finish it with `shepherd apply "
                        "BRANCH`, or take it back with `shepherd apply BRANCH --undo`.",
                    )
                with closing(layer) if layer else nullcontext():
                    top, skipped, self.last_import = scan(progress)
                    if layer:
                        layer.publish(top)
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
            first = await self.import_directory(shell, layer=self.backends.first_layer())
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


def split_variables(
    env: Mapping[str, str], secrets: Mapping[str, str]
) -> tuple[dict[str, str], dict[str, str]]:
    """The variables to record, and those that must never be. Raises if one of either is not valid."""
    plain, guessed = split_secrets({**env, **secrets})
    return {name: value for name, value in plain.items() if name not in secrets}, {**guessed, **secrets}
