"""A process that writes to a store as it is told to, and can be made to die just before any one of its SQL writes."""

import os
import signal
import stat

from shepherd.errors import ShepherdError
from shepherd.trace import events
from shepherd.trace.commits import State
from shepherd.trace.directory.timeline import Timeline
from shepherd.trace.layout import HOME, PROJECT, TMP
from shepherd.trace.storage import gc
from shepherd.trace.storage.objects import digest
from shepherd.trace.storage.trees import EMPTY, Entry
from shepherd.trace.store import Store

KEYS = range(6)


def content(key):
    return f"object {key}".encode()


def state_with(store, keys):
    """A tree that refers to these objects, and does not store them."""
    files = {
        b"%d" % key: Entry(stat.S_IFREG | 0o644, 0, len(content(key)), digest(content(key))) for key in keys
    }
    root = store.graph.trees.update(
        EMPTY, {PROJECT: store.graph.trees.update(EMPTY, files), TMP: EMPTY, HOME: EMPTY}
    )
    return State(root.ref, root.tree)


class _Writer:
    def __init__(self, store, connection):
        self._store, self._graph, self._connection = store, store.graph, connection
        self._known = {}
        """Every commit that it has seen, by the model's number. gc may have pruned some since."""
        self._writes_left = None
        self._transactions_before_pause = None
        with self._graph.objects.transaction() as db:
            db.set_trace_callback(self._before)

    def _before(self, statement):
        if statement.startswith("BEGIN") and self._transactions_before_pause is not None:
            self._transactions_before_pause -= 1
            if self._transactions_before_pause < 0:
                self._transactions_before_pause = None
                self._reply("paused")
                self._writes_left = self._connection.recv()[-1]
        if self._writes_left is not None and not statement.lstrip().startswith(("SELECT", "WITH", "PRAGMA")):
            self._writes_left -= 1
            if self._writes_left < 0:
                os.kill(os.getpid(), signal.SIGKILL)

    def _reply(self, word):
        if self._writes_left is not None:  # It has made all its writes, and dies before it can say so.
            os.kill(os.getpid(), signal.SIGKILL)
        self._connection.send(word)

    def serve(self):
        word = "done"
        while True:
            numbers = [seq for (seq,) in self._graph.database.rows("SELECT seq FROM executions")]
            self._known |= {seq - 1: self._graph.get(seq) for seq in numbers if seq - 1 not in self._known}
            self._reply(word)
            verb, fields, self._writes_left = self._connection.recv()
            try:
                getattr(self, verb)(**fields)
                word = "done"
            except ShepherdError:
                word = "refused"

    def _commit(self, number):
        return self._known.get(number) or self._graph.get(number + 1)

    def put(self, key):
        self._graph.objects.put(content(key))
        self._graph.objects.flush()

    def commit(self, branch, objects, other):
        row, state = self._store.branch(f"b{branch}"), state_with(self._store, objects)
        source = None if other is None else self._commit(other)
        self._graph.append(self._graph.get(row.head), events.Copied("."), state, other=source, branch=row.id)

    def fork(self, commit, branch):
        self._store.refs.create(f"b{branch}", "", self._commit(commit).seq, {})

    def discard(self, branch):
        self._store.refs.move(self._store.branch(f"b{branch}").id, None)

    def apply(self, commit, objects):
        before = state_with(self._store, objects).snapshot
        timeline = Timeline(self._store)
        id = timeline.begin_apply(self._commit(commit).seq, None, (before, before), [], [], ignored=False)
        timeline.finish(id, "done")

    def undo(self):
        timeline = Timeline(self._store)
        if not (standing := [each for each in timeline.applies if each.state != "undone"]):
            raise ShepherdError("There is no apply to undo.")
        timeline.finish(standing[-1].id, "undone")

    def prune(self):
        """All of gc. It pauses once it has chosen the objects to remove, until it is told to go on."""
        self._transactions_before_pause = 1
        try:
            gc.collect(self._store, 0, lambda *_: None)
        finally:
            self._transactions_before_pause = None


def serve(project, store, connection):
    _Writer(Store(project, store=store), connection).serve()
