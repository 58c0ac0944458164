"""A thread's registers, and what the kernel keeps for each thread."""

from __future__ import annotations

import ctypes
import errno
import os
import struct

from shepherd.sandbox.checkpoint import abi, credentials, signals
from shepherd.sandbox.checkpoint.abi import CLONE, KCMP, PR, REG, SYS, words
from shepherd.sandbox.checkpoint.freezer import ERESTART_RESTARTBLOCK, ERESTARTNOHAND
from shepherd.sandbox.checkpoint.refusal import Refusal
from shepherd.sandbox.checkpoint.tracee import PTRACE, MayFail, Tracee

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shepherd.sandbox.checkpoint.records import Record
    from shepherd.sandbox.checkpoint.tracee import Call

SHARED = CLONE.VM | CLONE.FS | CLONE.FILES | CLONE.SIGHAND | CLONE.THREAD | CLONE.SYSVSEM
_USER_CS_64 = 0x33
_NT_X86_XSTATE, _XSTATE_BYTES = 0x202, 1 << 14
_RSEQ = struct.Struct("qII8x")
_RSEQ_BYTES, _RSEQ_CS_OFFSET, _RSEQ_UNREGISTER = 32, 8, 1
_SCHED_ATTR_BYTES = 48
_ALTERNATE_STACK = struct.Struct("qI4xq")
_SS_ONSTACK = 1
_QUERY_PERSONALITY = 0xFFFFFFFF
_SLEEP_ARGUMENTS = {SYS.nanosleep: (0, 1), SYS.clock_nanosleep: (2, 3)}
"""Which arguments point to the time to sleep, and to where the kernel puts the time that is left."""


def check(pid: int, thread: Tracee) -> None:
    if thread.registers[REG.CS] != _USER_CS_64:
        raise Refusal("it is a 32-bit program")
    if not all(abi.is_shared(kind, pid, thread.tid) for kind in (KCMP.FILES, KCMP.FS)):
        raise Refusal("one of its threads has a directory or descriptors of its own")


def _rseq(thread: Tracee) -> list[int]:
    return list(_RSEQ.unpack(thread.get(PTRACE.GET_RSEQ_CONFIGURATION, _RSEQ.size, _RSEQ.size)))


def unregister_rseq(thread: Tracee) -> list[Call]:
    address, size, signature = _rseq(thread)
    return [(SYS.rseq, address, size, _RSEQ_UNREGISTER, signature)] if address else []


def abort_critical_section(thread: Tracee) -> None:
    """Do what the kernel does to a restartable sequence that is interrupted. Injected calls would hide that from it."""
    address = _rseq(thread)[0]
    if address and (section := abi.number_in(thread.read(address + _RSEQ_CS_OFFSET, 8))):
        start, length, abort = struct.unpack("8x3q", thread.read(section, 32))
        if start <= thread.registers[REG.RIP] < start + length:
            thread.registers[REG.RIP] = abort
            thread.go_on_with(thread.registers)


def written_by_kernel(thread: Tracee) -> list[list[int]]:
    """The addresses that stopping and starting the thread write to, although it runs none of its own code."""
    found = []
    if address := _rseq(thread)[0]:
        found.append([address, address + _RSEQ_BYTES])
    registers = thread.registers
    if registers[REG.RAX] == -ERESTART_RESTARTBLOCK and registers[REG.ORIG_RAX] in _SLEEP_ARGUMENTS:
        _, left = _SLEEP_ARGUMENTS[registers[REG.ORIG_RAX]]
        if address := registers[REG.ARGUMENTS[left]]:
            found.append([address, address + 16])
    return found


def outside(thread: Tracee) -> Record:
    """What is read without the thread's help. Other processes can change some of it."""
    scheduling = abi.buffer(_SCHED_ATTR_BYTES)
    abi.call(SYS.sched_getattr, thread.tid, scheduling, _SCHED_ATTR_BYTES, 0)
    cpus = os.sched_getaffinity(thread.tid)
    return {
        "tid": thread.tid,
        "registers": list(thread.registers),
        "mask": thread.mask.hex(),
        "pending": signals.pending(thread, shared=False),
        "scheduling": scheduling.raw.hex(),
        "cpus": None if cpus == os.sched_getaffinity(0) else sorted(cpus),
    }


