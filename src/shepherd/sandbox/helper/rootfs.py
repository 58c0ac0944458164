"""The filesystem that a sandbox sees.

The root is built once and is read-only: the host's system directories, each behind an overlay so that its
sockets are dead, and empty places for the rest. A branch's files are one writable overlay, whose top-level
directories are bound to those places. The helper reaches the layers through the stage, its working
directory, which is covered so that nothing else can.
"""

from __future__ import annotations

import errno
import os
import stat

from shepherd.sandbox.helper import linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_STAGE = "/run/shepherd/stage"
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
_OWN_PID_MAX = [
    int("".join(filter(str.isdigit, part[:2])) or 0) for part in os.uname().release.split(".")[:2]
] >= [6, 14]
"""Before Linux 6.14 the setting is the whole host's, and must not be touched."""


def build(plan: dict[str, Any]) -> None:
    """Make the root that the plan describes, and switch to it."""
    linux.mount("", "/", flags=linux.REC | linux.PRIVATE)
    os.chdir(plan["cache"])
    root = os.path.join(plan["cache"], plan["scratch"], "root")
    os.mkdir(root)
    linux.mount("tmpfs", root, "tmpfs", linux.NOSUID, "mode=755")
    stage = root + _STAGE
    for name in ("cache", "view", "masks", "real", "empty"):
        os.makedirs(f"{stage}/{name}")
    # The root lies inside the cache, so this bind must not be recursive.
    linux.mount(plan["cache"], f"{stage}/cache", flags=linux.BIND)
    if plan["real"]:
        linux.bind(plan["real"], f"{stage}/real")
        linux.make_read_only(f"{stage}/real")
    os.chdir(stage)
    for path, place in plan["exposed"]:
        _expose(path, root + path if place is None else f"{stage}/{place}", plan["hidden"], plan["files"])
    for path in (*plan["directories"], "/dev/pts", "/dev/shm", "/proc", "/sys/devices/system"):
        os.makedirs(root + path, exist_ok=True)
    for path, target in (*plan["links"].items(), *((f"/dev/{k}", v) for k, v in _DEVICE_LINKS.items())):
        if not os.path.lexists(root + path):
            os.makedirs(os.path.dirname(root + path), exist_ok=True)
            os.symlink(target, root + path)
    for path, text in plan["files"].items():
        if not os.path.lexists(root + path):
            _write(root + path, text)
    for path in (*(f"/dev/{name}" for name in _DEVICES), "/sys/devices/system"):
        if os.path.exists(path):
            _bind_read_only(path, root + path)
    linux.bind("/proc", root + "/proc")  # The kernel mounts a new /proc only where one is visible already.
    linux.pivot_root(root)
    os.chdir(_STAGE)
    linux.mount("tmpfs", _STAGE, "tmpfs", linux.RDONLY, "mode=0")
    linux.make_read_only("/", recursive=False)


def _write(path: str, text: bytes) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        file.write(text)


def _bind_read_only(source: str, target: str) -> None:
    if not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.mknod(target)
    linux.bind(source, target)
    linux.make_read_only(target)


def _expose(source: str, target: str, hidden: list[str], files: dict[str, bytes]) -> None:
    """Show a host path read-only, less the `hidden` paths in it, and with `files` in place of the host's."""
    real = os.path.realpath(source)
    if real in hidden:
        return
    if os.path.isfile(source):
        _bind_read_only(source, target)
    if not os.path.isdir(source):
        return
    os.makedirs(target, exist_ok=True)
    os.mkdir(mask := f"masks/{len(os.listdir('masks'))}")
    for path in hidden:
        if path.startswith(real + "/"):
            os.makedirs(os.path.dirname(whiteout := mask + path[len(real) :]), exist_ok=True)
            os.mknod(whiteout, stat.S_IFCHR)
    for path, text in files.items():
        if path.startswith(source + "/"):
            _write(mask + path[len(source) :], text)
    fd = os.open(source, os.O_PATH)
    try:
        flags = linux.RDONLY | linux.NOSUID | linux.NODEV
        linux.mount("overlay", target, "overlay", flags, f"lowerdir={mask}:/proc/self/fd/{fd}")
    except OSError as error:
        if error.errno == errno.ENODEV:
            raise
        # A directory with mounts below it cannot be a layer in a user namespace, but its parts can.
        for name in os.listdir(source) if os.access(source, os.R_OK | os.X_OK) else ():
            if f"{source}/{name}" in files:
                continue
            if os.path.islink(f"{source}/{name}"):
                os.symlink(os.readlink(f"{source}/{name}"), f"{target}/{name}")
            else:
                _expose(f"{source}/{name}", f"{target}/{name}", hidden, files)
    finally:
        os.close(fd)


