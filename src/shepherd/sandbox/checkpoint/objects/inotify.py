"""inotify instances. The kernel names a watch only by its inode, so the helper notes each path as it is added."""

from __future__ import annotations

import fcntl
import os
import re

from shepherd.sandbox.checkpoint import abi, paths, procfs
from shepherd.sandbox.checkpoint.abi import SYS
from shepherd.sandbox.checkpoint.objects.context import unread
from shepherd.sandbox.checkpoint.refusal import Refusal
from shepherd.sandbox.helper import seccomp_notify

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shepherd.sandbox.checkpoint.objects.context import OpenFile, Restoring, Saving
    from shepherd.sandbox.checkpoint.paths import Paths
    from shepherd.sandbox.checkpoint.records import Record

    Watched = dict[int, dict[str, int]]
    """By the kernel's number for an inode: the paths that have had it, each with the number that `stat` gave."""

LINK = "anon_inode:inotify"
_WATCH = re.compile(r"^inotify wd:(\w+) ino:(\w+) sdev:(\w+) mask:(\w+)", re.MULTILINE)
_SET_NEXT_WD = 0x40044900
_DONT_FOLLOW = 0x02000000


def _note(watched: Watched, fd: int) -> int:
    """On an overlay, the kernel's number differs from that of `stat` once a file has been copied up."""
    inode = int(procfs.fields(procfs.read(f"self/fdinfo/{fd}"))["ino"])
    watched.setdefault(inode, {})[procfs.link(f"self/fd/{fd}")] = os.fstat(fd).st_ino
    return inode


def note_watch(watched: Watched, opener: Paths, pid: int, arguments: list[int]) -> None:
    """Given the arguments of an intercepted `inotify_add_watch`."""
    path = os.fsdecode(seccomp_notify.read_memory(pid, arguments[1], 4096).partition(b"\0")[0])
    start = procfs.link(f"{pid}/root" if path.startswith("/") else f"{pid}/cwd")
    flags = os.O_PATH | (os.O_NOFOLLOW if arguments[2] & _DONT_FOLLOW else 0)
    try:
        fd = opener.open(os.path.join(start, path.lstrip("/")), flags, resolve=paths.NO_MAGIC_LINKS)
    except Refusal:
        return
    try:
        _note(watched, fd)
    finally:
        os.close(fd)


def _still_has(path: str, inode: int, seen: int, saving: Saving) -> bool:
    try:
        if os.lstat(path).st_ino == seen:
            return True
        fd = saving.paths.open(path, os.O_PATH | os.O_NOFOLLOW)
    except OSError:
        return False
    try:
        return _note(saving.watched, fd) == inode
    finally:
        os.close(fd)


def _path_of(inode: int, device: int, saving: Saving) -> str:
    noted = list(saving.watched.get(inode, {}).items())
    found = [path for path, seen in noted if _still_has(path, inode, seen, saving)]
    if len(found) > 1:  # Files of two filesystems have the same number.
        number = os.makedev(device >> 20, device & 0xFFFFF)
        found.sort(
            key=lambda path: number not in (os.lstat(each).st_dev for each in (path, os.path.dirname(path)))
        )
    if not found:
        raise Refusal(f"it watches {noted[0][0] if noted else 'a file'}, which has been moved or deleted")
    return found[0]


def save(file: OpenFile, saving: Saving) -> Record | None:
    if file.link != LINK:
        return None
    if unread(file.own):
        raise Refusal("it has not read its notifications of changed files")
    watches = ([int(each, 16) for each in found] for found in _WATCH.findall(file.info))
    return {
        "watches": sorted([wd, _path_of(inode, device, saving), mask] for wd, inode, device, mask in watches)
    }


def create(record: Record, restoring: Restoring) -> int:
    watched, changed = {path for _, path, _ in record["watches"]}, restoring.changed
    if watched and (changed is None or watched.intersection(changed + list(map(os.path.dirname, changed)))):
        raise Refusal("it watches files, and would not hear of the changes that came in")
    fd = restoring.hold(abi.call(SYS.inotify_init1, os.O_CLOEXEC))

    def add_watches() -> None:
        """Only now, so that the restore itself causes no notification."""
        for wd, path, mask in record["watches"]:
            target = restoring.paths.open(path, os.O_PATH | os.O_NOFOLLOW)
            try:
                _note(restoring.watched, target)
                fcntl.ioctl(fd, _SET_NEXT_WD, wd)
                with restoring.helper:
                    own = b"/proc/self/fd/%d" % target
                    abi.call(
                        SYS.inotify_add_watch, fd, own, mask & ~_DONT_FOLLOW, 0, 0, seccomp_notify.OWN_CALL
                    )
            finally:
                os.close(target)

    restoring.last.append(add_watches)
    return os.dup(fd)
