"""Copying commits between two stores that trust each other, in a conversation that sends only what is lacking."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from shepherd.trace.commits import Commit, Graph
from shepherd.trace.exchange import bundle, unbundle
from shepherd.trace.exchange.bundle import Execution, Object
from shepherd.trace.exchange.verify import Verifier
from shepherd.trace.storage import reach

Name = tuple[bytes, float]
"""An execution in any store: its commit's id, and its time."""
Caller = Callable[..., Awaitable[Any]]
"""Calls the method of that name on a `SyncEndpoint`, wherever that is."""

_KEYS, _BYTES = 5000, 16 << 20


def name_of(commit: Commit) -> Name:
    return bytes.fromhex(commit.id), commit.time


class SyncEndpoint:
    """One store's side of a transfer. Its methods block."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._verifier = Verifier(graph, contents=False)

    def commit(self, name: Name) -> Commit:
        return self._graph.get(unbundle.find_needed(self._graph, [name])[0])

    def history(self, names: list[Name]) -> list[Name]:
        """These executions and all that they lead to, oldest first."""
        return [name_of(commit) for commit in reach.history(self._graph, map(self.commit, names))]

    def unknown(self, names: list[Name]) -> list[Name]:
        known = "SELECT 1 FROM executions WHERE commit_id = ? AND time = ?"
        return [name for name in names if not self._graph.database.rows(known, name)]

    def contents(self, names: list[Name]) -> list[bytes]:
        """The objects that these commits add to those before them."""
        objects, keys = reach.Reach(self._graph), list[bytes]()
        for commit in map(self.commit, names):
            before = commit.parent_seq or commit.other_seq
            keys += objects.commit(commit, self._graph.get(before).snapshot if before else b"")
        return keys

    def lacking(self, keys: list[bytes]) -> list[bytes]:
        """The keys that this store lacks. The objects that it has are marked as in use, so that gc leaves them."""
        keep = "UPDATE objects SET writer = max(writer, ?) WHERE id = ?"
        with self._graph.objects.transaction() as db:
            return [
                key for key in keys if not db.execute(keep, (self._graph.objects.writers.own, key)).rowcount
            ]

    def read(self, keys: list[bytes]) -> list[Object]:
        """The objects of the first keys, as many as make a message of a bounded size."""
        found, size = [], 0
        for key in keys:
            found.append(Object(key, *self._graph.objects.stored(key)))
            size += len(found[-1].data)
            if size >= _BYTES:
                break
        return found

    def write(self, objects: list[Object]) -> None:
        for each in objects:
            if not self._graph.objects.put_stored(each.id, each.compressed, each.data):
                raise bundle.damaged(f"object {each.id.hex()} is not intact")
        self._graph.objects.flush()

    def records(self, names: list[Name]) -> tuple[list[Name], list[Execution]]:
        """What these executions link to, and themselves, as a bundle would have them."""
        sent = sorted(map(self.commit, names), key=lambda commit: commit.seq)
        needed = sorted(
            {seq for commit in sent for seq in reach.links(commit)} - {commit.seq for commit in sent}
        )
        places = {seq: place for place, seq in enumerate([*needed, *(commit.seq for commit in sent)])}
        needs = [name_of(commit) for commit in reach.commits(self._graph, needed)]
        return needs, [bundle.execution(commit, places) for commit in sent]

    def insert(self, needs: list[Name], executions: list[Execution], files: Mapping[str, str]) -> None:
        unbundle.insert(self._graph, self._verifier, needs, executions, files)


async def send(source: Caller, target: Caller, names: list[Name], files: Mapping[str, str]) -> int:
    """Copy these executions to `target`, and return the size of the objects that were sent.

    `files` says where the target has the code of their tasks.
    """
    new = await target("unknown", await source("history", names))
    keys, size = await source("contents", new), 0
    for start in range(0, len(keys), _KEYS):
        lacking = await target("lacking", keys[start : start + _KEYS])
        while lacking:
            objects = await source("read", lacking)
            await target("write", objects)
            lacking = lacking[len(objects) :]
            size += sum(len(each.data) for each in objects)
    # The named executions are sent even if the target has them, since they may have new annotations.
    await target("insert", *await source("records", list({*new, *names})), files)
    return size