def mount_private_parts(limits: dict[str, int]) -> None:
    """What each sandbox has to itself. /proc is read-only, because root could tune the host through it."""
    linux.mount("proc", "/proc", "proc", linux.NOSUID | linux.NODEV | linux.NOEXEC)
    if _OWN_PID_MAX:  # A hard stop for a fork bomb, between two looks at the number of processes.
        try:
            fd = os.open("/proc/sys/kernel/pid_max", os.O_WRONLY)
            os.write(fd, b"%d" % min(2 * limits["processes"] + 1000, 1 << 22))
            os.close(fd)
        except OSError:
            pass
    linux.make_read_only("/proc")
    linux.mount("devpts", "/dev/pts", "devpts", linux.NOSUID | linux.NOEXEC, "newinstance,ptmxmode=666")
    linux.mount("tmpfs", "/dev/shm", "tmpfs", linux.NOSUID | linux.NODEV, f"size={limits['memory'] // 2}")


class View:
    """The overlay of one sandbox. Paths are relative to the stage."""

    def __init__(self, plan: dict[str, Any], name: str) -> None:
        self._binds: list[tuple[str, str, bool]] = plan["binds"]
        self._real: str = plan["real"]
        self._skeleton = f"{plan['scratch']}/skeleton"
        self._upper = f"cache/{plan['scratch']}/{name}"
        self._work = f"{self._upper}.work"
        self.device: int | None = None
        """The overlay's device number, while it is mounted."""

    def mount(self, layers: list[str], unrecorded: list[str]) -> None:
        """Show these layers, topmost first, under an empty upper directory."""
        self.clear()
        os.mkdir(self._upper)
        os.mkdir(self._work)
        lower = ":".join(f"cache/{layer}" for layer in (*layers, self._skeleton))
        options = f"lowerdir={lower},upperdir={self._upper},workdir={self._work},userxattr,volatile"
        linux.mount("overlay", "view", "overlay", linux.NOSUID | linux.NODEV, options)
        self.device = os.stat("view").st_dev
        for source, target, outermost in self._binds:
            if not outermost:
                _make_place(target)
            linux.bind(source, target)
        for path in unrecorded if self._real else ():
            _show_real(f"real/{path}", f"{self._real}/{path}")

    def changed(self) -> bool:
        return bool(os.listdir(self._upper))

    def unmount(self) -> None:
        """Leave the upper directory behind, to become a layer."""
        if self.device is not None:
            self.device = None
            for _, target, outermost in self._binds:
                if outermost:
                    linux.detach(target)
            linux.detach("view")
        _remove(self._work)

    def clear(self) -> None:
        self.unmount()
        _remove(self._upper)


def _show_real(source: str, target: str) -> None:
    """Over its empty stand-in, if the branch still has that. An overlay keeps the sockets in it dead."""
    if os.path.realpath(target) != target or not (os.path.exists(target) and os.path.exists(source)):
        return
    if os.path.isdir(source) and os.path.isdir(target):
        fd = os.open(source, os.O_PATH | os.O_NOFOLLOW)
        try:
            flags = linux.RDONLY | linux.NOSUID | linux.NODEV
            linux.mount("overlay", target, "overlay", flags, f"lowerdir=empty:/proc/self/fd/{fd}")
        except OSError:  # There are mounts below it.
            linux.bind(source, target)
        finally:
            os.close(fd)
    elif os.path.isfile(source) and os.path.isfile(target):
        linux.bind(source, target)


def _make_place(target: str) -> None:
    """A mount point inside the branch normally comes from the skeleton, but a command can move it away."""
    if os.path.realpath(target) != target:
        raise OSError(
            errno.ELOOP, "a command put a link on the way to it; revert that step", f"mount {target}"
        )
    if not os.path.isdir(target):
        os.makedirs(target)


def _remove(path: str, parent: int | None = None) -> None:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    except FileNotFoundError:
        return
    except OSError:
        os.unlink(path, dir_fd=parent)
        return
    try:
        for name in os.listdir(fd):
            _remove(name, fd)
    finally:
        os.close(fd)
    os.rmdir(path, dir_fd=parent)
