"""Intercepting system calls with seccomp's notifications, so that the helper can prepare for them or refuse them."""

from __future__ import annotations

import errno
import fcntl
import os
import struct

from shepherd.sandbox.helper import linux, seccomp
from shepherd.sandbox.helper.failure import StepError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    Handler = Callable[[int, int, list[int]], int | None]
    """Takes a process id, a call's number and its arguments. Returns the errno to fail the call with, if any."""

OWN_CALL = 0x53485044
"""The marker that the helper puts in the unused sixth argument, to get its own calls past the filter."""
_IOCTL_NOTIF_RECV, _IOCTL_NOTIF_SEND, _IOCTL_NOTIF_SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_FLAG_SYNC_WAKE_UP = 1
"""Has the helper answer on the caller's core, which is quicker than waking another."""
_NOTIFICATION = struct.Struct("QIIiIQ6q")
_RESPONSE = struct.Struct("QqiI")
_FLAG_CONTINUE = 1
_FLAG_NEW_LISTENER = 8
_FLAG_WAIT_KILLABLE_RECV = 32
"""Keeps a signal from interrupting a call that is being handled. It came in Linux 5.19."""


def install(calls: list[int]) -> int:
    """Intercept these calls of this process and its descendants. Returns the descriptor on which they arrive.

    A process can do this only once.
    """
    program: seccomp.Program = [
        seccomp.load(seccomp.ARCHITECTURE),
        seccomp.jump_unless_equal(linux.CALLS["audit_arch"], "allow"),
        seccomp.load(seccomp.CALL_NUMBER),
        *(seccomp.jump_if_equal(number, "intercepted") for number in calls),
        "allow",
        seccomp.finish(seccomp.ALLOW),
        "intercepted",
        seccomp.load(seccomp.SIXTH_ARGUMENT),
        seccomp.jump_unless_equal(OWN_CALL, "notify"),
        seccomp.finish(seccomp.ALLOW),
        "notify",
        seccomp.finish(seccomp.NOTIFY),
    ]
    try:
        listener = seccomp.add_filter(program, _FLAG_NEW_LISTENER | _FLAG_WAIT_KILLABLE_RECV)
    except OSError as error:
        if error.errno == errno.EBUSY:
            raise _taken() from None
        return seccomp.add_filter(program, _FLAG_NEW_LISTENER)
    if linux.KERNEL_VERSION >= [6, 6]:
        fcntl.ioctl(listener, _IOCTL_NOTIF_SET_FLAGS, _FLAG_SYNC_WAKE_UP)
    return listener


def _taken() -> StepError:
    return StepError("intercept_calls", errno.EBUSY, "a parent process has the only listener", "seccomp")


def check_available() -> None:
    """Raise if `install` would fail because a parent has a listener. The kernel tells only a process that tries."""
    with open("/proc/self/status", "rb") as status:
        if b"Seccomp:\t0" in status.read():
            return
    if (child := os.fork()) == 0:
        try:
            install([])
        except StepError:
            os._exit(1)
        finally:
            os._exit(0)
    if os.waitpid(child, 0)[1]:
        raise _taken()


def serve(listener: int, handlers: dict[int, Handler]) -> None:
    """Handle one intercepted call. Whatever goes wrong here, the call goes on and gets the kernel's own answer."""
    buffer = bytearray(_NOTIFICATION.size)
    try:
        fcntl.ioctl(listener, _IOCTL_NOTIF_RECV, buffer)
    except OSError:  # The caller has died meanwhile.
        return
    id, pid, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer)
    error = None
    try:
        try:
            error = handlers[number](pid, number, arguments)
        finally:
            response = _RESPONSE.pack(id, 0, -error, 0) if error else _RESPONSE.pack(id, 0, 0, _FLAG_CONTINUE)
            fcntl.ioctl(listener, _IOCTL_NOTIF_SEND, response)
    except (OSError, OverflowError, RecursionError):
        pass


def read_memory(pid: int, address: int, count: int) -> bytes:
    memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        return os.pread(memory, count, address)
    finally:
        os.close(memory)
