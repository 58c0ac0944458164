"""Files, directories and devices. They are opened again by path, and those that have none from a blob."""

from __future__ import annotations

import os
import stat

from shepherd.sandbox.checkpoint import paths, sqlite
from shepherd.sandbox.checkpoint.blobs import SHARED_DIRECTORY
from shepherd.sandbox.checkpoint.refusal import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shepherd.sandbox.checkpoint.objects.context import OpenFile, Restoring, Saving
    from shepherd.sandbox.checkpoint.records import Record

_STATELESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_SYNC | os.O_DIRECT | os.O_PATH


def save(file: OpenFile, saving: Saving) -> Record | None:
    path, mode = file.link, file.status.st_mode
    if not path.startswith("/"):
        return None
    record: Record = {"position": int(file.fields["pos"])}
    if path.startswith("/proc/") or path == "/dev/tty":
        # What these lead to depends on who opens them, so the process itself does.
        return {**record, "own_path": path}
    is_reachable = path in _STATELESS_DEVICES or saving.paths.leads_to(path, file.status)
    if stat.S_ISREG(mode) and (not is_reachable or path.startswith(f"{SHARED_DIRECTORY}/")):
        name = os.path.basename(path).removeprefix("memfd:").removesuffix(paths.DELETED)
        return {**record, "blob": saving.blobs.add_file(file.own, {"name": name})}
    if not is_reachable:
        raise Refusal(f"it has {path} open")
    if (
        (stat.S_ISCHR(mode) or stat.S_ISBLK(mode))
        and path not in _STATELESS_DEVICES
        and not file.flags & os.O_PATH
    ):
        raise Refusal(f"it has the device {path} open")
    if stat.S_ISDIR(mode) and record["position"]:
        record["entries_read"] = True
    identity = sqlite.identity(file.own, file.status, file.flags)
    return {**record, "path": path, "stamp": paths.stamp(file.status), "sqlite": identity}


def rank(record: Record) -> int:
    """Writers come first, so that readers get the copy in the upper layer too."""
    return int(record["flags"] & os.O_ACCMODE == os.O_RDONLY)


def open_flags(record: Record) -> int:
    flags: int = record["flags"] & _KEPT_FLAGS
    return os.O_PATH if flags & os.O_PATH else flags | os.O_NOCTTY


def create(record: Record, restoring: Restoring) -> int:
    flags = open_flags(record)
    if "blob" in record:
        fd = paths.reopen(restoring.blobs.fd(record["blob"]), flags)
    else:
        restoring.paths.check(record["path"], record["stamp"])
        if record["sqlite"]:
            restoring.paths.copy_up(record["path"])
        if record.get("entries_read"):
            restoring.losses.append(
                f"it was reading the directory {record['path']}, whose order may differ now"
            )
        fd = restoring.paths.open(record["path"], flags | os.O_NOFOLLOW)
    if record["position"]:
        os.lseek(fd, record["position"], os.SEEK_SET)
    return fd
