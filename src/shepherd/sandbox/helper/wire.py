"""How the messages between the runtime and a helper travel: a length, then a marshalled dictionary.

Both ends are this package on one interpreter. No sandboxed command ever holds either end.
"""

from __future__ import annotations

import _socket
import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from shepherd.sandbox.helper.messages import Message

HEADER = 8
_FD_END = min(200, os.sysconf("SC_OPEN_MAX"))
SHELL_FDS = GATE_FD, COMMAND_FD, STATE_FD = _FD_END - 3, _FD_END - 2, _FD_END - 1
"""The descriptors on which a shell waits for its start, reads its command, and reports its state.

They lie out of the way of scripts, as far as the limit on open files allows. A helper uses the runtime's values.
"""


def pack(message: Message) -> bytes:
    body = marshal.dumps(message)  # type: ignore[arg-type]
    return len(body).to_bytes(HEADER, "little") + body


def length(header: bytes) -> int:
    return int.from_bytes(header, "little")


def unpack(body: bytes) -> Any:
    return marshal.loads(body)


def write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(fd, view) :]


def send(fd: int, message: Message) -> None:
    write_all(fd, pack(message))


def send_listener(fd: int, port: int) -> int:
    """Send a socket that listens on this side's loopback, at that port if it is free. Returns its port."""
    listener, channel = _socket.socket(), _socket.socket(fileno=fd)
    try:
        listener.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
        try:
            listener.bind((b"127.0.0.1", port))  # As text, the address would need a codec loaded.
        except OSError:
            listener.bind((b"127.0.0.1", 0))
        listener.listen(128)
        rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, listener.fileno().to_bytes(4, sys.byteorder))
        channel.sendmsg([pack({"op": "listening"})], [rights])
        return int(listener.getsockname()[1])
    finally:
        channel.detach()
        listener.close()


def _read(fd: int, count: int) -> bytes:
    parts = []
    while count:
        if not (part := os.read(fd, min(count, 1 << 20))):
            raise EOFError
        parts.append(part)
        count -= len(part)
    return b"".join(parts)


def receive(fd: int) -> Any:
    """The next message. The caller knows from the protocol which types it can have."""
    return unpack(_read(fd, length(_read(fd, HEADER))))


def receive_with_fd(connection: _socket.socket) -> tuple[Any, int]:
    """The next message, and the descriptor that came with it."""
    start, rights, _, _ = connection.recvmsg(HEADER, _socket.CMSG_SPACE(4), _socket.MSG_CMSG_CLOEXEC)
    header = start + _read(connection.fileno(), HEADER - len(start))
    message = unpack(_read(connection.fileno(), length(header)))
    return message, int.from_bytes(rights[0][2][:4], sys.byteorder)
