"""Holding some system calls of the commands, by seccomp, so that the helper can prepare for them or refuse them."""

from __future__ import annotations

import fcntl
import os
import struct

from shepherd.sandbox.helper import linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    Handler = Callable[[int, int, list[int]], int | None]
    """Gets the process, the call's number and its arguments. Gives the error to fail it with, if any."""

OWN_CALL = 0x53485044
"""Put in the unused sixth argument, it lets the helper's own calls past the filter."""
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_NOTIFICATION = struct.Struct("QIIiIQ6q")
_RESPONSE = struct.Struct("QqiI")
_CONTINUE = 1


def install(calls: list[int]) -> int:
    """Trap these calls of this process and its descendants, once. Gives the descriptor on which they arrive."""
    load, jump_if_equal, finish = linux.LOAD, linux.JUMP_IF_EQUAL, linux.FINISH
    count = len(calls)
    program = [
        (load, 0, 0, 4),  # the architecture
        (jump_if_equal, 0, count + 1, linux.CALLS["audit"]),
        (load, 0, 0, 0),  # the call's number
        *((jump_if_equal, count - index, 0, number) for index, number in enumerate(calls)),
        (finish, 0, 0, linux.ALLOW),
        (load, 0, 0, 56),  # the sixth argument
        (jump_if_equal, 0, 1, OWN_CALL),
        (finish, 0, 0, linux.ALLOW),
        (finish, 0, 0, 0x7FC00000),  # notify
    ]
    listener, uninterrupted = 8, 32  # The second came in Linux 5.19.
    try:
        return linux.add_filter(program, listener | uninterrupted)
    except OSError:
        return linux.add_filter(program, listener)


def serve(listener: int, handlers: dict[int, Handler]) -> None:
    """Handle one held call. Whatever goes wrong here, the call goes on and gets the kernel's own answer."""
    buffer = bytearray(_NOTIFICATION.size)
    try:
        fcntl.ioctl(listener, _RECEIVE, buffer)
    except OSError:  # The caller has died meanwhile.
        return
    ticket, pid, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer)
    error = None
    try:
        try:
            error = handlers[number](pid, number, arguments)
        finally:
            fcntl.ioctl(listener, _SEND, _RESPONSE.pack(ticket, 0, -(error or 0), 0 if error else _CONTINUE))
    except (OSError, OverflowError, RecursionError):
        pass


def peek(pid: int, address: int, count: int) -> bytes:
    memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        return os.pread(memory, count, address)
    finally:
        os.close(memory)
