"""The head's side: choosing a node, sending it a scope's commits, and taking the new ones back."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any, Self
from urllib.parse import urlsplit

import ray
from ray.autoscaler.sdk import request_resources
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shepherd.bridges.ray import payload
from shepherd.bridges.ray.payload import Payload
from shepherd.bridges.ray.settings import ModelSettings
from shepherd.bridges.ray.worker import Done, Worker
from shepherd.engine.run import current_context
from shepherd.errors import SandboxUnavailable, ShepherdError, explained
from shepherd.runtime.executor import Executor
from shepherd.runtime.scope import Scope, ref_of
from shepherd.sandbox.threads import in_thread
from shepherd.trace.exchange import transfer
from shepherd.trace.exchange.transfer import SyncEndpoint
from shepherd.workspace.branch import LiveBranch, OpenBranches

_TRIES = 4
_STOP_SECONDS = 30
_AVOID_NODE_SECONDS = 60
"""For one that is faulty or lost. Ray goes on listing a node for a while after it has died."""
_WAIT_FOR_NODE_SECONDS = 120


class _NodeFault(Exception):
    """A node's worker could not start, or could not take a job in."""


async def _result(reference: Any) -> Any:
    try:
        return await reference
    except RayTaskError as error:
        raise error.cause from None


class _Worker:
    """An actor on one node, for one session."""

    def __init__(self, node: str, session: OpenBranches) -> None:
        self.node = node
        self.running = 0
        self.is_shared = False
        """Whether it has had several jobs at once, so that its death cannot be laid to one of them."""
        self.receiving = asyncio.Lock()
        """Held while a job is sent, so that jobs that start together do not each send their shared image."""
        self._code: object = None
        self._files: dict[str, str] = {}
        placed = NodeAffinitySchedulingStrategy(node, soft=False)
        self.actor = ray.remote(Worker).options(num_cpus=0, scheduling_strategy=placed).remote()
        project = session.store.graph.layout.project
        self.started = self.actor.start.remote(project, session.settings, ModelSettings.here())

    async def port(self, method: str, *args: Any) -> Any:
        return await _result(self.actor.port.remote(method, *args))

    async def install(self, job: Payload) -> dict[str, str]:
        """Send a job's code, unless it is that of the job before. Gives the paths of its files on the node."""
        if (code := (job.modules, job.files)) != self._code:
            self._files, self._code = await _result(self.actor.install.remote(job)), code
        return self._files

    async def close(self) -> None:
        with suppress(Exception):
            await asyncio.wait_for(_result(self.actor.close.remote()), _STOP_SECONDS)
        ray.kill(self.actor)


class _Job:
    def __init__(self, packed: Payload) -> None:
        self.id, self.packed = os.urandom(8).hex(), packed
        self.is_stopping = False
        self.worker: _Worker | None = None
        """Where it runs, once it does."""


