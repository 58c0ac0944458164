"""Descriptors that only announce something: eventfd, timerfd, signalfd and pidfd."""

from __future__ import annotations

import fcntl
import os
import re

from shepherd.sandbox.checkpoint import abi
from shepherd.sandbox.checkpoint.abi import SYS, words

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shepherd.sandbox.checkpoint.objects.context import OpenFile, Restoring, Saving
    from shepherd.sandbox.checkpoint.records import Record

_TFD_IOC_SET_TICKS = 0x40085400
_PIDFD_THREAD = os.O_EXCL


def save(file: OpenFile, saving: Saving) -> Record | None:
    fields = file.fields
    if "eventfd-count" in fields:
        return {"count": int(fields["eventfd-count"], 16), "is_semaphore": int(fields["eventfd-semaphore"])}
    if "clockid" in fields:
        interval, left = (
            [*map(int, re.findall(r"\d+", fields[name]))] for name in ("it_interval", "it_value")
        )
        return {
            "clock": int(fields["clockid"]),
            "ticks": int(fields["ticks"]),
            "interval": interval,
            "time_left": left,
        }
    if "sigmask" in fields:
        return {"signals": fields["sigmask"]}
    if "Pid" in fields:
        return {"pid": int(fields["Pid"])}
    return None


def needs_processes(record: Record) -> bool:
    return "pid" in record


def create(record: Record, restoring: Restoring) -> int:
    if "count" in record:
        fd = abi.call(SYS.eventfd2, 0, record["is_semaphore"] | os.O_CLOEXEC)
        os.write(fd, record["count"].to_bytes(8, "little"))
    elif "clock" in record:
        fd = abi.call(SYS.timerfd_create, record["clock"], os.O_CLOEXEC)
        # A periodic timer that has fired shows no time left until it is read.
        left = record["time_left"] if any(record["time_left"]) or not record["ticks"] else record["interval"]
        abi.call(SYS.timerfd_settime, fd, 0, words(*record["interval"], *left))
        if record["ticks"]:
            fcntl.ioctl(fd, _TFD_IOC_SET_TICKS, words(record["ticks"]))
    elif "signals" in record:
        fd = abi.call(SYS.signalfd4, -1, bytes.fromhex(record["signals"])[::-1], 8, os.O_CLOEXEC)
    elif record["pid"] > 0 and os.path.exists(f"/proc/{record['pid']}"):
        fd = abi.call(SYS.pidfd_open, record["pid"], record["flags"] & _PIDFD_THREAD)
    else:  # Its process has ended.
        if (pid := os.fork()) == 0:
            os._exit(0)
        fd = abi.call(SYS.pidfd_open, pid, 0)
        os.waitpid(pid, 0)
    return fd
