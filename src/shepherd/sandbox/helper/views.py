"""A branch's files as one sandbox sees them: a writable overlay, shown in the shared root or in place of it."""

from __future__ import annotations

import errno
import os
import stat

from shepherd.sandbox.helper import linux
from shepherd.sandbox.helper.editing import remove

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shepherd.sandbox.helper.messages import ZygotePlan


class View:
    """Binds the overlay's top-level directories to their places. Paths are relative to the stage of `rootfs`."""

    _FLAGS = linux.NOSUID | linux.NODEV

    def __init__(self, plan: ZygotePlan, name: str) -> None:
        self._binds: list[tuple[str, str, bool]] = plan["binds"]
        self._real: str = plan["real"]
        self._skeleton = f"{plan['scratch']}/skeleton"
        self.upper = f"cache/{plan['scratch']}/{name}"
        self._work = f"{self.upper}.work"
        self._is_prepared = False
        self.device: int | None = None
        """The overlay's device number, while it is mounted."""

    def prepare(self) -> None:
        """Do what can be done for the next mount before its layers are known."""
        self.clear()
        os.mkdir(self.upper)
        os.mkdir(self._work)
        self._is_prepared = True

    def mount(self, layers: list[str], project: str, excluded_paths: list[str]) -> None:
        """Show these layers, topmost first, under an empty upper directory."""
        if not self._is_prepared:
            self.prepare()
        self._is_prepared = False
        lower = ":".join(f"cache/{layer}" for layer in (*layers, self._skeleton))
        options = f"lowerdir={lower},upperdir={self.upper},workdir={self._work},userxattr,volatile"
        linux.mount("overlay", "view", "overlay", self._FLAGS, options)
        self.device = os.stat("view").st_dev
        self._show()
        for path in excluded_paths if self._real else ():
            _show_real(f"real/{path}", os.path.join(project, path))

    def _show(self) -> None:
        for source, target, outermost in self._binds:
            if not outermost:
                _make_place(target)
            linux.bind(source, target)

    def _hide(self) -> None:
        for _, target, outermost in self._binds:
            if outermost:
                linux.detach(target)

    def locate(self, path: str) -> tuple[bytes, ...]:
        """Where a file of the sandbox lies in the overlay. Empty if it does not."""
        for source, target, _ in reversed(self._binds):
            if path.startswith(target + "/"):
                top, *parts = os.fsencode(source + path[len(target) :]).split(b"/")
                return tuple(parts) if top == b"view" else ()
        return ()

    def unmount(self) -> None:
        """Leave the upper directory behind, to become a layer."""
        if self.device is not None:
            self.device = None
            self._hide()
            linux.detach("view")
        remove(self._work)

    def clear(self) -> None:
        self.unmount()
        remove(self.upper)


class ImageView(View):
    """Makes the overlay's root the root of this process, and so of its commands, which may not change it."""

    _FLAGS = linux.NODEV

    def __init__(self, plan: ZygotePlan, name: str) -> None:
        super().__init__(plan, name)
        self._resolver: str = plan["resolver"]
        self._stage, self._outside = os.open(".", os.O_PATH), os.open("/", os.O_PATH)
        linux.set_hostname(b"localhost")

    def _show(self) -> None:
        linux.mount("view/root", "image", flags=linux.BIND)
        for name in ("dev", "proc", "sys"):
            if not _is(stat.S_IFDIR, f"image/{name}"):
                raise OSError(errno.ENOTDIR, "it is no directory in this commit", f"mount /{name}")
            linux.bind(f"/{name}", f"image/{name}")
        if self._resolver and _is(stat.S_IFDIR, "image/etc") and _is(stat.S_IFREG, "image/etc/resolv.conf"):
            linux.bind(self._resolver, "image/etc/resolv.conf")
        os.chroot("image")

    def locate(self, path: str) -> tuple[bytes, ...]:
        return tuple(os.fsencode(f"root{path}").split(b"/")) if path.startswith("/") else ()

    def _hide(self) -> None:
        os.fchdir(self._outside)
        os.chroot(".")
        os.fchdir(self._stage)
        linux.detach("image")


def _is(kind: int, path: str) -> bool:
    return os.path.lexists(path) and stat.S_IFMT(os.lstat(path).st_mode) == kind


def _show_real(source: str, target: str) -> None:
    """Mount a real path over its empty placeholder, if the branch still has that.

    A directory is mounted through an overlay, so that the sockets in it cannot be connected to.
    """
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
