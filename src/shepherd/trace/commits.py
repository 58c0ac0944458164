"""Commits, and the executions that produced them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from io import BytesIO
from time import time
from typing import Annotated, Any

import msgspec
from msgspec import Struct

from shepherd.errors import InvalidValue, StoreCorrupt
from shepherd.trace import codec
from shepherd.trace.display import to_html
from shepherd.trace.events import AnyEvent, Event, images_of
from shepherd.trace.info import Info
from shepherd.trace.layout import Layout, PathLike
from shepherd.trace.merging.diff import Diff
from shepherd.trace.messages import Usage
from shepherd.trace.storage.database import Database, blob, check_present
from shepherd.trace.storage.objects import Objects
from shepherd.trace.storage.trees import Entry, Trees
from shepherd.trace.storage.writers import LAST_EXECUTION


class Process(Struct, frozen=True, omit_defaults=True):
    """How to start a background process again. `cwd` and `env` are as in `ShellState`."""

    argv: tuple[str, ...]
    cwd: str = "."
    env: dict[str, str | None] = {}
    outputs: tuple[str, ...] = ()
    """The files that its standard output and error go to, if any."""
    ports: tuple[int, ...] = ()
    """The TCP ports on which it, or a process under it, was listening."""
    user: str = ""
    """In an image, UID:GID if those are not the image's own."""


class ShellState(Struct, frozen=True, omit_defaults=True):
    """What one command leaves for the next."""

    cwd: str = "."
    """Relative to the project if it lies inside."""
    env: dict[str, str | None] = {}
    """The variables that differ from the sandbox's defaults; None for one that was unset."""
    processes: tuple[Process, ...] = ()


class Memory(Struct, frozen=True, omit_defaults=True):
    """Where the cache may have the memory of a commit's processes. It is no part of the commit's id."""

    checkpoint: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]*\Z")] = ""
    snapshot: bytes = b""
    """The start of the id of the files that it was taken with."""
    pids: tuple[int, ...] = ()
    """The pid of each of the shell's `processes`."""
    others: tuple[tuple[int, str], ...] = ()
    """The pid and name of each process that cannot be restarted, but only restored."""
    unkept: str = ""
    """Why there is no checkpoint."""
    paused: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]*\Z")] = ""
    """A checkpoint that was taken in the middle of a command, and that only resuming that command can use."""


class State(Struct, frozen=True):
    """Files and shell. `snapshot` names the files with their times, `tree` without."""

    snapshot: bytes
    tree: bytes
    shell: ShellState = ShellState()
    memory: Memory | None = None


class _Body(Struct, frozen=True, omit_defaults=True):
    """What a commit id is the hash of."""

    parents: tuple[str, ...]
    tree: str
    event: AnyEvent
    shell: str = ""


_decode_body: codec.Decoder[_Body] = codec.Decoder(_Body)
_decode_shell: codec.Decoder[ShellState] = codec.Decoder(ShellState)
_NO_SHELL = ShellState()

FOREIGN = {"*": ""}
"""What an imported execution has in place of the files that hold its code: nothing is to be loaded for it."""

STOP_LABEL = "$stop."
"""How the names of the rows of `trace.stops` begin. They lie among the annotations, but are no labels."""

ADD_EXECUTION = f"INSERT INTO executions VALUES ({LAST_EXECUTION} + 1, ?, ?, ?, ?, ?, ?, ?, ?)"

_COLUMNS = "e.seq, e.commit_id, e.parent, e.other, e.depth, e.snapshot, e.time, e.info, o.compressed, o.data"
_WITH_BODY = "LEFT JOIN objects o ON o.id = e.commit_id"
_ANCESTRY = """
WITH RECURSIVE line(seq) AS (
    VALUES (?1) UNION ALL SELECT parent FROM executions JOIN line USING (seq) WHERE depth > ?2
)"""


