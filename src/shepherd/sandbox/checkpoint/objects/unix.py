"""Unix sockets. Their files are in no commit, so binding makes them again."""

from __future__ import annotations

import _socket
import os
import stat
import struct

from shepherd.sandbox.checkpoint import paths, procfs
from shepherd.sandbox.checkpoint.abi import SYS
from shepherd.sandbox.checkpoint.objects import sockets
from shepherd.sandbox.checkpoint.objects.context import unread
from shepherd.sandbox.checkpoint.objects.sockets import SOCKET, Socket
from shepherd.sandbox.checkpoint.refusal import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shepherd.sandbox.checkpoint.objects.context import OpenFile, Restoring, Saving
    from shepherd.sandbox.checkpoint.records import Record

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_REQUEST, _REPLY_BYTES = struct.Struct("IHHII BBHIIIii"), 32
_VFS, _PEER, _WAITING, _QUEUES, _SHUTDOWN = 1, 2, 3, 4, 6
_SHOW = 0x2 | 0x4 | 0x8 | 0x10
"""The attributes of a reply, and the request's bits for the first four."""
_ESTABLISHED, _STATE_OFFSET = 1, 18
_FAMILY_BYTES = 2
_ROOM = 4 << 20


def _diagnose(inode: int) -> tuple[int, dict[int, list[int]]]:
    """The socket's state, and what sock_diag knows of it."""
    netlink = Socket(_socket.AF_NETLINK, _socket.SOCK_RAW, _NETLINK_SOCK_DIAG)
    try:
        header = _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0
        netlink.send(_REQUEST.pack(*header, _socket.AF_UNIX, 0, 0, 0xFFFFFFFF, inode, _SHOW, -1, -1))
        reply = netlink.recv(1 << 16)
    finally:
        netlink.close()
    if struct.unpack_from("4xH", reply)[0] != _SOCK_DIAG_BY_FAMILY:
        raise Refusal(
            "it has a Unix socket that the kernel does not describe; it may lack the module unix_diag"
        )
    at, found = _REPLY_BYTES, {}
    while at < len(reply):
        size, kind = struct.unpack_from("HH", reply, at)
        value = reply[at + 4 : at + size]
        found[kind] = [int.from_bytes(value[n : n + 4], "little") for n in range(0, len(value), 4)]
        at += (size + 3) & -4
    return reply[_STATE_OFFSET], found


def _path_in(name: bytes) -> str:
    """Empty for an abstract name, or none."""
    return os.fsdecode(name[_FAMILY_BYTES:].partition(b"\0")[0])


def _file_of(file: OpenFile, path: str, saving: Saving) -> Record:
    directory = "/" if path.startswith("/") else procfs.link(f"{file.pid}/cwd")
    status = saving.paths.status(os.path.join(directory, path), paths.NO_MAGIC_LINKS)
    if status is None or not stat.S_ISSOCK(status.st_mode):
        raise Refusal(f"its socket {path} has been moved or removed")
    return {"directory": directory, "owner": paths.owner_of(status)}


def save(file: OpenFile, saving: Saving) -> Record | None:
    if not sockets.is_socket(file, _socket.AF_UNIX):
        return None
    if file.fields.get("scm_fds", "0") != "0":
        raise Refusal("a descriptor is on its way to it through a socket")
    state, facts = _diagnose(file.status.st_ino)
    with sockets.Borrowed(file.own) as socket:
        record = sockets.common(file, socket, [(SOCKET, _socket.SO_PASSCRED)])
        record |= {"inode": file.status.st_ino, "shutdown": facts[_SHUTDOWN][0], "file": None, "queue": []}
        is_connection = state == _ESTABLISHED and socket.type != _socket.SOCK_DGRAM
        record["is_bound"] = not is_connection and len(record["name"]) > 2 * _FAMILY_BYTES
        if record["is_bound"] and _VFS in facts:
            record["file"] = _file_of(file, _path_in(bytes.fromhex(record["name"])), saving)
        credentials = socket.getsockopt(SOCKET, _socket.SO_PEERCRED, 12)
        record["peer_ids"] = list(struct.unpack("4x2i", credentials))
        if sockets.is_listening(socket):
            return record | {"backlog": facts[_QUEUES][1], "waiting": facts.get(_WAITING, [])}
        if sockets.is_readable(file.own):
            queued = sockets.peek_each(socket, socket.type == _socket.SOCK_STREAM, unread(file.own))
            record["queue"] = [message.hex() for message in queued]
        peer_name = sockets.address(socket, SYS.getpeername)
        if is_connection or peer_name:
            record |= {
                "peer": facts.get(_PEER, [0])[0],
                "peer_name": peer_name.hex(),
                "has_sent": facts[_QUEUES][1] > 0,
            }
        return record


def rank(record: Record) -> int:
    """Bound sockets, then the connections that have been accepted, then those that have not."""
    return 0 if record["is_bound"] else 1 if record.get("peer") or record["shutdown"] else 2


class _AsUser:
    """A connection remembers who made each end of it, and servers trust that."""

    def __init__(self, ids: list[int]) -> None:
        self._ids = ids if ids != [os.geteuid(), os.getegid()] and min(ids) >= 0 else None

    def __enter__(self) -> None:
        if self._ids:
            os.setresgid(-1, self._ids[1], -1)
            os.setresuid(-1, self._ids[0], -1)

    def __exit__(self, *exception: object) -> None:
        if self._ids:
            os.setresuid(-1, 0, -1)
            os.setresgid(-1, 0, -1)


