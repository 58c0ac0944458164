"""Messages between the runtime and a helper: a length, then a marshalled dictionary.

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

HEADER = 8
_FD_END = min(200, os.sysconf("SC_OPEN_MAX"))
SHELL_FDS = GATE_FD, COMMAND_FD, STATE_FD = _FD_END - 3, _FD_END - 2, _FD_END - 1
"""Where a shell waits to be let go, where it then finds its command, and where it reports its state.

They lie out of the way of scripts, as far as the limit on open files allows. A helper is told the runtime's.
"""


def pack(message: dict[str, Any]) -> bytes:
    body = marshal.dumps(message)
    return len(body).to_bytes(HEADER, "little") + body


def length(header: bytes) -> int:
    return int.from_bytes(header, "little")


def unpack(body: bytes) -> dict[str, Any]:
    message: dict[str, Any] = marshal.loads(body)
    return message


def write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(fd, view) :]


def send(fd: int, **message: object) -> None:
    write_all(fd, pack(message))


def send_listener(fd: int, port: int) -> int:
    """Send a socket that listens on this side's loopback, at that port if it is free. Gives its port."""
    listener, channel = _socket.socket(), _socket.socket(fileno=fd)
    try:
        listener.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
        try:
            listener.bind((b"127.0.0.1", port))  # As text, the address would need a codec loaded.
        except OSError:
            listener.bind((b"127.0.0.1", 0))
        listener.listen(128)
        rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, listener.fileno().to_bytes(4, sys.byteorder))
        channel.sendmsg([pack({})], [rights])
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


def receive(fd: int) -> dict[str, Any]:
    return unpack(_read(fd, length(_read(fd, HEADER))))