class Commit:
    """One step and the whole state after it, as one execution produced it.

    Commits are equal when their ids are. `time`, `info`, `usage` and `annotations` belong to the execution,
    and are not hashed. `index` is the commit's place in its log: the N of `BRANCH@N`.
    """

    __slots__ = (
        "_body", "_graph", "id", "index", "info", "other_seq", "parent_seq", "seq", "snapshot", "time"
    )  # fmt: skip

    def __init__(
        self,
        graph: Graph,
        body: _Body,
        seq: int,
        key: bytes,
        parent_seq: int | None,
        other_seq: int | None,
        index: int,
        snapshot: bytes,
        when: float,
        info: Info,
    ) -> None:
        self._graph = graph
        self._body = body
        self.id = key.hex()
        self.seq = seq
        self.parent_seq = parent_seq
        self.other_seq = other_seq
        self.index = index
        self.snapshot = snapshot
        self.time = when
        self.info = info

    @property
    def parents(self) -> tuple[str, ...]:
        return self._body.parents

    @property
    def tree(self) -> str:
        return self._body.tree

    @property
    def event(self) -> AnyEvent:
        return self._body.event

    @property
    def shell(self) -> ShellState:
        return self._graph.shell(self._body.shell)

    @property
    def shell_key(self) -> bytes:
        return bytes.fromhex(self._body.shell)

    @property
    def state(self) -> State:
        return State(self.snapshot, bytes.fromhex(self.tree), self.shell, self.memory)

    @property
    def memory(self) -> Memory | None:
        try:
            return msgspec.convert(self.info["memory"], Memory) if "memory" in self.info else None
        except msgspec.ValidationError:  # A bundle may hold anything.
            return None

    @property
    def root(self) -> Entry:
        return self._graph.trees.root(self.snapshot)

    @property
    def usage(self) -> Usage:
        return msgspec.convert(self.info.get("usage", {}), Usage)

    @property
    def annotations(self) -> dict[str, Any]:
        return self._graph.annotations(self.seq)

    def read(self, path: PathLike) -> bytes:
        """The bytes of a file as of this commit."""
        trees = self._graph.trees
        return trees.content(self._graph.layout.file(trees, self.root, path))

    def diff(self, earlier: Commit) -> Diff:
        """The changes to the project that lead here from another commit of the store."""
        return Diff(self._graph.trees, earlier.root, self.root)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Commit) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Commit {self.id[:10]} {self.event.kind}>"

    def _repr_html_(self) -> str | None:
        return to_html(self, None if self.parent_seq is None else self._graph.get(self.parent_seq))


