"""The system calls that the standard library lacks, at least as conda builds it.

Each raises OSError with what it tried as the name.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import struct

from shepherd.sandbox.helper.failure import StepError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shepherd.sandbox.helper.messages import Step

NEWNS, NEWUTS, NEWIPC = 0x20000, 0x4000000, 0x8000000
NEWUSER, NEWPID, NEWNET = 0x10000000, 0x20000000, 0x40000000
RDONLY, NOSUID, NODEV, NOEXEC, BIND, REC, PRIVATE = 1, 2, 4, 8, 0x1000, 0x4000, 0x40000
AT_FDCWD = -100

_CALLS = {
    "x86_64": {"audit": 0xC000003E, "pivot_root": 155, "seccomp": 317, "socket": 41, "rename": 82, "renameat": 264,
               "renameat2": 316, "keyctl": 250, "memfd_create": 319, "connect": 42},
    "aarch64": {"audit": 0xC00000B7, "pivot_root": 41, "seccomp": 277, "socket": 198, "renameat": 38, "renameat2": 276,
                "keyctl": 219, "memfd_create": 279, "connect": 203},
}  # fmt: skip
LOAD, JUMP_IF_EQUAL, JUMP_IF_AT_LEAST, FINISH, ALLOW = 0x20, 0x15, 0x35, 0x06, 0x7FFF0000
CALLS = _CALLS.get(os.uname().machine, {})
ID_CALLS = {
    "x86_64": (92, 93, 94, 260, 105, 106, 113, 114, 116, 117, 119),
    "aarch64": (54, 55, 143, 144, 145, 146, 147, 149, 159),
}.get(os.uname().machine, ())
"""Every kind of chown, setuid and setgid, and setgroups."""
_MOUNT_SETATTR, _PIDFD_OPEN = 442, 434

# What root keeps in a sandbox: chown, dac_override, fowner, fsetid, kill, setgid, setuid, net_bind_service.
_KEPT_CAPABILITIES = (0, 1, 3, 4, 5, 6, 7, 10)

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mount.argtypes = (ctypes.c_char_p, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_ulong, ctypes.c_char_p)
_libc.prctl.argtypes = (ctypes.c_int, *[ctypes.c_ulong] * 4)
_libc.umount2.argtypes = (ctypes.c_char_p, ctypes.c_int)
_libc.unshare.argtypes = (ctypes.c_int,)
_libc.syscall.restype = ctypes.c_long


def _checked(result: int, what: str, step: Step = "other") -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise StepError(step, code, os.strerror(code), what)
    return result


def syscall(what: str, number: int, *arguments: int | bytes) -> int:
    words = [ctypes.c_long(value) if isinstance(value, int) else value for value in (number, *arguments)]
    return _checked(_libc.syscall(*words), what)


def watch_process(pid: int) -> int:
    """A descriptor that becomes readable when it ends."""
    return syscall("pidfd_open", _PIDFD_OPEN, pid, 0)


def memory_file() -> int:
    return syscall("memfd_create", CALLS["memfd_create"], b"shepherd", 1)


def unshare(flags: int, what: str = "unshare") -> None:
    _checked(_libc.unshare(flags), what, "new_namespace")


def setns(fd: int) -> None:
    _checked(_libc.setns(fd, 0), "setns")


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    result = _libc.mount(os.fsencode(source), os.fsencode(target), kind.encode(), flags, os.fsencode(options))
    _checked(result, f"mount {kind or source} on {target}", "mount_overlay" if kind == "overlay" else "other")


def bind(source: str, target: str) -> None:
    mount(source, target, flags=BIND | REC)


def make_read_only(target: str, *, recursive: bool = True) -> None:
    attributes = struct.pack("4Q", RDONLY, 0, 0, 0)
    flags = 0x8000 if recursive else 0
    syscall(
        "mount_setattr", _MOUNT_SETATTR, AT_FDCWD, os.fsencode(target), flags, attributes, len(attributes)
    )


def detach(target: str) -> None:
    """Unmount `target` and all below it."""
    _checked(_libc.umount2(os.fsencode(target), 2), f"unmount {target}")


def pivot_root(directory: str) -> None:
    os.chdir(directory)
    syscall("pivot_root", CALLS["pivot_root"], b".", b".")
    detach(".")
    os.chdir("/")


def restrict_children(*, set_id: bool = False) -> None:
    """This process keeps its capabilities, but no program that it starts can mount, trace or change its root.

    With `set_id`, a program such as sudo can still become the sandbox's root, which has only the kept capabilities.
    """
    _libc.syscall(
        CALLS["keyctl"], 1, None
    )  # A new session keyring, if there are any: the user's may hold secrets.
    for capability in range(64):
        dropped = capability in _KEPT_CAPABILITIES or _libc.prctl(24, capability, 0, 0, 0) == 0
        if (
            not dropped and ctypes.get_errno() != errno.EINVAL and os.geteuid() == 0
        ):  # Others gain none anyway.
            _checked(-1, "drop capabilities")
    if not set_id:
        _checked(_libc.prctl(38, 1, 0, 0, 0), "no_new_privs")


def name_host(name: bytes) -> None:
    _checked(_libc.sethostname(name, len(name)), "sethostname")


def adopt_orphans() -> None:
    _checked(_libc.prctl(36, 1, 0, 0, 0), "subreaper")


def forbid_tracing() -> None:
    """Keep this process's memory and descriptors from its children, which have the same user id."""
    _checked(_libc.prctl(4, 0, 0, 0, 0), "dumpable")


def add_filter(program: list[tuple[int, int, int, int]], flags: int = 0) -> int:
    """Install a seccomp filter, without the penalty on speculation that would come with it."""
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    return syscall(
        "seccomp", CALLS["seccomp"], 1, flags | 4, struct.pack("HP", len(program), ctypes.addressof(code))
    )


def raise_loopback() -> None:
    fd = _checked(_libc.socket(2, 2, 0), "socket")
    try:
        fcntl.ioctl(fd, 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS: up and running
    finally:
        os.close(fd)
