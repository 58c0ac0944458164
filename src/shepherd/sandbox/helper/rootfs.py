"""The filesystem that a sandbox sees.

The root is built once and is read-only: the host's system directories, each behind an overlay so that
its sockets cannot be connected to, and empty mount points for a branch's files. For an image the root has only what a
container gets from its runtime. The helper reaches the layers through a staging directory, the "stage". That is the
helper's working directory, and an empty mount covers it so that no other process can reach it.
"""

from __future__ import annotations

import errno
import os
import stat

from shepherd.sandbox.helper import linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shepherd.sandbox.helper.messages import ZygotePlan

_STAGE = "/run/shepherd/stage"
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
_OWN_PID_MAX = linux.KERNEL_VERSION >= [6, 14]
"""Whether a PID namespace has its own `pid_max`. Before Linux 6.14 it is the host's, and must not be touched."""


def build(plan: ZygotePlan) -> None:
    """Make the root that the plan describes, and switch to it."""
    linux.mount("", "/", flags=linux.REC | linux.PRIVATE)
    os.chdir(plan["cache"])
    root = os.path.join(plan["cache"], plan["scratch"], "root")
    os.mkdir(root)
    linux.mount("tmpfs", root, "tmpfs", linux.NOSUID, "mode=755")
    stage = root + _STAGE
    for name in ("cache", "view", "masks", "real", "empty", "image"):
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
    for path in (*plan["devices"], "/sys") if plan["devices"] else ():  # Drivers' libraries look into /sys.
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
    os.chmod(path, 0o755)  # Some are the programs of Git's filters and hooks.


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
    mask = f"masks/{len(os.listdir('masks'))}"
    os.mkdir(mask)
    for path in hidden:
        if path.startswith(real + "/"):
            whiteout = mask + path.removeprefix(real)
            os.makedirs(os.path.dirname(whiteout), exist_ok=True)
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


def mount_private_parts(limits: dict[str, int], *, keep_writable: bool) -> int:
    """Mount what each sandbox has to itself. /proc is read-only, because root could tune the host through it.

    With `keep_writable`, returns a descriptor of a writable /proc that is mounted nowhere.
    """
    linux.mount("proc", "/proc", "proc", linux.NOSUID | linux.NODEV | linux.NOEXEC)
    if _OWN_PID_MAX:  # A hard stop for a fork bomb, between two checks of the number of processes.
        try:
            fd = os.open("/proc/sys/kernel/pid_max", os.O_WRONLY)
            os.write(fd, b"%d" % min(2 * limits["processes"] + 1000, 1 << 22))
            os.close(fd)
        except OSError:
            pass
    writable = linux.detached_copy("/proc") if keep_writable else -1
    linux.make_read_only("/proc")
    linux.mount("devpts", "/dev/pts", "devpts", linux.NOSUID | linux.NOEXEC, "newinstance,ptmxmode=666")
    linux.mount("tmpfs", "/dev/shm", "tmpfs", linux.NOSUID | linux.NODEV, f"size={limits['memory'] // 2}")
    return writable