class Graph:
    """The append-only graph. An execution's `seq` numbers it within this store."""

    def __init__(self, database: Database, layout: Layout) -> None:
        self.database = database
        self.layout = layout
        self.objects = Objects(database)
        self.trees = Trees(self.objects)
        self.shell = lru_cache(maxsize=256)(self._load_shell)

    def _load_shell(self, key: str) -> ShellState:
        return self.objects.load(bytes.fromhex(key), _decode_shell) if key else _NO_SHELL

    def append(
        self,
        parent: Commit | None,
        event: Event,
        state: State | None = None,
        *,
        info: Info | None = None,
        other: Commit | None = None,
        branch: int | None = None,
        also: Callable[[int], None] | None = None,
    ) -> Commit:
        """Record a commit and move `branch` to it, in one transaction. Without `state`, nothing changed.

        `other` is a commit elsewhere that this one refers to and keeps reachable. `also` is called with the
        new execution's number inside the transaction.
        """
        if state is None:
            assert parent is not None, "the first commit needs a state"
            snapshot, tree, shell = parent.snapshot, parent._body.tree, parent._body.shell
            memory = parent.info.get("memory")
        else:
            memory = msgspec.to_builtins(state.memory)
            snapshot, tree = state.snapshot, state.tree.hex()
            shell = "" if state.shell == _NO_SHELL else self.objects.put(codec.encode(state.shell)).hex()
        if memory or (info and "memory" in info):
            info = (info or Info()).copy()
            info.pop("memory", None)
            if memory:
                info["memory"] = memory
        self.store_images(event)
        kind = event.kind
        parent_seq, other_seq, index = None, None, 0
        parent_ids: tuple[str, ...] = ()
        if parent is not None:
            parent_seq, index, parent_ids = parent.seq, parent.index + 1, (parent.id,)
        if other is not None:
            other_seq = other.seq
            if kind == "merge":
                parent_ids += (other.id,)
        body = _Body(parent_ids, tree, event, shell)  # type: ignore[arg-type]
        encoded_body = codec.encode(body)
        encoded_info = blob(codec.encode(info)) if info else None
        now = time()
        with self.objects.transaction() as db:
            if other_seq is not None:
                check_present(db, other_seq)
            if parent_seq is not None and not branch:  # A branch keeps its own head from being pruned.
                check_present(db, parent_seq)
            key = self.objects.insert(db, encoded_body)
            row = (blob(key), parent_seq, other_seq, index, kind, blob(snapshot), now, encoded_info)
            seq = db.execute(ADD_EXECUTION, row).lastrowid
            assert seq is not None
            if branch is not None:
                db.execute("UPDATE branches SET head = ? WHERE id = ?", (seq, branch))
            if also is not None:
                also(seq)
        return Commit(self, body, seq, key, parent_seq, other_seq, index, snapshot, now, info or {})

    def _commit(self, row: tuple[Any, ...]) -> Commit:
        seq, key, parent, other, index, snapshot, when, info, compressed, data = row
        body = self.objects.load(key, _decode_body, self.objects.unpack(key, compressed, data))
        for image in images_of(body.event):
            image.load_from(partial(self._image_data, image.blob, image.size))
        return Commit(
            self, body, seq, key, parent, other, index, snapshot, when, codec.decode(info) if info else {}
        )

    def store_images(self, event: Event) -> None:
        """Store the bytes of an event's images. An image that came as JSON has to be in the store already."""
        for image in images_of(event):
            image.load_from(partial(self._image_data, image.blob, image.size))
            self.objects.put_file(BytesIO(image.data).read)

    def _image_data(self, key: str, size: int) -> bytes:
        return self.objects.get_file(bytes.fromhex(key), size)

    def event(self, key: bytes) -> Event:
        return self.objects.load(key, _decode_body).event

    def get(self, seq: int) -> Commit:
        rows = self.database.rows(f"SELECT {_COLUMNS} FROM executions e {_WITH_BODY} WHERE seq = ?", (seq,))
        if not rows:
            raise self._missing(seq)
        return self._commit(rows[0])

    def _missing(self, seq: int) -> StoreCorrupt:
        return StoreCorrupt(
            f"Execution {seq} is missing from {self.database.path}.",
            hint="`shepherd fsck --repair` saves what is whole.",
        )

    def log(self, head: int, since: int = 0, kinds: str = "*") -> list[Commit]:
        """`head` and its first parents from index `since` on, oldest first. `kinds` is a glob."""
        rows = self.database.rows(
            f"{_ANCESTRY} SELECT {_COLUMNS} FROM line JOIN executions e USING (seq) {_WITH_BODY} "
            "WHERE depth >= ?2 AND kind GLOB ?3 ORDER BY seq",
            (head, since, kinds),
        )
        log = [self._commit(row) for row in rows]
        if kinds == "*" and log and log[0].index > since:
            raise self._missing(log[0].parent_seq or 0)
        return log

    def successor(self, seq: int) -> Commit | None:
        """The first commit that was recorded on top of this execution, on whichever branch."""
        rows = self.database.rows("SELECT seq FROM executions WHERE seq > ?1 AND parent = ?1 LIMIT 1", (seq,))
        return self.get(rows[0][0]) if rows else None

    def depth(self, seq: int) -> int:
        if not (rows := self.database.rows("SELECT depth FROM executions WHERE seq = ?", (seq,))):
            raise self._missing(seq)
        return int(rows[0][0])

    def ancestor(self, head: int, index: int) -> Commit:
        """The commit at `index` in the log of `head`. No other commit is read, so others may be damaged."""
        rows = self.database.rows(f"{_ANCESTRY} SELECT min(seq) FROM line", (head, index))
        return self.get(rows[0][0])

    def line(self, head: int, first: int, last: int, kinds: str = "*") -> list[tuple[int, str]]:
        """The execution and the id at each of these indices of the log of `head`, without reading the commits."""
        rows = self.database.rows(
            f"{_ANCESTRY} SELECT seq, commit_id FROM line JOIN executions USING (seq) "
            "WHERE depth BETWEEN ?2 AND ?3 AND kind GLOB ?4 ORDER BY seq",
            (head, first, last, kinds),
        )
        return [(seq, key.hex()) for seq, key in rows]

    def usage(self, head: int, since: int = 0) -> Usage:
        rows = self.database.rows(
            f"{_ANCESTRY} SELECT info FROM line JOIN executions USING (seq) "
            "WHERE kind = 'model.outcome' AND depth >= ?2",
            (head, since),
        )
        each = (codec.decode(info).get("usage", {}) for (info,) in rows if info)
        return sum((msgspec.convert(usage, Usage) for usage in each), Usage())

    def snapshots(self, head: int) -> Iterator[bytes]:
        """The snapshots on the way from `head` back to the first commit, read only as far as needed.

        That of a merge is followed by that of the side which it took in.
        """
        query = """SELECT own.parent, own.snapshot, side.snapshot FROM executions own
        LEFT JOIN executions side ON side.seq = own.other AND own.kind = 'merge' WHERE own.seq = ?"""
        seq: int | None = head
        while rows := self.database.rows(query, (seq,)):
            seq, *snapshots = rows[0]
            yield from (each for each in snapshots if each is not None)

    def starting_with(self, prefix: str) -> list[int]:
        """The earliest execution of each commit whose id starts with these hex digits, up to five."""
        rows = self.database.rows(
            "SELECT min(seq) FROM executions WHERE commit_id BETWEEN ? AND ? GROUP BY commit_id LIMIT 5",
            (bytes.fromhex(prefix.ljust(64, "0")), bytes.fromhex(prefix.ljust(64, "f"))),
        )
        return [seq for (seq,) in rows]

    def owns(self, commit: Commit) -> bool:
        """Whether the commit's execution number is one of this store's."""
        return commit._graph is self or os.path.samefile(commit._graph.database.path, self.database.path)

    def annotate(self, seq: int, values: Mapping[str, object]) -> None:
        try:
            rows = [(seq, name, codec.encode(value)) for name, value in values.items()]
        except TypeError as error:
            raise InvalidValue(
                f"An annotation cannot be recorded: {error}.", hint="Give JSON values."
            ) from error
        with self.database.transaction() as db:
            db.executemany("INSERT OR REPLACE INTO annotations VALUES (?, ?, ?)", rows)

    def annotations(self, seq: int) -> dict[str, Any]:
        rows = self.database.rows("SELECT name, value FROM annotations WHERE seq = ?", (seq,))
        return {name: codec.decode(value) for name, value in rows if not name.startswith(STOP_LABEL)}
