"""The system calls that the standard library lacks, at least as conda builds it.

On failure, each raises an OSError whose `filename` says what was attempted.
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
KERNEL_VERSION = [
    int("".join(filter(str.isdigit, part[:2])) or 0) for part in os.uname().release.split(".")[:2]
]

_CALLS = {
    "x86_64": {"audit_arch": 0xC000003E, "pivot_root": 155, "seccomp": 317, "socket": 41, "rename": 82,
               "renameat": 264, "renameat2": 316, "keyctl": 250, "memfd_create": 319, "connect": 42,
               "link": 86, "linkat": 265, "inotify_init1": 294, "inotify_add_watch": 254, "io_uring_setup": 425},
    "aarch64": {"audit_arch": 0xC00000B7, "pivot_root": 41, "seccomp": 277, "socket": 198,
                "renameat": 38, "renameat2": 276, "keyctl": 219, "memfd_create": 279, "connect": 203,
                "linkat": 37, "inotify_init1": 26, "inotify_add_watch": 27, "io_uring_setup": 425},
}  # fmt: skip
CALLS = _CALLS.get(os.uname().machine, {})
"""This processor's system call numbers, and the `audit_arch` by which seccomp identifies it."""
ID_CALLS = {
    "x86_64": (92, 93, 94, 260, 105, 106, 113, 114, 116, 117, 119),
    "aarch64": (54, 55, 143, 144, 145, 146, 147, 149, 159),
}.get(os.uname().machine, ())
"""The numbers of every kind of chown, setuid and setgid, and setgroups."""
_OPEN_TREE, _PIDFD_OPEN, _MOUNT_SETATTR = (
    428,
    434,
    442,
)  # Newer calls have the same number on every processor.

_AT_RECURSIVE = 0x8000
_MNT_DETACH = 2
_OPEN_TREE_CLONE = 1
_MFD_CLOEXEC = 1
_KEYCTL_JOIN_SESSION_KEYRING = 1
_PR_SET_DUMPABLE, _PR_CAPBSET_DROP, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 4, 24, 36, 38
_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE = 47, 2
CAPABILITY_VERSION = 0x20080522
_AF_INET, _SOCK_DGRAM = 2, 2
_SIOCSIFFLAGS, _IFF_UP, _IFF_RUNNING = 0x8914, 0x1, 0x40

# What root keeps in a sandbox: chown, dac_override, fowner, fsetid, kill, setgid, setuid, net_bind_service.
_KEPT_CAPABILITIES = (0, 1, 3, 4, 5, 6, 7, 10)
_CAP_SYS_CHROOT = 18
"""An image keeps this too, as sshd needs it. Leaving the image's root by it leads only to an empty read-only one."""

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
    """A descriptor that becomes readable when the process ends."""
    return syscall("pidfd_open", _PIDFD_OPEN, pid, 0)


def memory_file() -> int:
    return syscall("memfd_create", CALLS["memfd_create"], b"shepherd", _MFD_CLOEXEC)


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
    flags = _AT_RECURSIVE if recursive else 0
    syscall(
        "mount_setattr", _MOUNT_SETATTR, AT_FDCWD, os.fsencode(target), flags, attributes, len(attributes)
    )


def detached_copy(target: str) -> int:
    return syscall("open_tree", _OPEN_TREE, AT_FDCWD, os.fsencode(target), _OPEN_TREE_CLONE | os.O_CLOEXEC)


def detach(target: str) -> None:
    """Unmount `target` and all below it."""
    _checked(_libc.umount2(os.fsencode(target), _MNT_DETACH), f"unmount {target}")


def pivot_root(directory: str) -> None:
    os.chdir(directory)
    syscall("pivot_root", CALLS["pivot_root"], b".", b".")
    detach(".")
    os.chdir("/")


def restrict_children(*, set_id: bool = False) -> None:
    """This process keeps its capabilities, but no program that it starts can mount or trace.

    With `set_id`, a program such as sudo can still become the sandbox's root, which has only the kept capabilities.
    """
    # Join a new session keyring, if the kernel has keyrings, since the user's may hold secrets.
    _libc.syscall(CALLS["keyctl"], _KEYCTL_JOIN_SESSION_KEYRING, None)
    for capability in range(64):
        if capability in _KEPT_CAPABILITIES or (set_id and capability == _CAP_SYS_CHROOT):
            continue
        result = _libc.prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0)
        # EINVAL means that there is no such capability. The programs of a user other than root gain none anyway.
        if result < 0 and ctypes.get_errno() != errno.EINVAL and os.geteuid() == 0:
            _checked(result, "drop capabilities")
    if not set_id:
        _checked(_libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "no_new_privs")


def pass_on_capabilities(passes: bool) -> None:
    """Choose whether the next program gets this process's capabilities, whoever its user is."""
    header, sets = struct.pack("Ii", CAPABILITY_VERSION, 0), ctypes.create_string_buffer(24)
    _checked(_libc.capget(header, sets), "capget")
    _, low, _, _, high, _ = struct.unpack("6I", sets.raw)
    inheritable = (low, high) if passes else (0, 0)
    _checked(
        _libc.capset(header, struct.pack("6I", low, low, inheritable[0], high, high, inheritable[1])),
        "capset",
    )
    for capability in range(64) if passes else ():
        _libc.prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, capability, 0, 0)  # It fails past the last one.


def set_hostname(name: bytes) -> None:
    _checked(_libc.sethostname(name, len(name)), "sethostname")


def become_subreaper() -> None:
    _checked(_libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0), "subreaper")


def forbid_tracing() -> None:
    """Keep this process's memory and descriptors from its children, which have the same user id."""
    _checked(_libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0), "dumpable")


def bring_up_loopback() -> None:
    fd = _checked(_libc.socket(_AF_INET, _SOCK_DGRAM, 0), "socket")
    try:
        fcntl.ioctl(fd, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP | _IFF_RUNNING))
    finally:
        os.close(fd)
