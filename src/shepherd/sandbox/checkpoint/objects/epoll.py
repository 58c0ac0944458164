"""epoll instances. Each entry is known by an open file and by the number that it had when it was added."""

from __future__ import annotations

import os
import re
import struct

from shepherd.sandbox.checkpoint import abi
from shepherd.sandbox.checkpoint.abi import KCMP, SYS
from shepherd.sandbox.checkpoint.refusal import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shepherd.sandbox.checkpoint.objects.context import OpenFile, Restoring, Saving
    from shepherd.sandbox.checkpoint.records import Record
    from shepherd.sandbox.checkpoint.tracee import Call

_ENTRY = re.compile(r"^tfd: *(\d+) events: *(\w+) data: *(\w+)", re.MULTILINE)
_ADD = 1


def save(file: OpenFile, saving: Saving) -> Record | None:
    if file.link != "anon_inode:[eventpoll]":
        return None
    return {
        "entries": [
            [int(fd), int(events, 16), int(data, 16)] for fd, events, data in _ENTRY.findall(file.info)
        ]
    }


def resolve(
    record: Record, owner: tuple[int, int], holders: list[tuple[int, int]], own: dict[int, int]
) -> None:
    """Add the index of its file to each entry.

    `holders` has a process and a descriptor for each file, and `own` the file behind each of the owner's descriptors.
    """
    pid, epoll = owner
    repeats: dict[int, int] = {}
    for entry in record["entries"]:
        fd = entry[0]
        repeats[fd] = repeats.get(fd, -1) + 1
        slot = struct.pack("3I", epoll, fd, repeats[fd])
        for index in (*([own[fd]] if fd in own else []), *range(len(holders))):
            if abi.is_shared(KCMP.EPOLL_TFD, holders[index][0], pid, holders[index][1], slot):
                entry.append(index)
                break
        else:
            raise Refusal("it waits for a file that it no longer has open")


def create(record: Record, restoring: Restoring) -> int:
    return abi.call(SYS.epoll_create1, os.O_CLOEXEC)


def add_calls(record: Record, epoll: int, sources: dict[int, int]) -> list[Call]:
    """For the owner, while its low descriptors are free. `sources` has a high one for each file."""
    calls: list[Call] = []
    for fd, events, data, index in record["entries"]:
        if index not in sources:
            raise Refusal("it waits for a file that cannot be opened again")
        calls.append((SYS.dup3, sources[index], fd, 0))
        calls += [(SYS.epoll_ctl, epoll, _ADD, fd, struct.pack("=IQ", events, data)), (SYS.close, fd)]
    return calls
