"""Interval timers, POSIX timers, and the monotonic clocks, which stand still between a checkpoint and its restore."""

from __future__ import annotations

import os
import re
import struct
import time

from shepherd.sandbox.checkpoint import procfs
from shepherd.sandbox.checkpoint.abi import CLONE, SYS
from shepherd.sandbox.checkpoint.refusal import Refusal
from shepherd.sandbox.helper import linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shepherd.sandbox.checkpoint.records import Record
    from shepherd.sandbox.checkpoint.tracee import Call, Tracee

_CLOCKS = (time.CLOCK_MONOTONIC, time.CLOCK_BOOTTIME)
_INTERVAL_TIMERS = range(3)
_SETTING = bytes(32)
_TIMER = re.compile(r"ID: (\d+)\nsignal: (\d+)/(\w+)\nnotify: (\w+)/(\w+)\.(\d+)\nClockID: (-?\d+)")
_SIGEVENT = struct.Struct("Qiii44x")
_SIGEV = {"signal": 0, "none": 1, "thread": 2}
_SIGEV_THREAD_ID, _PER_THREAD_CLOCK = 4, 4
_MOST_TIMER_IDS = 20_000


def read_clocks() -> list[int]:
    return [time.clock_gettime_ns(clock) for clock in _CLOCKS]


def hold_clocks(saved: list[int], writable_proc: int) -> None:
    """Move this process, and so the whole sandbox, into a time namespace whose clocks go on from `saved`."""
    linux.unshare(CLONE.NEWTIME, "time namespace")
    inherited = [line.split() for line in procfs.read("self/timens_offsets").splitlines()]
    lines = ""
    for clock, then, (_, seconds, nanoseconds) in zip(_CLOCKS, saved, inherited, strict=True):
        offset = int(seconds) * 10**9 + int(nanoseconds) + then - time.clock_gettime_ns(clock)
        lines += f"{clock} {offset // 10**9} {offset % 10**9}\n"
    offsets = os.open("self/timens_offsets", os.O_WRONLY, dir_fd=writable_proc)
    namespace = os.open("/proc/self/ns/time_for_children", os.O_RDONLY)
    try:
        os.write(offsets, lines.encode())
        linux.setns(namespace)
    finally:
        os.close(offsets)
        os.close(namespace)


def save(leader: Tracee, thread_count: int) -> Record:
    posix: list[tuple[int, int, str]] = []
    for id, number, value, kind, receiver, tid, clock in _TIMER.findall(procfs.read(f"{leader.tid}/timers")):
        if int(clock) < 0 and int(clock) & _PER_THREAD_CLOCK and thread_count > 1:
            raise Refusal("it has a timer on a thread's CPU time")
        if int(id) > _MOST_TIMER_IDS:
            raise Refusal(f"it has made over {_MOST_TIMER_IDS:,} timers")
        notify = _SIGEV[kind] | (_SIGEV_THREAD_ID if receiver == "tid" else 0)
        posix.append(
            (int(id), int(clock), _SIGEVENT.pack(int(value, 16), int(number), notify, int(tid)).hex())
        )
    calls: list[Call] = [(SYS.getitimer, which, _SETTING) for which in _INTERVAL_TIMERS]
    calls += [(SYS.timer_gettime, id, _SETTING) for id, _, _ in posix]
    settings = [result.data.hex() for result in leader.run(calls)]
    return {
        "interval": settings[: len(_INTERVAL_TIMERS)],
        "posix": [
            [*timer, setting] for timer, setting in zip(posix, settings[len(_INTERVAL_TIMERS) :], strict=True)
        ],
    }


def restore_calls(saved: Record) -> list[Call]:
    """A new process numbers its timers from 0, so those in between are made and deleted."""
    calls: list[Call] = [
        (SYS.setitimer, which, bytes.fromhex(setting), 0) for which, setting in enumerate(saved["interval"])
    ]
    timers = {id: rest for id, *rest in saved["posix"]}
    for id in range(max(timers, default=-1) + 1):
        if id in timers:
            clock, event, setting = timers[id]
            calls.append((SYS.timer_create, clock, bytes.fromhex(event), bytes(4)))
            calls.append((SYS.timer_settime, id, 0, bytes.fromhex(setting), 0))
        else:
            calls += [(SYS.timer_create, time.CLOCK_MONOTONIC, 0, bytes(4)), (SYS.timer_delete, id)]
    return calls