class RayExecutor(Executor):
    """Runs work on the nodes of the Ray cluster at `address`: by default one job for each of its cores.

    `bytes_sent` counts the objects that went to workers, and `retries` the jobs that were lost and ran again.
    """

    is_remote = True

    def __init__(self, address: str = "auto", jobs: int | None = None) -> None:
        super().__init__(jobs)
        self.bytes_sent = self.retries = 0
        self._address = address
        self._connected = self._has_asked = False
        self._workers: dict[tuple[OpenBranches, str], _Worker] = {}
        self._ports: dict[OpenBranches, SyncEndpoint] = {}
        self._avoid_until: dict[str, float] = {}
        self._hosts: dict[str, str] = {}
        self._listing: asyncio.Future[dict[str, float]] | None = None

    async def __aenter__(self) -> Self:
        if not ray.is_initialized():
            await asyncio.to_thread(self._connect)
            self._connected = True
        cores = int(sum((await self._cores()).values()))
        self._resize(max(1, cores))
        if self.jobs > cores:  # Workers reserve nothing, so an autoscaler has to be told.
            self._has_asked = True
            await asyncio.to_thread(request_resources, num_cpus=self.jobs)
        return self

    def _connect(self) -> None:
        try:
            place = urlsplit(self._address if "://" in self._address else f"//{self._address}")
            if place.port:  # Ray itself would go on trying for minutes.
                socket.create_connection((place.hostname, place.port), timeout=10).close()
            ray.init(self._address, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, ValueError, RuntimeError) as error:
            raise ShepherdError(
                f"Cannot reach Ray at {self._address}: {error}.",
                hint="Start a cluster with `ray start --head`, and give the address that it prints.",
            ) from error

    async def __aexit__(self, *exception: object) -> None:
        while self._workers:
            await self._workers.popitem()[1].close()
        if self._has_asked:
            self._has_asked = False
            await asyncio.to_thread(request_resources, num_cpus=0)
        if self._connected:
            self._connected = False
            await asyncio.to_thread(ray.shutdown)

    async def _cores(self) -> dict[str, float]:
        listed = await asyncio.to_thread(ray.nodes)
        self._hosts = {
            each["NodeID"]: f"{each['NodeID'][:8]} ({each['NodeManagerAddress']})" for each in listed
        }
        return {
            each["NodeID"]: cores
            for each in listed
            if each["Alive"] and (cores := each["Resources"].get("CPU"))
        }

    async def _recent_cores(self) -> dict[str, float]:
        """Jobs that start together share one listing of the nodes."""
        if self._listing is None or self._listing.done():
            self._listing = asyncio.ensure_future(self._cores())
        return await asyncio.shield(self._listing)

    async def _least_busy(self, session: OpenBranches, tried: Collection[str]) -> str | None:
        """None if every node has been `tried`."""
        deadline = time.monotonic() + _WAIT_FOR_NODE_SECONDS
        while not (cores := await self._recent_cores()):
            if time.monotonic() > deadline:
                raise ShepherdError(
                    "The Ray cluster has no node with a CPU.", hint="Add one, and run this again."
                )
            await asyncio.sleep(1)

        def load(id: str) -> tuple[bool, float]:
            worker = self._workers.get((session, id))
            return time.monotonic() < self._avoid_until.get(id, 0), worker.running / cores[
                id
            ] if worker else 0

        return min((id for id in cores if id not in tried), key=load, default=None)

    async def _run(self, scope: Scope, work: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        branch = ref_of(scope).branch
        controls, head = branch.policy, branch.head
        if not ray.is_initialized():
            raise ShepherdError(
                "The executor is not connected.", hint="Use it as in `async with RayExecutor(...)`."
            )
        if (
            current_context()
            or controls.active_budgets()
            or any(each.active for each in controls.interceptors)
        ):
            raise ShepherdError(
                "Interceptors, budgets and a calling task cannot follow work to another node.",
                hint="Set them up in the work.",
            )
        policy = ((controls.named, controls.model), controls.offline, controls.allow, controls.options)
        job = _Job(payload.pack((head, *policy, work, args, kwargs), modules=True))
        running = asyncio.create_task(self._run_and_follow(branch, job))
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:  # The steps that it has taken are fetched first.
            job.is_stopping = True
            if job.worker is not None:
                job.worker.actor.stop.remote(job.id)
                await asyncio.wait([running], timeout=_STOP_SECONDS)
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)
            raise

    async def _run_and_follow(self, branch: LiveBranch, job: _Job) -> Any:
        session, head = branch.session, branch.head
        port = self._ports.setdefault(session, SyncEndpoint(session.store.graph))
        done = await self._run_with_retries(session, port, job)
        for message in done.warnings:
            session.observer.warn(message)
        branch.check_open()
        if branch.head.seq != head.seq:
            raise ShepherdError(
                f"{branch.name} moved while its work ran elsewhere. That work is kept: fork {done.head[0].hex()[:10]}."
            )
        await branch.follow(port.commit(done.head))
        for start, end in done.forks:
            fork = session.create(None, port.commit(start), branch.policy.fork(None), parent=branch.name)
            await fork.follow(port.commit(end))
            await fork.close()
        result, error = payload.unpack(done.outcome, port.commit, job.packed.files)
        if error is not None:
            raise error
        return result

    async def _run_with_retries(self, session: OpenBranches, port: SyncEndpoint, job: _Job) -> Done:
        """Try another node after a fault, and again after a loss. Only one try moves the branch, so work counts once.

        A job whose worker has died gets a worker of its own from then on, since it may be the killer.
        """
        faults: dict[str, str] = {}
        losses, is_suspect, last = 0, False, None
        while (node := await self._least_busy(session, faults)) is not None:
            worker = _Worker(node, session) if is_suspect else self._shared_worker(session, node)
            worker.running += 1
            worker.is_shared |= worker.running > 1
            try:
                last = await self._run_on(worker, port, job)
                if not last.fault or job.is_stopping:
                    self._blame(session, faults)
                    return last
                faults[node] = last.fault
            except _NodeFault as fault:
                faults[node] = str(fault)
                self._give_up(session, worker, f"cannot work ({fault})")
            except RayError as error:
                self.retries, losses, is_suspect = self.retries + 1, losses + (not worker.is_shared), True
                self._give_up(session, worker, "was lost. Its work runs again")
                if losses == _TRIES or job.is_stopping:
                    raise ShepherdError(
                        f"The work lost its worker {losses} times, the last on node {self._hosts[node]}.",
                        hint="Check that it does not run out of memory or end its own process, and that every node "
                        f"has this release of Shepherd. Ray said: {error}",
                    ) from None
            finally:
                worker.running, job.worker = worker.running - 1, None
                worker.is_shared &= worker.running > 0
                if self._workers.get((session, node)) is not worker and not worker.running:
                    await worker.close()
        if last is not None:  # It fails alike everywhere, so the cause is no node's.
            return last
        causes = "".join(f"\n{self._hosts[node]}: {cause}" for node, cause in faults.items())
        raise SandboxUnavailable(f"No node can run the work.{causes}\n", hint="Mend one, and run this again.")

    def _shared_worker(self, session: OpenBranches, node: str) -> _Worker:
        if (session, node) not in self._workers:
            self._workers[session, node] = _Worker(node, session)
        return self._workers[session, node]

    def _blame(self, session: OpenBranches, faults: dict[str, str]) -> None:
        """Avoid the nodes that failed at work which another has done."""
        for node, cause in faults.items():
            if time.monotonic() >= self._avoid_until.get(node, 0):
                session.observer.notice(f"Node {self._hosts[node]} is avoided for a while: {cause}")
            self._avoid_until[node] = time.monotonic() + _AVOID_NODE_SECONDS

    def _give_up(self, session: OpenBranches, worker: _Worker, what: str) -> None:
        self._avoid_until[worker.node] = time.monotonic() + _AVOID_NODE_SECONDS
        if self._workers.get((session, worker.node)) is worker:
            del self._workers[session, worker.node]
            session.observer.warn(f"The worker on node {self._hosts[worker.node]} {what}.")

    async def _run_on(self, worker: _Worker, port: SyncEndpoint, job: _Job) -> Done:
        async def here(method: str, *args: Any) -> Any:
            return await in_thread(lambda _: getattr(port, method)(*args))

        async with worker.receiving:
            try:
                await asyncio.shield(_result(worker.started))
                files = await worker.install(job.packed)
                sent = await transfer.send(here, worker.port, job.packed.commits, files)
            except RayError:
                raise
            except Exception as error:
                raise _NodeFault(explained(error)) from error
            self.bytes_sent += sent
        job.worker = worker
        done: Done = await _result(worker.actor.run.remote(job.id, job.packed._replace(modules={}), files))
        made = [done.head, *done.outcome.commits, *(name for fork in done.forks for name in fork)]
        await transfer.send(worker.port, here, made, job.packed.files)
        return done
