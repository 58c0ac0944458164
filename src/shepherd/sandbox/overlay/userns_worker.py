"""Layers whose files belong to subordinate ids.

Outside a user namespace, the user can neither write, read nor remove such files. So a worker does: a process
that is root in a namespace with the sandboxes' ids, and has the store open too.
"""

from __future__ import annotations

import logging
import os
import sys
import threading
from contextlib import closing, suppress
from functools import lru_cache
from multiprocessing.connection import Connection
from typing import Any

from shepherd.errors import SandboxUnavailable
from shepherd.sandbox.capture import Captured
from shepherd.sandbox.channel import explained
from shepherd.sandbox.helper.ids import enter_user_namespace
from shepherd.sandbox.helper.messages import IdMap
from shepherd.sandbox.interpreter import start_python
from shepherd.sandbox.overlay.costs import Cost, Usage
from shepherd.sandbox.overlay.layer_cache import Layer
from shepherd.sandbox.overlay.layers import Layers, Upper
from shepherd.sandbox.protocol import BaseCandidates
from shepherd.sandbox.stat_cache import StatCache
from shepherd.trace.directory.checkout import remove_tree
from shepherd.trace.directory.scan import Progress
from shepherd.trace.storage.cache import sweep
from shepherd.trace.store import Store

CACHE_NAME = "mapped"
_MAX_WORKERS = 4


class _Worker:
    def __init__(self, arguments: tuple[object, ...]) -> None:
        start = f"import sys; sys.path[:] = {sys.path!a}; from {__name__} import main; main()"
        kept = ("LD_LIBRARY_PATH", "SHEPHERD_CACHE_LIMIT")
        self._process, ours = explained(lambda: start_python(["-B", "-c", start], kept))
        self._connection = Connection(ours.detach())
        self._connection.send(arguments)

    def ask(self, progress: Progress, *request: object) -> Any:
        try:
            self._connection.send(request)
            while True:
                kind, value = self._connection.recv()
                if kind == "progress":
                    progress(*value)
                elif kind == "log":
                    name, level, text = value
                    logging.getLogger(name).log(level, "%s", text)
                else:
                    break
        except (EOFError, ConnectionError):
            raise SandboxUnavailable(
                "The process that handles an image's files died, perhaps for lack of memory.",
                hint="Nothing recorded is lost: run the command again.",
            ) from None
        if kind == "error":
            raise value
        return value

    def close(self) -> None:
        """Hang up and wait. A busy worker stops at its next report of progress."""
        self._connection.close()
        self._process.wait()


class MappedLayers(Layers):
    """`Layers` that has workers write, read and remove files. Finding and holding layers needs no worker."""

    def __init__(self, store: Store, cache: str, scratch: str, ids: IdMap) -> None:
        super().__init__(store.graph.trees, cache, scratch, CACHE_NAME)
        self._worker_arguments = (ids, store.path, cache, scratch)
        self._idle = [_Worker(self._worker_arguments)]
        self._capacity = threading.Semaphore(_MAX_WORKERS)

    def _ask(self, progress: Progress, *request: object) -> Any:
        self.trees.objects.flush()
        with self._capacity:
            with self._mutex:
                worker = self._idle.pop() if self._idle else _Worker(self._worker_arguments)
            try:
                answer = worker.ask(progress, *request)
            except BaseException:
                worker.close()
                raise
            self._idle.append(worker)
            return answer

    def obtain(self, snapshot: bytes, base_candidates: BaseCandidates, progress: Progress) -> Layer:
        with self._building:
            while (found := self.hold(snapshot)) is None:
                below = self.hold_base(snapshot, base_candidates)
                try:
                    self._ask(progress, "obtain", snapshot, [below.snapshot] if below else [])
                finally:
                    if below is not None:
                        self.release(below)
            return found

    def capture(self, upper: Upper, progress: Progress) -> tuple[Captured, Usage | None]:
        """The listings of the stat cache stay with the worker, since they can be many."""
        captured: tuple[Captured, Usage | None] = self._ask(progress, "capture", upper)
        upper.stat_cache.captures += 1
        return captured

    def adopt(self, upper: str, snapshot: bytes, below: Layer, cost: Cost, progress: Progress) -> None:
        self._ask(progress, "adopt", upper, snapshot, below, cost)

    def drop_light(self) -> None:
        self._ask(lambda *_: None, "drop_light")

    def evict(self, limit: int) -> None:
        self._ask(lambda *_: None, "evict", limit)

    def close(self) -> None:
        with suppress(SandboxUnavailable, OSError):  # The next worker tries again.
            self._ask(lambda *_: None, "tidy")
        while self._idle:
            self._idle.pop().close()
        super().close()


class _LogForwarder(logging.Handler):
    """Sends the worker's log records to the process that it serves, whose configuration decides what is shown."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection

    def emit(self, record: logging.LogRecord) -> None:
        self._connection.send(("log", (record.name, record.levelno, record.getMessage())))


def main() -> None:
    with suppress(EOFError, ConnectionError), Connection(0) as connection:
        ids, path, cache, scratch = connection.recv()
        logger = logging.getLogger("shepherd")
        logger.setLevel(logging.DEBUG)
        logger.addHandler(_LogForwarder(connection))
        enter_user_namespace(ids)
        with Store(path) as store, closing(Layers(store.graph.trees, cache, scratch, CACHE_NAME)) as layers:
            while request := connection.recv():
                try:
                    reply = "done", _serve(layers, cache, scratch, connection, request)
                    store.graph.objects.flush()
                except Exception as error:
                    reply = "error", error
                connection.send(reply)


@lru_cache(maxsize=64)
def _stat_cache(name: bytes) -> StatCache:
    return StatCache(name=name)


def _serve(layers: Layers, cache: str, scratch: str, connection: Connection, request: Any) -> Any:
    def progress(*report: object) -> None:
        connection.send(("progress", report))

    match request:
        case "obtain", snapshot, base_candidates:
            layers.release(layers.obtain(snapshot, lambda: base_candidates, progress))
        case "capture", upper:
            own = _stat_cache(upper.stat_cache.name)
            changes = upper.changes if own.captures == upper.stat_cache.captures else None
            own.captures = upper.stat_cache.captures
            return layers.capture(upper._replace(stat_cache=own, changes=changes), progress)
        case "adopt", upper, snapshot, below, cost:
            layers.adopt(upper, snapshot, below, cost, progress)
        case ("drop_light",):
            layers.drop_light()
        case "evict", limit:
            layers.evict(limit)
        case ("tidy",):
            remove_tree(os.path.join(cache, scratch))
            sweep(cache)
    return None
