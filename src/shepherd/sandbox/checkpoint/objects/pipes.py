"""Pipes and FIFOs, with what is in them."""

from __future__ import annotations

import fcntl
import os
import stat

from shepherd.sandbox.checkpoint import abi, paths
from shepherd.sandbox.checkpoint.abi import SYS
from shepherd.sandbox.checkpoint.objects.context import unread
from shepherd.sandbox.checkpoint.refusal import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shepherd.sandbox.checkpoint.objects.context import OpenFile, Restoring, Saving
    from shepherd.sandbox.checkpoint.records import Record

_F_SETPIPE_SZ, _F_GETPIPE_SZ = 1031, 1032
_SPLICE_F_NONBLOCK = 2


def save(file: OpenFile, saving: Saving) -> Record | None:
    if not stat.S_ISFIFO(file.status.st_mode) or file.flags & os.O_PATH:
        return None
    if file.flags & os.O_DIRECT:
        raise Refusal("it has a pipe in packet mode")
    is_named = file.link.startswith("/") and saving.paths.leads_to(file.link, file.status)
    is_output = file.link in saving.outputs and not (saving.command and file.link in saving.command.links)
    capacity = fcntl.fcntl(file.own, _F_GETPIPE_SZ)
    return {
        "pipe": file.link,
        "is_named": is_named,
        "is_output": is_output,
        "capacity": capacity,
        "owner": paths.owner_of(file.status),
        "content": "" if is_output else _peek(file.own, capacity).hex(),
    }


def _peek(fd: int, capacity: int) -> bytes:
    if not (count := unread(fd)):
        return b""
    source = paths.reopen(fd, os.O_RDONLY | os.O_NONBLOCK)
    reader, writer = os.pipe()
    try:
        fcntl.fcntl(writer, _F_SETPIPE_SZ, capacity)
        if abi.call(SYS.tee, source, writer, count, _SPLICE_F_NONBLOCK) != count:
            raise Refusal("one of its pipes could not be read")
        return os.read(reader, count)
    finally:
        for each in (source, reader, writer):
            os.close(each)


def _make(record: Record, restoring: Restoring) -> int:
    """Both ends in one descriptor, so that either can be opened without waiting."""
    if record["is_named"]:
        both = restoring.hold(restoring.paths.open(record["pipe"], os.O_RDWR | os.O_NONBLOCK))
        if not stat.S_ISFIFO(os.fstat(both).st_mode):
            raise Refusal(f"{record['pipe']} has changed since")
    else:
        reader, _ = map(restoring.hold, os.pipe())
        both = restoring.hold(paths.reopen(reader, os.O_RDWR | os.O_NONBLOCK))
        paths.set_owner(both, record["owner"])
    if fcntl.fcntl(both, _F_GETPIPE_SZ) != record["capacity"]:
        fcntl.fcntl(both, _F_SETPIPE_SZ, record["capacity"])
    content = bytes.fromhex(record["content"])
    if content and os.write(both, content) != len(content):
        raise Refusal("one of its pipes could not be filled again")
    if record["is_output"]:
        restoring.drained.append(paths.reopen(both, os.O_RDONLY))
    return both


def create(record: Record, restoring: Restoring) -> int:
    if record["pipe"] not in restoring.made:
        restoring.made[record["pipe"]] = _make(record, restoring)
    return paths.reopen(restoring.made[record["pipe"]], record["flags"] & os.O_ACCMODE | os.O_NONBLOCK)
