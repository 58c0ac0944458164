"""The head's side: choosing a node, sending it a scope's commits, and taking the new ones back."""

from __future__ import annotations

import asyncio
import logging
import socket
import time
from contextlib import suppress
from typing import Any, Self
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shepherd.bridges.ray import payload
from shepherd.bridges.ray.payload import Payload
from shepherd.bridges.ray.worker import Done, Worker
from shepherd.engine.run import current_context
from shepherd.errors import ShepherdError
from shepherd.runtime.executor import Executor
from shepherd.runtime.scope import Scope, ref_of
from shepherd.sandbox.threads import in_thread
from shepherd.trace.exchange import transfer
from shepherd.trace.exchange.transfer import SyncEndpoint
from shepherd.workspace.branch import OpenBranches

_TRIES = 4
_AVOID_LOST_NODE_SECONDS = 60
"""Ray goes on listing a node for a while after it has died."""
_WAIT_FOR_NODE_SECONDS = 120


async def _result(reference: Any) -> Any:
    try:
        return await reference
    except RayTaskError as error:
        raise error.cause from None
    except asyncio.CancelledError:
        with suppress(Exception):
            ray.cancel(reference)
        raise


class _Node:
    """One node's worker for one session."""

    def __init__(self, id: str, session: OpenBranches) -> None:
        self.id = id
        self.running = 0
        self.receiving = asyncio.Lock()
        """Held while a job is sent, so that jobs that start together do not each send their shared image."""
        placed = NodeAffinitySchedulingStrategy(id, soft=False)
        self.actor = ray.remote(Worker).options(num_cpus=0, scheduling_strategy=placed).remote()
        self.started = self.actor.start.remote(session.store.graph.layout.project, session.settings)

    async def port(self, method: str, *args: Any) -> Any:
        return await _result(self.actor.port.remote(method, *args))


class RayExecutor(Executor):
    """Runs work on the nodes of the Ray cluster at `address`: by default one job for each of its cores.

    `bytes_sent` counts the objects that went to workers, and `retries` the jobs that were lost and ran again.
    """

    def __init__(self, address: str = "auto", jobs: int | None = None) -> None:
        super().__init__(jobs)
        self.bytes_sent = self.retries = 0
        self._address = address
        self._connected = False
        self._nodes: dict[tuple[OpenBranches, str], _Node] = {}
        self._ports: dict[OpenBranches, SyncEndpoint] = {}
        self._avoid_until: dict[str, float] = {}

    async def __aenter__(self) -> Self:
        if not ray.is_initialized():
            await asyncio.to_thread(self._connect)
            self._connected = True
        self._resize(max(1, int(sum((await self._cores()).values()))))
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
        nodes, self._nodes = list(self._nodes.values()), {}
        for node in nodes:
            with suppress(Exception):
                await asyncio.wait_for(_result(node.actor.close.remote()), 30)
            ray.kill(node.actor)
        if self._connected:
            self._connected = False
            await asyncio.to_thread(ray.shutdown)

    async def _cores(self) -> dict[str, float]:
        listed = await asyncio.to_thread(ray.nodes)
        return {
            each["NodeID"]: cores
            for each in listed
            if each["Alive"] and (cores := each["Resources"].get("CPU"))
        }

    async def _least_busy(self, session: OpenBranches) -> _Node:
        deadline = time.monotonic() + _WAIT_FOR_NODE_SECONDS
        while not (cores := await self._cores()):
            if time.monotonic() > deadline:
                raise ShepherdError(
                    "The Ray cluster has no node with a CPU.", hint="Add one, and run this again."
                )
            await asyncio.sleep(1)

        def load(id: str) -> tuple[bool, float]:
            node = self._nodes.get((session, id))
            return time.monotonic() < self._avoid_until.get(id, 0), node.running / cores[id] if node else 0

        chosen = min(cores, key=load)
        if (session, chosen) not in self._nodes:
            self._nodes[session, chosen] = _Node(chosen, session)
        return self._nodes[session, chosen]

    async def _run(self, scope: Scope, work: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        branch = ref_of(scope).branch
        controls, session, head = branch.policy, branch.session, branch.head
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
        job = payload.pack(
            (
                head,
                (controls.named, controls.model),
                controls.offline,
                controls.allow,
                controls.options,
                work,
                args,
                kwargs,
            ),
            modules=True,
        )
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
            fork = session.create(None, port.commit(start), controls.fork(None), parent=branch.name)
            await fork.follow(port.commit(end))
            await fork.close()
        result, error = payload.unpack(done.outcome, port.commit, job.files)
        if error is not None:
            raise error
        return result

    async def _run_with_retries(self, session: OpenBranches, port: SyncEndpoint, job: Payload) -> Done:
        """Run a job again if its node is lost. Only a try that completes moves the branch, so work counts once."""
        for _ in range(_TRIES):
            node = await self._least_busy(session)
            node.running += 1
            try:
                return await self._run_on(node, port, job)
            except RayError as error:
                cause = error
                self.retries += 1
                key = (session, node.id)
                if self._nodes.get(key) is node:
                    self._avoid_until[node.id] = time.monotonic() + _AVOID_LOST_NODE_SECONDS
                    ray.kill(self._nodes.pop(key).actor)
                    session.observer.warn(f"The worker on node {node.id[:8]} was lost. Its work runs again.")
            finally:
                node.running -= 1
        raise ShepherdError(
            f"The work was lost {_TRIES} times.",
            hint=f"Check that every node has this release of Shepherd. Ray said: {cause}",
        )

    async def _run_on(self, node: _Node, port: SyncEndpoint, job: Payload) -> Done:
        async def here(method: str, *args: Any) -> Any:
            return await in_thread(lambda _: getattr(port, method)(*args))

        async with node.receiving:
            await asyncio.shield(_result(node.started))
            files = await _result(node.actor.install.remote(job))
            sent = await transfer.send(here, node.port, job.commits, files)
            self.bytes_sent += sent
        done: Done = await _result(node.actor.run.remote(job._replace(modules={}), files))
        made = [done.head, *done.outcome.commits, *(name for fork in done.forks for name in fork)]
        await transfer.send(node.port, here, made, job.files)
        return done