def _extended_state(thread: Tracee, request: int, state: bytes | int) -> bytes:
    space = abi.buffer(state)
    thread.ptrace(request, _NT_X86_XSTATE, vector := abi.buffer(words(ctypes.addressof(space), len(space))))
    return space.raw[: abi.number_in(vector.raw[8:])]


def save(thread: Tracee, status: dict[str, str], name: str) -> Record:
    head, size = abi.buffer(8), abi.buffer(8)
    abi.call(SYS.get_robust_list, thread.tid, head, size)
    tid_address, stack, death_signal, securebits, slack, personality = thread.run(
        [
            (SYS.prctl, PR.GET_TID_ADDRESS, bytes(8)),
            (SYS.sigaltstack, 0, bytes(_ALTERNATE_STACK.size)),
            (SYS.prctl, PR.GET_PDEATHSIG, bytes(4)),
            (SYS.prctl, PR.GET_SECUREBITS),
            (SYS.prctl, PR.GET_TIMERSLACK),
            (SYS.personality, _QUERY_PERSONALITY),
        ]
    )
    return {
        **outside(thread),
        "name": name,
        "extended_state": _extended_state(thread, PTRACE.GETREGSET, _XSTATE_BYTES).hex(),
        "rseq": _rseq(thread),
        "robust_list": [abi.number_in(head.raw), abi.number_in(size.raw)],
        "tid_address": abi.number_in(tid_address.data),
        "alternate_stack": list(_ALTERNATE_STACK.unpack(stack.data)),
        "death_signal": abi.number_in(death_signal.data),
        "securebits": int(securebits),
        "timer_slack": int(slack),
        "personality": int(personality),
        "credentials": credentials.of(status),
    }


def restore_calls(pid: int, saved: Record, helper: credentials.Helper) -> list[Call]:
    """For the new thread to make. They end its privileges."""
    stack, flags, size = saved["alternate_stack"]
    calls: list[Call] = [
        (SYS.set_tid_address, saved["tid_address"]),
        (SYS.set_robust_list, *saved["robust_list"]),
        (SYS.sigaltstack, _ALTERNATE_STACK.pack(stack, flags & ~_SS_ONSTACK, size), 0),
        (SYS.prctl, PR.SET_NAME, os.fsencode(saved["name"])),
        (SYS.prctl, PR.SET_TIMERSLACK, saved["timer_slack"]),
        (SYS.personality, saved["personality"]),
        # It cannot get a higher priority than this sandbox has.
        MayFail((SYS.sched_setattr, 0, bytes.fromhex(saved["scheduling"]), 0)),
    ]
    address, size, signature = saved["rseq"]
    if address:
        calls.append((SYS.rseq, address, size, 0, signature))
    calls += helper.calls(saved["credentials"], saved["securebits"])
    calls.append((SYS.prctl, PR.SET_PDEATHSIG, saved["death_signal"]))  # A change of user clears this.
    return calls + signals.queue_calls(saved["pending"], pid, saved["tid"])


def restore_registers(thread: Tracee, saved: Record) -> None:
    """The last step, after every injected call."""
    registers = list(saved["registers"])
    number = registers[REG.ORIG_RAX]
    if number >= 0 and registers[REG.RAX] == -ERESTART_RESTARTBLOCK:
        # The new thread has no call to go on with, so it makes the call again, with the time left if that is known.
        registers[REG.RAX] = -errno.EINTR if number == SYS.restart_syscall else -ERESTARTNOHAND
        if number in _SLEEP_ARGUMENTS:
            whole, left = (REG.ARGUMENTS[index] for index in _SLEEP_ARGUMENTS[number])
            registers[whole] = registers[left] or registers[whole]
    if saved["cpus"] and (cpus := os.sched_getaffinity(0).intersection(saved["cpus"])):
        os.sched_setaffinity(thread.tid, cpus)
    _extended_state(thread, PTRACE.SETREGSET, bytes.fromhex(saved["extended_state"]))
    thread.mask = bytes.fromhex(saved["mask"])
    thread.go_on_with(registers)
