"""A thread that ptrace holds, and making it run system calls for us.

Each stop of a tracee costs two context switches. So calls are written as a table into scratch memory in the process,
where a loop of machine code runs them all.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import ctypes
import errno
import os
import struct

from shepherd.sandbox.checkpoint import abi
from shepherd.sandbox.checkpoint.abi import CLONE, MAP, PAGE, PROT, REG, SYS, words
from shepherd.sandbox.checkpoint.refusal import Refusal
from shepherd.sandbox.helper import linux, seccomp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    Call = tuple[int | bytes | Callable[[int], bytes], ...]
    """A number and its arguments. Bytes are passed by address, and a function makes bytes given their address."""


class PTRACE:
    POKETEXT, CONT, GETREGS, SETREGS, DETACH, SYSCALL = 4, 7, 12, 13, 17, 24
    GETREGSET, SETREGSET, SEIZE, INTERRUPT, PEEKSIGINFO = 0x4204, 0x4205, 0x4206, 0x4207, 0x4209
    GETSIGMASK, SETSIGMASK, GET_RSEQ_CONFIGURATION = 0x420A, 0x420B, 0x420F
    O_TRACESYSGOOD, O_TRACESECCOMP = 0x1, 0x80
    EVENT_SECCOMP, EVENT_STOP = 7, 128


LOOP = bytes.fromhex(
    "488b03"  # next: mov rax, [rbx]       A row is a number, six arguments, and the highest result to accept.
    "488b7b08 488b7310 488b5318"  # mov rdi, rsi, rdx, [rbx + 8], ...
    "4c8b5320 4c8b4328 4c8b4b30"  # mov r10, r8, r9, [rbx + 32], ...
    "0f05"  # syscall
    "483b4338"  # cmp rax, [rbx + 56]
    "48894338"  # mov [rbx + 56], rax      The result takes the place of its limit.
    "488d5b40"  # lea rbx, [rbx + 64]
    "76d5"  # jbe next
    f"b8{SYS.tuxcall:02x}000000 0f05"  # mov eax, tuxcall; syscall      Stop early, after a failure.
)
SYSCALL_INSTRUCTION = b"\x0f\x05"
_ROW_WORDS = 8
_ANY_SUCCESS, _ANY_RESULT = -4096, -1
_REGISTERS = struct.Struct("27q")
_SYSCALL_STOP = _signal.SIGTRAP | 0x80
_ALL_SIGNALS = words(-1)
_CLONE_ARGS_SIZE = 88


def stop_at_marker() -> None:
    """Have `tuxcall` stop a traced thread. A breakpoint would disturb how the program handles SIGTRAP."""
    seccomp.add_filter(
        [
            seccomp.load(seccomp.ARCHITECTURE),
            seccomp.jump_unless_equal(linux.CALLS["audit_arch"], "allow"),
            seccomp.load(seccomp.CALL_NUMBER),
            seccomp.jump_unless_equal(SYS.tuxcall, "allow"),
            seccomp.finish(seccomp.TRACE),
            "allow",
            seccomp.finish(seccomp.ALLOW),
        ]
    )


class MayFail(tuple):  # type: ignore[type-arg]
    """A call whose failure does not end its table. Its result is then the negated errno."""

    __slots__ = ()


class Result(int):
    data = b""
    """The call's last argument in bytes, as the call left it."""


def clone_call(flags: int, pid: int, exit_signal: int = 0) -> Call:
    """A call of clone3 that makes a process or thread with this id, which needs privileges, or with 0 any."""

    def arguments(address: int) -> bytes:
        chosen = (address + _CLONE_ARGS_SIZE, 1) if pid else (0, 0)
        return words(flags, 0, 0, 0, exit_signal, 0, 0, 0, *chosen, 0, pid)

    return SYS.clone3, arguments, _CLONE_ARGS_SIZE


