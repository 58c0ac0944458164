"""io_uring. A ring cannot be mapped at its old address, so a process that has one is not kept.

That would shut out Node, whose libuv asks for a ring only to batch its calls of epoll_ctl. So that one request is
refused, as Docker refuses all, and libuv does without.
"""

from __future__ import annotations

import errno
import os

from shepherd.sandbox.checkpoint import abi, procfs
from shepherd.sandbox.helper import seccomp_notify

_LIBUV_ENTRIES = 256
_FLAGS_OFFSET, _NO_SQARRAY = 8, 1 << 16


def refuse_libuv(pid: int, _: int, arguments: list[int]) -> int | None:
    """The handler of `io_uring_setup`."""
    flags = abi.number_in(seccomp_notify.read_memory(pid, arguments[1] + _FLAGS_OFFSET, 4))
    if arguments[0] != _LIBUV_ENTRIES or flags & ~_NO_SQARRAY:
        return None
    is_node = os.path.basename(procfs.link(f"{pid}/exe")).startswith("node")
    libraries = b"" if is_node else procfs.read_bytes(f"{pid}/maps")
    return errno.ENOSYS if is_node or b"/libuv." in libraries or b"/uvloop/" in libraries else None
