"""Signal handlers, and the signals that have not been delivered yet."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import struct

from shepherd.sandbox.checkpoint import abi
from shepherd.sandbox.checkpoint.abi import SYS
from shepherd.sandbox.checkpoint.tracee import PTRACE, Tracee

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shepherd.sandbox.checkpoint.tracee import Call

_CATCHABLE = [number for number in range(1, 65) if number not in (_signal.SIGKILL, _signal.SIGSTOP)]
DEFAULT_ACTION = bytes(32)
_SET_BYTES, _INFO_BYTES, _PEEKED_AT_ONCE = 8, 128, 8


def save_actions(leader: Tracee) -> list[str]:
    results = leader.run([(SYS.rt_sigaction, number, 0, DEFAULT_ACTION, _SET_BYTES) for number in _CATCHABLE])
    return [result.data.hex() if any(result.data) else "" for result in results]


def action_call(number: int, action: bytes) -> Call:
    return SYS.rt_sigaction, number, action, 0, _SET_BYTES


def action_calls(actions: list[str]) -> list[Call]:
    """The first drops the SIGCHLDs that came of rebuilding the tree."""
    return [
        action_call(_signal.SIGCHLD, DEFAULT_ACTION),
        *(
            action_call(number, bytes.fromhex(action) or DEFAULT_ACTION)
            for number, action in zip(_CATCHABLE, actions, strict=True)
        ),
    ]


def pending(thread: Tracee, *, shared: bool) -> list[str]:
    """The siginfo of each signal that waits for this thread, or with `shared` for any thread of its process."""
    found: list[str] = []
    space = abi.buffer(_INFO_BYTES * _PEEKED_AT_ONCE)
    while count := thread.ptrace(
        PTRACE.PEEKSIGINFO, struct.pack("QIi", len(found), shared, _PEEKED_AT_ONCE), space
    ):
        found += [space.raw[at : at + _INFO_BYTES].hex() for at in range(0, count * _INFO_BYTES, _INFO_BYTES)]
    return found


def queue_calls(infos: list[str], pid: int, tid: int | None = None) -> list[Call]:
    """Only its receiver may queue a signal with any siginfo."""
    target = (SYS.rt_sigqueueinfo, pid) if tid is None else (SYS.rt_tgsigqueueinfo, pid, tid)
    return [(*target, abi.number_in(info[:4]), info) for info in map(bytes.fromhex, infos)]