class Tracee:
    def __init__(self, tid: int, scratch: tuple[int, int] = (0, 0)) -> None:
        self.tid = tid
        self.scratch = scratch
        """The start and end of the scratch memory, whose first page holds `LOOP`."""
        self.registers: list[int] = []
        self.mask = b""
        """The registers and blocked signals with which it goes on."""
        self.is_stopped = False
        """Whether job control has stopped it too."""
        self._is_altered = False
        self._owes_stop = False

    def ptrace(self, request: int, address: object = 0, data: object = 0) -> int:
        return abi.call(SYS.ptrace, request, self.tid, address, data)

    def get(self, request: int, size: int, address: int = 0) -> bytes:
        self.ptrace(request, address, found := abi.buffer(size))
        return found.raw

    def seize(self) -> None:
        """The caller then waits for the stop, and calls `stopped`."""
        self.ptrace(PTRACE.SEIZE, 0, PTRACE.O_TRACESYSGOOD | PTRACE.O_TRACESECCOMP)
        self.ptrace(PTRACE.INTERRUPT)

    def stopped(self, status: int) -> bool:
        """Take in a stop after `seize`. False if a signal came first: it is delivered, and another stop follows."""
        if status >> 16 != PTRACE.EVENT_STOP:
            self.ptrace(PTRACE.INTERRUPT)
            self.ptrace(PTRACE.CONT, 0, 0 if status >> 16 else os.WSTOPSIG(status))
            return False
        self.is_stopped = os.WSTOPSIG(status) != _signal.SIGTRAP
        self.registers = self._current()
        self.mask = self.get(PTRACE.GETSIGMASK, 8, 8)
        return True

    def wait(self) -> None:
        """For the first stop of a thread that we have made ourselves."""
        while not self.stopped(self._next_stop()):
            pass

    def release(self) -> None:
        """On detaching, the kernel restarts an interrupted call or runs a handler, as after any stop."""
        if self._is_altered:
            self.ptrace(PTRACE.SETREGS, 0, _REGISTERS.pack(*self.registers))
            self.ptrace(PTRACE.SETSIGMASK, 8, self.mask)
        if self._owes_stop:
            os.kill(self.tid, _signal.SIGSTOP)
        self.ptrace(PTRACE.DETACH)

    def go_on_with(self, registers: list[int]) -> None:
        self.registers, self._is_altered = registers, True

    def _current(self) -> list[int]:
        return list(_REGISTERS.unpack(self.get(PTRACE.GETREGS, _REGISTERS.size)))

    def _next_stop(self) -> int:
        status = os.waitpid(self.tid, abi.WAIT_ALL)[1]
        if not os.WIFSTOPPED(status):
            raise ProcessLookupError(errno.ESRCH, "it has ended", f"tracing {self.tid}")
        return status

    def jump(self, address: int, changes: dict[int, int]) -> None:
        """Have it go on at this address, with these registers changed and every signal blocked."""
        registers = list(self.registers)
        for index, value in {REG.RIP: address, REG.ORIG_RAX: -1, REG.RAX: 0, **changes}.items():
            registers[index] = value
        self._is_altered = True
        self.ptrace(PTRACE.SETSIGMASK, 8, _ALL_SIGNALS)
        self.ptrace(PTRACE.SETREGS, 0, _REGISTERS.pack(*registers))

    def _run_until(self, request: int, stop: int) -> None:
        while True:
            self.ptrace(request)
            status = self._next_stop()
            if status >> 8 == stop:
                return
            if status >> 8 == _signal.SIGSTOP:
                self._owes_stop = True
            elif status >> 16 != PTRACE.EVENT_STOP:
                raise Refusal(f"it got signal {os.WSTOPSIG(status)} while it was being traced")

    def call_at(self, instruction: int, number: int, *arguments: int) -> int:
        """One call, made by the syscall instruction at that address. It needs no scratch memory."""
        self.jump(instruction, {REG.RAX: number, **dict(zip(REG.ARGUMENTS, arguments, strict=False))})
        self._run_until(PTRACE.SYSCALL, _SYSCALL_STOP)
        self._run_until(PTRACE.SYSCALL, _SYSCALL_STOP)
        result = self._current()[REG.RAX]
        if _ANY_SUCCESS < result < 0:
            raise abi.failure(number, -result)
        return result

    def map_scratch(self, instruction: int, size: int) -> None:
        """The code gets a page of its own, since a process may forbid memory that is writable and executable."""
        start = self.call_at(instruction, SYS.mmap, 0, size, PROT.READ_WRITE, MAP.FRESH, -1, 0)
        self.scratch = start, start + size
        self.call_at(instruction, SYS.mmap, start, PAGE, PROT.READ | PROT.EXEC, MAP.FRESH | MAP.FIXED, -1, 0)
        for offset in range(0, len(LOOP), 8):
            self.ptrace(PTRACE.POKETEXT, start + offset, int.from_bytes(LOOP[offset : offset + 8], "little"))

    def unmap_scratch(self, instruction: int) -> None:
        start, end = self.scratch
        if end:
            self.call_at(instruction, SYS.munmap, start, end - start)

    def copy(self, number: int, address: int, local: ctypes.Array[ctypes.c_char]) -> None:
        """Read or write its memory, by `process_vm_readv` or `process_vm_writev`."""
        here, there = words(ctypes.addressof(local), len(local)), words(address, len(local))
        if abi.call(number, self.tid, here, 1, there, 1, 0) != len(local):
            raise abi.failure(number, errno.EFAULT)

    def read(self, address: int, size: int) -> bytes:
        self.copy(SYS.process_vm_readv, address, found := abi.buffer(size))
        return found.raw

    def run(self, calls: Sequence[Call]) -> list[Result]:
        """Make the calls in order. The first to fail ends the table, and is raised."""
        code, end = self.scratch
        table = code + PAGE
        rows: list[int] = []
        data, outputs = bytearray(), {}
        data_offset = 8 * _ROW_WORDS * (len(calls) + 1)
        for index, call in enumerate([*calls, (SYS.tuxcall,)]):
            for argument in call:
                if not isinstance(argument, int):
                    offset = data_offset + len(data)
                    content = argument if isinstance(argument, bytes) else argument(table + offset)
                    outputs[index] = slice(offset, offset + len(content))
                    data += content + bytes(8 - len(content) % 8)
                    argument = table + offset
                rows.append(argument)
            rows += [0] * (_ROW_WORDS - 1 - len(call))
            rows.append(_ANY_RESULT if isinstance(call, MayFail) else _ANY_SUCCESS)
        local = abi.buffer(words(*rows) + data)
        if table + len(local) > end:
            raise Refusal("it has too many mappings or open files")
        self.copy(SYS.process_vm_writev, table, local)
        self.jump(code, {REG.RBX: table})
        self._run_until(PTRACE.CONT, _signal.SIGTRAP | PTRACE.EVENT_SECCOMP << 8)
        self._run_until(PTRACE.SYSCALL, _SYSCALL_STOP)
        self.copy(SYS.process_vm_readv, table, local)
        after = local.raw
        rows = list(struct.unpack_from(f"{_ROW_WORDS * len(calls)}q", after))
        results = [Result(value) for value in rows[_ROW_WORDS - 1 :: _ROW_WORDS]]
        for index, result in enumerate(results):
            if _ANY_SUCCESS < result < 0 and not isinstance(calls[index], MayFail):
                raise abi.failure(rows[index * _ROW_WORDS], -result)
            if index in outputs:
                result.data = after[outputs[index]]
        return results

    def clone(self, flags: int, pid: int, exit_signal: int = 0) -> Tracee:
        """A new process or thread with this id, which is held too."""
        (made,) = self.run([clone_call(flags | CLONE.PTRACE, pid, exit_signal)])
        return self.adopt(int(made))

    def adopt(self, tid: int) -> Tracee:
        """A process or thread that this one has just cloned."""
        child = Tracee(tid, self.scratch)
        child.wait()
        return child

    def exit(self, number: int, code: int, mask: bytes = _ALL_SIGNALS) -> None:
        """End it by `exit` or `exit_group`, unless a pending signal that `mask` lets through does so first."""
        instruction = self.scratch[0] + LOOP.index(SYSCALL_INSTRUCTION)
        self.jump(instruction, {REG.RAX: number, REG.ARGUMENTS[0]: code})
        self.ptrace(PTRACE.SETSIGMASK, 8, mask)
        self.ptrace(PTRACE.CONT)
        while os.WIFSTOPPED(status := os.waitpid(self.tid, abi.WAIT_ALL)[1]):
            self.ptrace(PTRACE.CONT, 0, 0 if status >> 16 else os.WSTOPSIG(status))
