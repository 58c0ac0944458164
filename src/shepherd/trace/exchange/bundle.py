"""The bundle format, and writing one: a branch's history as a single stream.

After MAGIC come records, each a 4-byte big-endian length and MessagePack: a `Header`, each `Object`, each
`Execution` after those that it links to, and an `End` that holds the BLAKE3 hash of all that came before it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, BinaryIO

import msgspec
from blake3 import blake3
from msgspec import Meta, Struct

from shepherd.errors import LimitExceeded, StorageError, StoreCorrupt
from shepherd.trace import codec
from shepherd.trace.commits import Commit
from shepherd.trace.storage import reach
from shepherd.trace.store import Store

MAGIC = b"shepherd bundle\n"
FORMAT = 3
"""The earlier formats are the same, but 2 holds no work tree around a project, and 1 no image either."""
MAX_RECORD_BYTES = 256 << 20
MAX_EXECUTIONS = 2_000_000

Id = Annotated[bytes, Meta(min_length=32, max_length=32)]
Place = Annotated[int, Meta(ge=0)]
"""An execution's number within a bundle. The executions that the bundle needs come before those that it holds."""


class Header(Struct, array_like=True, tag="header"):
    format: int
    name: str
    needs: list[tuple[Id, float]]
    """The commit id and time of each execution that the receiver must have already."""
    head: Place
    start: Place


class Object(Struct, array_like=True, tag="object"):
    id: Id
    compressed: bool
    data: bytes


class Execution(Struct, array_like=True, tag="execution"):
    id: Id
    parent: Place | None
    other: Place | None
    snapshot: Id
    time: float
    info: bytes
    annotations: bytes


class End(Struct, array_like=True, tag="end"):
    hash: bytes


Record = Header | Object | Execution | End
_decode = msgspec.msgpack.Decoder(Record).decode
_LOCAL_INFO = frozenset({"files", "file", "origin"})
"""The keys of `info` that only mean something on one machine, such as where a task's code lies."""


class DamagedBundle(StoreCorrupt):
    """The fault lies with the bundle, not with the store that was to take it."""


def damaged(problem: str) -> DamagedBundle:
    return DamagedBundle(f"The bundle is damaged: {problem}. Nothing was imported.", hint="Export it again.")


def read_records(file: BinaryIO) -> Iterator[Header | Object | Execution]:
    """The bundle's records. The iteration ends without an error only if the stream was whole."""
    if file.read(len(MAGIC)) != MAGIC:
        raise StoreCorrupt(
            "That is not a bundle.", hint="Make one with `shepherd export REF --format bundle -o FILE`."
        )
    hasher, offset = blake3(MAGIC), len(MAGIC)
    while True:
        prefix = file.read(4)
        length = int.from_bytes(prefix)
        if length > MAX_RECORD_BYTES:
            raise damaged(f"the record at byte {offset} claims to be over {MAX_RECORD_BYTES >> 20} MiB long")
        data = file.read(length)
        if len(data) < length or len(prefix) < 4:
            raise damaged(f"it is cut off in the record at byte {offset}")
        if offset == len(MAGIC):
            _check_format(data)
        try:
            record: Record = _decode(data)
        except (ValueError, RecursionError) as error:
            raise damaged(f"the record at byte {offset} cannot be read ({error})") from None
        if isinstance(record, End):
            if record.hash != hasher.digest() or file.read(1):
                raise damaged("its checksum does not match")
            return
        hasher.update(prefix + data)
        offset += 4 + length
        yield record


def _check_format(header: bytes) -> None:
    """Refuse a later format by its number alone, since even the rest of its header may be laid out differently."""
    try:
        tag, number = map(msgspec.msgpack.decode, msgspec.msgpack.decode(header, type=list[msgspec.Raw])[:2])
    except (ValueError, TypeError, OverflowError, RecursionError):
        return
    if tag == "header" and isinstance(number, int) and number > FORMAT:
        raise StorageError(
            f"The bundle has format {number}, newer than this release reads ({FORMAT}).",
            hint="Upgrade shepherd-substrate.",
        )


def export(store: Store, ref: str, bases: Sequence[str], file: BinaryIO) -> int:
    """Write all that `ref` needs and `bases` do not. Returns the number of commits written."""
    graph, hasher = store.graph, blake3()

    def write(data: bytes) -> None:
        hasher.update(data)
        file.write(data)

    def record(value: Record) -> None:
        data = msgspec.msgpack.encode(value)
        if len(data) > MAX_RECORD_BYTES:
            raise LimitExceeded(
                f"An event is over {MAX_RECORD_BYTES >> 20} MiB long.", hint="Export a step before it."
            )
        write(len(data).to_bytes(4) + data)

    with graph.database.reading():
        head, branch = store.commit(ref), store.refs.get(ref.partition("@")[0])
        theirs = reach.ancestry(graph, [store.commit(base).seq for base in bases])
        wanted = reach.ancestry(graph, [head.seq])
        start = branch.start if branch and branch.start in wanted else graph.ancestor(head.seq, 0).seq
        sent = wanted - theirs
        linked = {seq for commit in reach.commits(graph, sent) for seq in reach.links(commit)}
        needed = sorted((linked | {head.seq, start}) - sent)
        places = {seq: place for place, seq in enumerate([*needed, *sorted(sent)])}
        write(MAGIC)
        needs = [(bytes.fromhex(commit.id), commit.time) for commit in reach.commits(graph, needed)]
        record(
            Header(FORMAT, branch.name if branch else head.id[:10], needs, places[head.seq], places[start])
        )
        objects = reach.Reach(graph)
        for commit in reach.commits(graph, reach.ancestry(graph, needed)):
            for _ in objects.commit(commit):
                pass
        for commit in reach.commits(graph, sent):
            for key in objects.commit(commit):
                record(Object(key, *graph.objects.stored(key)))
        for commit in reach.commits(graph, sent):
            record(execution(commit, places))
        record(End(hasher.digest()))
    return len(sent)


def execution(commit: Commit, places: Mapping[int, int]) -> Execution:
    parent, other = (None if seq is None else places[seq] for seq in (commit.parent_seq, commit.other_seq))
    info, labels = codec.encode(carried(commit.info, places.__getitem__)), codec.encode(commit.annotations)
    return Execution(bytes.fromhex(commit.id), parent, other, commit.snapshot, commit.time, info, labels)


def carried(info: Mapping[str, Any], renumber: Callable[[int], int]) -> dict[str, Any]:
    """An execution's `info` on its way into or out of a bundle, with the heads of its scopes numbered anew."""
    kept = {name: value for name, value in info.items() if name not in _LOCAL_INFO}
    if "scopes" in kept:
        kept["scopes"] = {name: renumber(number) for name, number in kept["scopes"].items()}
    return kept
