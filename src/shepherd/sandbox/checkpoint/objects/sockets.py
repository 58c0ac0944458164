"""What the kinds of socket have in common. Addresses stay in the kernel's own form."""

from __future__ import annotations

import _socket
import os
import select
import struct

from shepherd.sandbox.checkpoint import abi, paths
from shepherd.sandbox.checkpoint.abi import SYS
from shepherd.sandbox.checkpoint.refusal import Refusal
from shepherd.sandbox.helper.seccomp_notify import OWN_CALL

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from shepherd.sandbox.checkpoint.objects.context import OpenFile
    from shepherd.sandbox.checkpoint.records import Record

Socket = _socket.socket
SOCKET = _socket.SOL_SOCKET
_SO_GET_FILTER, _SO_TIMESTAMP, _SO_PEEK_OFF, _SO_BUF_LOCK = 26, 29, 42, 72
_OPTIONS = [
    (SOCKET, name)
    for name in (
        _socket.SO_KEEPALIVE,
        _socket.SO_BROADCAST,
        _socket.SO_OOBINLINE,
        _socket.SO_LINGER,
        _socket.SO_RCVTIMEO,
        _socket.SO_SNDTIMEO,
        _socket.SO_RCVLOWAT,
        _SO_TIMESTAMP,
    )
]
_BUFFERS = {_socket.SO_SNDBUF: 1, _socket.SO_RCVBUF: 2}
"""With the bit of SO_BUF_LOCK that says that the program has chosen its size."""
_OPTION_BYTES, _ADDRESS_BYTES, _MOST_QUEUED = 16, 128, 64 << 20
_LARGEST_MESSAGE = 1 << 18
_SEND_MILLISECONDS = 60_000
_PEEK = _socket.MSG_PEEK | _socket.MSG_DONTWAIT


class Borrowed:
    """A socket object for a descriptor that stays open afterwards."""

    def __init__(self, fd: int) -> None:
        self._socket = Socket(fileno=fd)

    def __enter__(self) -> Socket:
        return self._socket

    def __exit__(self, *exception: object) -> None:
        self._socket.detach()


def is_socket(file: OpenFile, *families: int) -> bool:
    if not file.link.startswith("socket:"):
        return False
    with Borrowed(file.own) as socket:
        return socket.family in families


def is_listening(socket: Socket) -> bool:
    return bool(socket.getsockopt(SOCKET, _socket.SO_ACCEPTCONN))


def is_readable(fd: int, milliseconds: int = 0) -> bool:
    waiting = select.poll()
    waiting.register(fd, select.POLLIN)
    return any(events & select.POLLIN for _, events in waiting.poll(milliseconds))


def address(socket: Socket, number: int) -> bytes:
    """By `getsockname` or `getpeername`. Empty if it has none."""
    space, size = abi.buffer(_ADDRESS_BYTES), abi.buffer(struct.pack("i", _ADDRESS_BYTES))
    try:
        abi.call(number, socket.fileno(), space, size)
    except OSError:
        return b""
    return space.raw[: abi.number_in(size.raw)]


def bind(socket: Socket, to: bytes) -> None:
    abi.call(SYS.bind, socket.fileno(), to, len(to))


def connect(socket: Socket, to: bytes) -> None:
    abi.call(SYS.connect, socket.fileno(), to, len(to), 0, 0, OWN_CALL)


def accept(listener: Socket) -> Socket:
    if not is_readable(listener.fileno(), 1000):
        raise Refusal("one of its connections could not be made again")
    return Socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]


def common(file: OpenFile, socket: Socket, more_options: Sequence[tuple[int, int]]) -> Record:
    filter_size = abi.buffer(4)
    abi.call(SYS.getsockopt, file.own, SOCKET, _SO_GET_FILTER, 0, filter_size)
    if any(filter_size.raw):
        raise Refusal("it has a socket with a filter")
    options = [
        [*option, socket.getsockopt(*option, _OPTION_BYTES).hex()] for option in (*_OPTIONS, *more_options)
    ]
    chosen = socket.getsockopt(SOCKET, _SO_BUF_LOCK)
    # The kernel doubles the size that it is given.
    buffers = [[name, socket.getsockopt(SOCKET, name) // 2] for name, bit in _BUFFERS.items() if chosen & bit]
    return {
        "family": socket.family,
        "type": socket.type,
        "owner": paths.owner_of(file.status),
        "options": options,
        "buffers": buffers,
        "name": address(socket, SYS.getsockname).hex(),
    }


def configure(socket: Socket, record: Record) -> None:
    for level, name, value in record["options"]:
        if socket.getsockopt(level, name, _OPTION_BYTES).hex() != value:
            socket.setsockopt(level, name, bytes.fromhex(value))
    for name, size in record["buffers"]:
        socket.setsockopt(SOCKET, name, size)
    uid, gid, _ = record["owner"]
    if (uid, gid) != (os.geteuid(), os.getegid()):
        os.fchown(socket.fileno(), uid, gid)


def peek_stream(socket: Socket, count: int) -> bytes:
    if count > _MOST_QUEUED:
        raise Refusal("it has too much unread data in a socket")
    if len(data := socket.recv(count, _PEEK) if count else b"") != count:
        raise Refusal("one of its sockets could not be read")
    return data


def peek_each(socket: Socket, is_stream: bool, most: int) -> list[bytes]:
    """The unread messages, up to `most` bytes of a stream. One peek ends where the sender changes."""
    found: list[bytes] = []
    offset = socket.getsockopt(SOCKET, _SO_PEEK_OFF)
    socket.setsockopt(SOCKET, _SO_PEEK_OFF, 0)
    try:
        while not is_stream or sum(map(len, found)) < most:
            if not (data := socket.recv(max(most, _LARGEST_MESSAGE), _PEEK)):
                break
            found.append(data)
    except BlockingIOError:
        pass
    finally:
        socket.setsockopt(SOCKET, _SO_PEEK_OFF, offset)
    return found


def fill(sender: Socket, messages: Sequence[bytes]) -> None:
    """Queue data for the other end, which nobody reads yet."""
    for data in messages:
        view = memoryview(data)
        while view:
            try:
                view = view[sender.send(view, _socket.MSG_DONTWAIT | _socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                raise Refusal("the unread data of one of its sockets does not fit a new one") from None


def send_all(sender: Socket, data: bytes) -> None:
    """Send data to a reader outside the sandbox."""
    view, room = memoryview(data), select.poll()
    room.register(sender, select.POLLOUT)
    while view:
        if not room.poll(_SEND_MILLISECONDS):
            raise Refusal("its request could not be sent again")
        view = view[sender.send(view, _socket.MSG_DONTWAIT | _socket.MSG_NOSIGNAL) :]
