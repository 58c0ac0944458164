"""The numbers of the x86-64 Linux ABI that the standard library has no names for, and a way to make any system call."""

from __future__ import annotations

import ctypes
import os
import struct

PAGE, HUGE_PAGE = 4096, 2 << 20
USER_END = (1 << 47) - PAGE
"""Where a process's own addresses end."""


class SYS:
    """System calls."""

    close, poll, mmap, mprotect, munmap, brk, rt_sigaction, ioctl = 3, 7, 9, 10, 11, 12, 13, 16
    mremap, mincore, madvise, shmget, shmat, shmctl, nanosleep, getitimer = 25, 27, 28, 29, 30, 31, 35, 36
    setitimer, connect, bind, getsockname, getpeername, wait4, kill, semop = 38, 42, 49, 51, 52, 61, 62, 65
    shmdt, fcntl, flock, fchdir, umask, ptrace, setpgid, setsid = 67, 72, 73, 81, 95, 101, 109, 112
    setgroups, setresuid, setresgid, setfsuid, setfsgid, capget, capset = 116, 117, 119, 122, 123, 125, 126
    rt_sigtimedwait, rt_sigqueueinfo, sigaltstack, personality, prctl = 128, 129, 131, 135, 157
    setrlimit, chroot, set_tid_address, restart_syscall, timer_create = 160, 161, 218, 219, 222
    timer_settime, timer_gettime, timer_delete, clock_nanosleep, exit_group = 223, 224, 226, 230, 231
    epoll_wait, epoll_ctl, inotify_add_watch, openat, unshare = 232, 233, 254, 257, 272
    set_robust_list, get_robust_list, tee, epoll_pwait, timerfd_create = 273, 274, 276, 281, 283
    timerfd_settime, signalfd4, eventfd2, epoll_create1, dup3, inotify_init1 = 286, 289, 290, 291, 292, 294
    rt_tgsigqueueinfo, process_vm_readv, process_vm_writev, kcmp = 297, 310, 311, 312
    sched_setattr, sched_getattr, memfd_create, userfaultfd, membarrier = 314, 315, 319, 323, 324
    mlock2, pkey_mprotect, pkey_alloc, pkey_free, rseq, pidfd_open = (
        325,
        329,
        330,
        331,
        334,
        434,
    )
    clone3, close_range, openat2, pidfd_getfd, epoll_pwait2 = 435, 436, 437, 438, 441
    landlock_create_ruleset, landlock_restrict_self, mseal, pause, exit = 444, 446, 462, 34, 60
    lseek, getsockopt, io_uring_setup = 8, 55, 425
    tuxcall = 184
    """Never implemented. `tracee` uses it to mark the end of injected calls."""


class PR:
    """The operations of prctl."""

    SET_PDEATHSIG, GET_PDEATHSIG, GET_DUMPABLE, SET_DUMPABLE, SET_NAME, CAPBSET_DROP = 1, 2, 3, 4, 15, 24
    GET_SECUREBITS, SET_SECUREBITS, SET_TIMERSLACK, GET_TIMERSLACK, SET_MM = 27, 28, 29, 30, 35
    SET_CHILD_SUBREAPER, GET_CHILD_SUBREAPER, SET_NO_NEW_PRIVS, GET_TID_ADDRESS = 36, 37, 38, 40
    SET_THP_DISABLE, GET_THP_DISABLE, CAP_AMBIENT, SET_MDWE, GET_MDWE = 41, 42, 47, 65, 66


class CLONE:
    VM, FS, FILES, SIGHAND, PTRACE, THREAD, SYSVSEM = 0x100, 0x200, 0x400, 0x800, 0x2000, 0x10000, 0x40000
    NEWTIME = 0x80


class PROT:
    READ, WRITE, EXEC = 1, 2, 4
    READ_WRITE = READ | WRITE


class MAP:
    SHARED, PRIVATE, FIXED, ANONYMOUS, GROWSDOWN, NORESERVE = 0x1, 0x2, 0x10, 0x20, 0x100, 0x4000
    FIXED_NOREPLACE = 0x100000
    FRESH = PRIVATE | ANONYMOUS | NORESERVE
    REMAP_TO = 3
    """For mremap: MREMAP_MAYMOVE and MREMAP_FIXED."""


class MADV:
    DONTNEED, DONTFORK, HUGEPAGE, NOHUGEPAGE, DONTDUMP, WIPEONFORK, GUARD_INSTALL = 4, 10, 14, 15, 16, 18, 102


class REG:
    """Places in `struct user_regs_struct`."""

    RBX, RAX, ORIG_RAX, RIP, CS, RSP = 5, 10, 15, 16, 17, 19
    ARGUMENTS = (14, 13, 12, 7, 9, 8)


class KCMP:
    FILE, VM, FILES, FS, EPOLL_TFD = 0, 1, 2, 3, 7


WAIT_ALL = 0x40000000
"""For waitpid: threads too."""
LAST_FD = 0xFFFFFFFF

_syscall = ctypes.CDLL(None, use_errno=True)["syscall"]
_syscall.argtypes = [ctypes.c_void_p] * 7
_syscall.restype = ctypes.c_long
_NAMES = {number: name for name, number in vars(SYS).items() if isinstance(number, int)}
_UNUSED = (0,) * 6


def failure(number: int, code: int) -> OSError:
    return OSError(code, os.strerror(code), _NAMES[number])


def call(number: int, *arguments: object) -> int:
    """A system call of this process. An argument is a number, bytes or a `buffer`."""
    result: int = _syscall(number, *arguments, *_UNUSED[len(arguments) :])
    if result == -1:
        raise failure(number, ctypes.get_errno())
    return result


def buffer(content: int | bytes) -> ctypes.Array[ctypes.c_char]:
    """Memory for a system call to write to, of that size or with those bytes."""
    return ctypes.create_string_buffer(content, None if isinstance(content, int) else len(content))


def memory_at(address: int, size: int) -> memoryview:
    """Some of this process's own memory."""
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def words(*values: int) -> bytes:
    return struct.pack(f"{len(values)}q", *values)


def number_in(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def is_shared(kind: int, one: int, other: int, first: int = 0, second: object = 0) -> bool:
    """Whether two threads have the same kernel object of a `KCMP` kind."""
    return call(SYS.kcmp, one, other, kind, first, second) == 0
