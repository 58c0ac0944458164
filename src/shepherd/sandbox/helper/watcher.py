"""Learning from inotify which paths of a large upper directory have changed, so that the rest need not be looked at.

inotify has blind spots. It misses writes through a mapping or through AIO, so files that are open for writing always
count as changed. It misses writes through a hard link in another place, so a call of `link` makes the watcher
`lose_track`. So does an overflow of its queue. Everything is then looked at, once.
"""

from __future__ import annotations

import os
import struct

from shepherd.sandbox.helper import linux, seccomp_notify

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from shepherd.sandbox.helper.messages import Changes

    Path = tuple[bytes, ...]

IS_AVAILABLE = linux.KERNEL_VERSION >= [6, 7]
"""On earlier kernels, a write through an overlay need raise no event in its upper directory."""
LINK_CALLS = [number for name, number in linux.CALLS.items() if name.startswith("link")]

_MODIFY, _ATTRIB, _CLOSE_WRITE, _MOVE, _CREATE, _DELETE = 0x2, 0x4, 0x8, 0xC0, 0x100, 0x200
_OVERFLOW, _IGNORED, _IS_DIRECTORY = 0x4000, 0x8000, 0x40000000
_MASK = _MODIFY | _ATTRIB | _CLOSE_WRITE | _MOVE | _CREATE | _DELETE
_EVENT = struct.Struct("iI4xI")
_OPEN_DIR = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Watcher:
    """Call its methods only while every process is stopped, except for `lose_track`."""

    def __init__(self, top: str) -> None:
        self._top = os.fsencode(top)
        self._fd = linux.syscall("inotify_init", linux.CALLS["inotify_init1"], os.O_NONBLOCK | os.O_CLOEXEC)
        self._paths: dict[int, Path] = {}
        """The directory of each watch."""
        self._changes: Changes | None = None

    def close(self) -> None:
        os.close(self._fd)

    def lose_track(self) -> None:
        self._changes = None

    def take(self, open_files: Iterable[Path] = ()) -> Changes | None:
        """What may have changed since the last call. Raises OSError past the user's limit on watches."""
        self._read_events()
        self._watch(None, self._top, (), self._changes)
        for path in open_files:
            self._note(path, whole=True)
        changes, self._changes = self._changes, {}
        return changes

    def _read_events(self) -> None:
        while True:
            try:
                data, offset = os.read(self._fd, 1 << 16), 0
            except BlockingIOError:
                return
            while offset < len(data):
                watch, mask, length = _EVENT.unpack_from(data, offset)
                offset += _EVENT.size + length
                if mask & _OVERFLOW:
                    self.lose_track()
                elif mask & _IGNORED:
                    self._paths.pop(watch, None)
                elif length and watch in self._paths:
                    name = data[offset - length : offset].rstrip(b"\0")
                    self._note((*self._paths[watch], name), whole=mask != _ATTRIB | _IS_DIRECTORY)

    def _note(self, path: Path, *, whole: bool) -> None:
        level = self._changes
        for name in path[:-1] if whole else path:
            level = None if level is None else level.setdefault(name, {})
        if whole and level is not None:
            level[path[-1]] = None

    def _watch(self, parent: int | None, name: bytes, path: Path, changes: Changes | None) -> None:
        """Watch the directories that are new, and learn the new paths of those that were renamed."""
        try:
            fd = os.open(name, _OPEN_DIR, dir_fd=parent)
        except (FileNotFoundError, NotADirectoryError):
            return
        try:
            if changes is None:
                call, place = linux.CALLS["inotify_add_watch"], b"/proc/self/fd/%d" % fd
                watch = linux.syscall("inotify", call, self._fd, place, _MASK, 0, 0, seccomp_notify.OWN_CALL)
                self._paths[watch] = path
                with os.scandir(fd) as found:
                    changes = {
                        os.fsencode(each.name): None for each in found if each.is_dir(follow_symlinks=False)
                    }
            for inner, below in changes.items():
                self._watch(fd, inner, (*path, inner), below)
        finally:
            os.close(fd)
