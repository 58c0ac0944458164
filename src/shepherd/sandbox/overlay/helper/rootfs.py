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

from shepherd.sandbox.overlay.helper import linux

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


def build(plan: dict[str, Any]) -> None:
    """Make the root that `hostview.plan` describes, and switch to it."""
    linux.mount("", "/", flags=linux.REC | linux.PRIVATE)
    os.chdir(plan["cache"])
    root = os.path.join(plan["cache"], plan["scratch"], "root")
    os.mkdir(root)
    linux.mount("tmpfs", root, "tmpfs", linux.NOSUID, "mode=755")
    stage = root + _STAGE
    for name in ("cache", "view", "masks"):
        os.makedirs(f"{stage}/{name}")
    # The root lies inside the cache, so this bind must not be recursive.
    linux.mount(plan["cache"], f"{stage}/cache", flags=linux.BIND)
    os.chdir(stage)
    for path, place in plan["exposed"]:
        _expose(path, root + path if place is None else f"{stage}/{place}", plan["hidden"])
    for path in (*plan["directories"], "/dev/pts", "/dev/shm", "/proc", "/sys/devices/system"):
        os.makedirs(root + path, exist_ok=True)
    for path, target in (*plan["links"].items(), *((f"/dev/{k}", v) for k, v in _DEVICE_LINKS.items())):
        if not os.path.lexists(root + path):
            os.makedirs(os.path.dirname(root + path), exist_ok=True)
            os.symlink(target, root + path)
    for path, text in plan["files"].items():
        with open(root + path, "wb") as file:
            file.write(text)
    for path in (*(f"/dev/{name}" for name in _DEVICES), "/sys/devices/system"):
        if os.path.exists(path):
            _bind_read_only(path, root + path)
    linux.bind("/proc", root + "/proc")  # The kernel mounts a new /proc only where one is visible already.
    linux.pivot_root(root)
    os.chdir(_STAGE)
    linux.mount("tmpfs", _STAGE, "tmpfs", linux.RDONLY, "mode=0")
    linux.make_read_only("/", recursive=False)


def _bind_read_only(source: str, target: str) -> None:
    if not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.mknod(target)
    linux.bind(source, target)
    linux.make_read_only(target)


def _expose(source: str, target: str, hidden: list[str]) -> None:
    """Show a host path read-only, less the `hidden` paths in it."""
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
    fd = os.open(source, os.O_PATH)
    try:
        flags = linux.RDONLY | linux.NOSUID | linux.NODEV
        linux.mount("overlay", target, "overlay", flags, f"lowerdir={mask}:/proc/self/fd/{fd}")
    except OSError as error:
        if error.errno == errno.ENODEV:
            raise
        # A directory with mounts below it cannot be a layer in a user namespace, but its parts can.
        for name in os.listdir(source) if os.access(source, os.R_OK | os.X_OK) else ():
            if os.path.islink(f"{source}/{name}"):
                os.symlink(os.readlink(f"{source}/{name}"), f"{target}/{name}")
            else:
                _expose(f"{source}/{name}", f"{target}/{name}", hidden)
    finally:
        os.close(fd)


def mount_private_parts() -> None:
    """What each sandbox has to itself. /proc is read-only, because root could tune the host through it."""
    linux.mount("proc", "/proc", "proc", linux.RDONLY | linux.NOSUID | linux.NODEV | linux.NOEXEC)
    linux.mount("devpts", "/dev/pts", "devpts", linux.NOSUID | linux.NOEXEC, "newinstance,ptmxmode=666")
    linux.mount("tmpfs", "/dev/shm", "tmpfs", linux.NOSUID | linux.NODEV)


class View:
    """The overlay of one sandbox. Paths are relative to the stage."""

    def __init__(self, plan: dict[str, Any], name: str) -> None:
        self._binds: list[tuple[str, str, bool]] = plan["binds"]
        self._skeleton = f"{plan['scratch']}/skeleton"
        self._upper = f"cache/{plan['scratch']}/{name}"
        self._work = f"{self._upper}.work"
        self.device: int | None = None
        """The overlay's device number, while it is mounted."""

    def mount(self, layers: list[str]) -> None:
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
