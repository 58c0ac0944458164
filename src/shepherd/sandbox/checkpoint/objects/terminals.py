"""Pseudo-terminals. What waits in one cannot be peeked at, so it is read and then written back."""

from __future__ import annotations

import fcntl
import os
import select
import stat
import struct
import termios
import time

from shepherd.sandbox.checkpoint import abi, paths
from shepherd.sandbox.checkpoint.abi import SYS
from shepherd.sandbox.checkpoint.objects.context import unread
from shepherd.sandbox.checkpoint.refusal import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shepherd.sandbox.checkpoint.objects.context import OpenFile, Restoring, Saving
    from shepherd.sandbox.checkpoint.records import Member, Record
    from shepherd.sandbox.checkpoint.tracee import Call

_MASTER, _SLAVE_MAJOR = os.makedev(5, 2), 136
_TIOCGPTN, _TIOCSPTLCK, _TIOCGPKT, _TIOCGPTPEER = 0x80045430, 0x40045431, 0x80045438, 0x5441
_MODES = struct.Struct("4I")
"""The start of a termios: its input, output, control and local modes."""
_TERMIOS_BYTES = 36
_SETTLE_SECONDS = 0.002
"""The kernel passes what is written to a terminal on to its other side in the background."""


def _settings(fd: int) -> bytes:
    return fcntl.ioctl(fd, termios.TCGETS, bytes(_TERMIOS_BYTES))


def _set_raw(fd: int, settings: bytes, *, by_lines: bool) -> None:
    _, _, control, local = _MODES.unpack_from(settings)
    modes = _MODES.pack(0, 0, control, local & termios.ICANON if by_lines else 0)
    fcntl.ioctl(fd, termios.TCSETS, modes + settings[_MODES.size :])


def _slave_of(master: int, flags: int = os.O_RDWR | os.O_NONBLOCK) -> int:
    return abi.call(SYS.ioctl, master, _TIOCGPTPEER, flags | os.O_NOCTTY | os.O_CLOEXEC)


def _take(fd: int) -> bytes:
    waiting, taken = select.poll(), b""
    waiting.register(fd, select.POLLIN)
    while waiting.poll(0) and (count := unread(fd)):  # Polling waits for what is on its way.
        taken += os.read(fd, count)
    return taken


def _put_back(master: int, slave: int, settings: bytes, typed: bytes, shown: bytes) -> None:
    """With no echo and no translation, since both have happened already."""
    try:
        if typed or shown:
            _set_raw(master, settings, by_lines=True)
            for fd, data in ((master, typed), (slave, shown)):
                while data:
                    if not select.select([], [fd], [], 1)[1]:
                        raise Refusal("its terminal could not be filled again")
                    data = data[os.write(fd, data[:256]) :]
            time.sleep(_SETTLE_SECONDS)
    finally:
        fcntl.ioctl(master, termios.TCSETS, settings)


def _waiting(master: int, settings: bytes, is_packets: bool) -> tuple[bytes, bytes]:
    """What has been typed and not read, and what has been printed and not read."""
    slave = _slave_of(master)
    try:
        fcntl.ioctl(master, termios.TIOCPKT, struct.pack("i", 0))
        _set_raw(master, settings, by_lines=False)  # Else a line that is not finished would be missed.
        typed, shown = _take(slave), _take(master)
        _put_back(master, slave, settings, typed, shown)
        return typed, shown
    finally:
        fcntl.ioctl(master, termios.TIOCPKT, struct.pack("i", is_packets))
        os.close(slave)


def save(file: OpenFile, saving: Saving) -> Record | None:
    device = file.status.st_rdev
    is_master = device == _MASTER
    is_terminal = stat.S_ISCHR(file.status.st_mode) and (is_master or os.major(device) == _SLAVE_MAJOR)
    if not is_terminal or file.flags & os.O_PATH:
        return None
    if file.link.endswith(paths.DELETED):
        return {"is_master": False, "number": None}
    number = unread(file.own, _TIOCGPTN) if is_master else os.minor(device)
    settings = _settings(file.own)
    record: Record = {
        "is_master": is_master,
        "number": number,
        "settings": settings.hex(),
        "size": fcntl.ioctl(file.own, termios.TIOCGWINSZ, bytes(8)).hex(),
        "owner": paths.owner_of(os.stat(f"/dev/pts/{number}")),
        "is_packets": is_master and bool(unread(file.own, _TIOCGPKT)),
        "typed": "",
        "shown": "",
    }
    has_slave = any(f"/dev/pts/{number}" in links.values() for links in saving.links.values())
    if is_master and (has_slave or unread(file.own)):
        record["typed"], record["shown"] = map(bytes.hex, _waiting(file.own, settings, record["is_packets"]))
    return record


def rank(record: Record) -> int:
    return 2 if record["number"] is None else 0 if record["is_master"] else 1


def _new_master() -> int:
    master = os.open("/dev/pts/ptmx", os.O_RDWR | os.O_NOCTTY)
    fcntl.ioctl(master, _TIOCSPTLCK, bytes(4))
    return master


def _master(record: Record, restoring: Restoring) -> int:
    """The kernel gives out the lowest free number, so terminals are made until this one's comes."""
    made, number = restoring.made, record["number"]
    while ("terminal", number) not in made:
        master = restoring.hold(_new_master())
        if (found := unread(master, _TIOCGPTN)) > number:
            raise Refusal(f"/dev/pts/{number} is in use")
        made["terminal", found] = master
    master = made["terminal", number]
    if ("slave", number) not in made:
        made["slave", number] = slave = restoring.hold(_slave_of(master))
        paths.set_owner(slave, record["owner"])
        fcntl.ioctl(master, termios.TIOCSWINSZ, bytes.fromhex(record["size"]))
        _put_back(master, slave, *(bytes.fromhex(record[name]) for name in ("settings", "typed", "shown")))
        fcntl.ioctl(master, termios.TIOCPKT, struct.pack("i", record["is_packets"]))
        if not record["is_master"]:  # It was the terminal of an earlier command.
            restoring.drained.append(os.dup(master))
    return master


def create(record: Record, restoring: Restoring) -> int:
    access = record["flags"] & os.O_ACCMODE
    if record["number"] is None:  # Its master has been closed.
        return _slave_of(restoring.hold(_new_master()), access)
    master = _master(record, restoring)
    return os.dup(master) if record["is_master"] else _slave_of(master, access)


def _controlling(leader: Member, restoring: Restoring) -> int | None:
    device = leader["terminal"]
    return restoring.made.get(("slave", os.minor(device))) if device else None


def take_calls(restoring: Restoring, leader: Member) -> list[Call]:
    """For a new session's leader, before it has children."""
    slave = _controlling(leader, restoring)
    return [] if slave is None else [(SYS.ioctl, slave, termios.TIOCSCTTY, 0)]


def foreground_calls(restoring: Restoring, leader: Member, groups: set[int]) -> list[Call]:
    """For a session's leader, once the groups exist."""
    slave = _controlling(leader, restoring)
    if slave is None or leader["foreground"] not in groups:
        return []
    return [(SYS.ioctl, slave, termios.TIOCSPGRP, struct.pack("i", leader["foreground"]))]
