"""Writing the layer of a large project on another core while the project is imported for the first time."""

from __future__ import annotations

import os
import queue
import stat
import threading
from contextlib import suppress
from pathlib import Path

from shepherd.sandbox import restoring
from shepherd.sandbox.helper import editing, wire
from shepherd.sandbox.helper.messages import Edit
from shepherd.sandbox.interpreter import start_helper
from shepherd.sandbox.overlay.costs import Cost, cost_between
from shepherd.sandbox.overlay.layers import Layers
from shepherd.trace.directory.checkout import remove_tree
from shepherd.trace.layout import project_path
from shepherd.trace.storage.trees import EMPTY, Entry

_BATCH_BYTES, _EDIT_BYTES, _WAITING_BATCHES = 1 << 20, 2000, 64
"""An edit counts for some bytes besides its data."""
_FIRST_BATCH_BYTES = 8 << 20
"""A project with less than this is not worth starting a process for."""


class _Copier:
    """The process that applies the edits, and the thread that sends them."""

    def __init__(self) -> None:
        self._process, self._socket = start_helper("copier")
        self._batches: queue.Queue[bytes] = queue.Queue(_WAITING_BATCHES)
        self._sender = threading.Thread(target=self._send_all, daemon=True)
        self._sender.start()

    def _send_all(self) -> None:
        while batch := self._batches.get():
            with suppress(OSError):  # If the process has failed, `wait` says so.
                self._socket.sendall(batch)

    def send(self, edits: list[Edit]) -> None:
        self._batches.put(wire.pack({"op": "apply_edits", "edits": edits}))

    def wait(self) -> bool:
        """Whether all edits so far succeeded."""
        self.send([])
        return bool(wire.receive(self._socket.fileno())["op"] == "ready")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._batches.put(b"")
        self._sender.join()
        self._socket.close()


class FirstLayer:
    """A `Mirror` of an import. If anything goes wrong there is no layer, and it is written from the store instead."""

    def __init__(self, layers: Layers, scratch: str) -> None:
        self._layers = layers
        self._top = os.path.join(scratch, os.urandom(6).hex())
        self._copy = os.fsencode(f"{self._top}.copy")
        self._edits: list[Edit] = []
        self._bytes = 0
        self._cost = Cost()
        self._copier: _Copier | None = None
        self._project: Entry | None = None
        self._has_failed = False

    def _place(self, path: str) -> bytes:
        return b"%s/%s" % (self._copy, os.fsencode(path))

    def _add(self, edit: Edit, size: int = 0) -> None:
        if self._has_failed:
            return
        self._edits.append(edit)
        self._bytes += size + _EDIT_BYTES
        if self._bytes >= (_BATCH_BYTES if self._copier else _FIRST_BATCH_BYTES):
            try:
                self._copier = self._copier or _Copier()
            except (OSError, RuntimeError):
                self.abandon()
                return
            self._copier.send(self._edits)
            self._edits, self._bytes = [], 0

    def begin_directory(self, path: str) -> None:
        self._add({"op": "make_writable", "path": self._place(path), "mode": stat.S_IFDIR})

    def write(self, path: str, offset: int, data: bytes) -> None:
        if offset and data and data[0] == 0 and data.count(0) == len(data):  # A hole stays a hole.
            offset, data = offset + len(data) - 1, b"\0"
        self._add({"op": "write", "path": self._place(path), "offset": offset, "data": data}, len(data))

    def finish(self, path: str, entry: Entry) -> None:
        place, self._cost = self._place(path), self._cost.plus(entry)
        if entry.is_link:
            self._add({"op": "symlink", "path": place, "target": entry.ref})
        elif stat.S_ISFIFO(entry.mode):
            self._add({"op": "make_writable", "path": place, "mode": entry.mode})
        self._add(restoring.attributes(place, None, entry))
        if not path:
            self._project = entry

    def abandon(self) -> None:
        self._has_failed, self._edits = True, []

    def publish(self, root: Entry) -> None:
        """Make the copy the layer of the import's snapshot, which may have more, such as Git's directory."""
        if self._has_failed or self._copier is None or self._project is None:
            return
        trees = self._layers.trees
        with suppress(OSError, EOFError):
            self._copier.send(self._edits)
            if not self._copier.wait():
                return
            parts = project_path(trees, root)
            place = Path(self._top, *map(os.fsdecode, parts))
            place.parent.mkdir(parents=True)
            os.rename(self._copy, place)
            copied = trees.put(EMPTY, parts, self._project, None)
            for edit in restoring.edits(trees, self._top, copied, root, None):
                editing.apply(edit)
            cost = cost_between(trees, copied, root, self._cost)
            self._layers.release(self._layers.publish(self._top, root.ref, None, cost))

    def close(self) -> None:
        if self._copier is not None:
            self._copier.close()
            for path in (self._top, os.fsdecode(self._copy)):
                with suppress(OSError):
                    remove_tree(path)
