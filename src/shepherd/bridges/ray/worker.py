"""What runs on each node: an actor with a store and a session of its own."""

from __future__ import annotations

import asyncio
import fcntl
import os
import pickle
from collections import defaultdict
from contextlib import AsyncExitStack, suppress
from itertools import count
from typing import Any, NamedTuple

from ray import cloudpickle

from shepherd.bridges.ray import payload
from shepherd.bridges.ray.payload import Payload
from shepherd.bridges.ray.settings import ModelSettings
from shepherd.errors import ModelError, SandboxUnavailable, ShepherdError, StorageError
from shepherd.runtime.scope import scope_of
from shepherd.runtime.session import Session
from shepherd.trace.exchange.transfer import Name, SyncEndpoint, name_of
from shepherd.trace.storage.cache import lock_directory
from shepherd.trace.store import Store
from shepherd.workspace.observer import Observer
from shepherd.workspace.policy import ScopePolicy


class Done(NamedTuple):
    head: Name
    outcome: Payload
    """The pair of the result and the exception, one of which is None."""
    forks: list[tuple[Name, Name]]
    """The start and the head of each fork that the work left open."""
    warnings: list[str]
    fault: str
    """Why the work failed before any model had answered, if this node may be the cause."""


class _Warnings(Observer):
    def __init__(self) -> None:
        self.messages: list[str] = []

    def warn(self, message: str) -> None:
        self.messages.append(message)


def _free_directory() -> str:
    """The first store directory that no other worker on this machine uses. It is locked until this process ends."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    top = os.environ.get("SHEPHERD_WORKER_STORES") or os.path.join(cache, "shepherd", "workers")
    for path in (os.path.join(os.path.abspath(top), str(number)) for number in count()):
        os.makedirs(os.path.join(path, "code"), 0o700, exist_ok=True)
        with suppress(BlockingIOError):
            lock_directory(path, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return path
    raise AssertionError("the numbers never end")


class Worker:
    async def start(self, project: str, settings: dict[str, Any], models: ModelSettings) -> None:
        """Branches without an image show their project at the path that it has on the head."""
        self._directory = _free_directory()
        self._stops: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        models.install(self._directory)
        with Store(
            os.path.join(self._directory, "code"), store=f"{self._directory}/.shepherd", create=True
        ) as made:
            store = Store(project, store=made.path)
        # Branches that are here already belong to a killed worker, whose work was done again elsewhere.
        for row in store.refs.all():
            store.refs.move(row.id, None)
        self._warnings, self._exits = _Warnings(), AsyncExitStack()
        self._session = await self._exits.enter_async_context(
            Session(store, observer=self._warnings, **settings)
        )
        self._port = SyncEndpoint(store.graph)

    async def port(self, method: str, *args: Any) -> Any:
        return await asyncio.to_thread(getattr(self._port, method), *args)

    async def install(self, job: Payload) -> dict[str, str]:
        return payload.install(job, os.path.join(self._directory, "code"))

    async def stop(self, id: str) -> None:
        """Have `run` end early, and still give the steps taken."""
        self._stops[id].set()

    async def run(self, id: str, job: Payload, files: dict[str, str]) -> Done:
        head, models, offline, allow, options, work, args, kwargs = payload.unpack(
            job, self._port.commit, files
        )
        branch = self._session.create(None, head, ScopePolicy(*models))
        branch.policy.offline, branch.policy.allow, branch.policy.options = offline, allow, options

        async def perform() -> Payload:
            await branch.prepare()
            return payload.pack((await work(scope_of(branch), *args, **kwargs), None), modules=False)

        working, stopping = asyncio.create_task(perform()), asyncio.create_task(self._stops[id].wait())
        fault = ""
        try:
            await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
            working.cancel()
            await asyncio.wait([working])
            outcome = (
                _failure(ShepherdError("The work was stopped.")) if working.cancelled() else working.result()
            )
        except Exception as error:
            outcome = _failure(error)
            calls = sum(
                commit.usage.calls for each in branch.with_forks() for commit in each.log()[head.index + 1 :]
            )
            if isinstance(error, SandboxUnavailable | StorageError | ModelError) and not calls:
                fault = str(error)
        finally:
            stopping.cancel()
            del self._stops[id]
            left = branch.with_forks()
            for each in left:
                await each.drop()
        warnings, self._warnings.messages = self._warnings.messages, []
        forks = [(name_of(each.store.graph.get(each.start)), name_of(each.head)) for each in left[1:]]
        return Done(name_of(branch.head), outcome, forks, warnings, fault)

    async def close(self) -> None:
        await self._exits.aclose()


def _rebuilt(kind: type[Exception], message: str, attributes: dict[str, Any]) -> Exception:
    error = kind.__new__(kind, message)
    vars(error).update(attributes)
    return error


class _WithoutConstructor:
    """Unpickles as the exception. Pickle itself would call its class with the wrong arguments."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (type(self._error), str(self._error), vars(self._error))


def _failure(error: Exception) -> Payload:
    for form in (error, _WithoutConstructor(error)):
        with suppress(Exception):
            if str(pickle.loads(cloudpickle.dumps(form))) == str(error):
                return payload.pack((None, form), modules=False)
    return payload.pack((None, ShepherdError(f"{type(error).__name__}: {error}")), modules=False)