def _bind(socket: Socket, record: Record, restoring: Restoring) -> None:
    name, file = bytes.fromhex(record["name"]), record["file"]
    if file is None:
        sockets.bind(socket, name)
        return
    path = os.path.join(file["directory"], _path_in(name))
    # Once its directory has been reached through no link of /proc, `bind` reaches that too.
    above = restoring.hold(
        restoring.paths.open(os.path.dirname(path), os.O_PATH, resolve=paths.NO_MAGIC_LINKS)
    )
    here, before = restoring.hold(os.open(".", os.O_PATH)), os.fstat(above)
    try:
        os.fchdir(restoring.hold(restoring.paths.open(file["directory"], os.O_PATH)))
        with restoring.helper:
            sockets.bind(socket, name)
    finally:
        os.fchdir(here)
    made = os.open(os.path.basename(path), os.O_PATH | os.O_NOFOLLOW, dir_fd=above)
    restoring.made["socket file", record["inode"]] = restoring.hold(made)
    restoring.undo(lambda: os.unlink(os.path.basename(path), dir_fd=above))
    paths.set_owner(made, file["owner"])
    os.utime(f"/proc/self/fd/{above}", ns=(before.st_atime_ns, before.st_mtime_ns))


def _way_to(record: Record, restoring: Restoring) -> bytes:
    """An address that leads to a bound socket from any directory."""
    name = bytes.fromhex(record["name"])
    file = restoring.made.get(("socket file", record["inode"]))
    return name if file is None else name[:_FAMILY_BYTES] + b"/proc/self/fd/%d\0" % file


def _all(restoring: Restoring) -> list[Record]:
    return [each for each in restoring.files if each.get("family") == _socket.AF_UNIX]


def _make_bound(record: Record, restoring: Restoring) -> Socket:
    socket = Socket(_socket.AF_UNIX, record["type"])
    restoring.defer(socket.close)
    if record["is_bound"]:
        _bind(socket, record, restoring)
    if "backlog" in record:
        with _AsUser(record["peer_ids"]):
            socket.listen(record["backlog"])
    elif record["queue"]:
        sender = Socket(_socket.AF_UNIX, record["type"])
        restoring.defer(sender.close)
        sockets.connect(sender, _way_to(record, restoring))
        _fill(sender, record)
    return socket


def _fill(sender: Socket, receiver: Record) -> None:
    if receiver["queue"]:
        size = sender.getsockopt(SOCKET, _socket.SO_SNDBUF)
        sender.setsockopt(SOCKET, _socket.SO_SNDBUF, _ROOM)
        sockets.fill(sender, [bytes.fromhex(message) for message in receiver["queue"]])
        sender.setsockopt(SOCKET, _socket.SO_SNDBUF, size // 2)


def _make_connected(record: Record, restoring: Restoring) -> Socket:
    others, made = _all(restoring), restoring.made
    peer = next((each for each in others if each["inode"] == record["peer"]), None)
    awaited_by = next((each for each in others if record["inode"] in each.get("waiting", ())), None)
    if awaited_by and record["has_sent"]:
        restoring.losses.append("a connection that had not been accepted yet is closed")
    elif server := awaited_by or (peer if peer and peer["is_bound"] else None):
        if record["is_bound"]:
            raise Refusal("it has a datagram socket that is both bound and connected")
        socket = _make_bound(record, restoring)
        sockets.connect(socket, _way_to(server, restoring))
        return socket
    ends = [record, peer]
    listener = next(
        (
            each
            for end in ends
            for each in others
            if end and "backlog" in each and each["name"] == end["name"]
        ),
        None,
    )
    if listener is None:
        with _AsUser(max((each["peer_ids"] for each in ends if each), key=sum)):
            pair = list(_socket.socketpair(_socket.AF_UNIX, record["type"]))
    else:
        accepted = record if record["name"] == listener["name"] else peer
        assert accepted is not None
        client = Socket(_socket.AF_UNIX, record["type"])
        with _AsUser(accepted["peer_ids"]):
            sockets.connect(client, _way_to(listener, restoring))
        with sockets.Borrowed(made["socket", listener["inode"]]) as server_socket:
            pair = [sockets.accept(server_socket), client][:: 1 if accepted is record else -1]
    for socket in pair:
        restoring.defer(socket.close)
    for end, other in zip(ends, reversed(pair), strict=True):
        if end:
            _fill(other, end)
    if peer:
        made["socket", peer["inode"]] = pair[1].fileno()
    for end, socket in zip(ends, pair, strict=True):
        if end and end["shutdown"]:
            socket.shutdown(
                end["shutdown"] - 1
            )  # The kernel's bits are one more than SHUT_RD and the others.
    return pair[0]


def create(record: Record, restoring: Restoring) -> int:
    key = "socket", record["inode"]
    if key not in restoring.made:
        restoring.made[key] = (_make_connected if "peer" in record else _make_bound)(
            record, restoring
        ).fileno()
    with sockets.Borrowed(restoring.made[key]) as socket:
        sockets.configure(socket, record)
    return os.dup(restoring.made[key])
