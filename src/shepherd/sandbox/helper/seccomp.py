"""Writing and installing seccomp filters: classic BPF programs that decide what happens to each system call."""

from __future__ import annotations

import ctypes
import struct

from shepherd.sandbox.helper import linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    Instruction = tuple[int, str | None, str | None, int]
    """An opcode, the labels to jump to if its test is true and if it is false, and its operand."""
    Program = list[Instruction | str]
    """A string among the instructions is a label for the next one. A jump can only go forward."""

# What a filter can load: offsets in the kernel's `struct seccomp_data`.
CALL_NUMBER, ARCHITECTURE, SIXTH_ARGUMENT = 0, 4, 56

# What a filter can decide. The low bits of ERRNO hold the error number that the call returns.
ALLOW, TRACE, NOTIFY, ERRNO = 0x7FFF0000, 0x7FF00000, 0x7FC00000, 0x00050000

_LOAD_WORD, _JUMP_IF_EQUAL, _JUMP_IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_SET_MODE_FILTER = 1
_FLAG_SPEC_ALLOW = 4
"""Leaves out the mitigation of speculative execution, which would slow every command."""


def load(offset: int) -> Instruction:
    return _LOAD_WORD, None, None, offset


def jump_if_equal(value: int, label: str) -> Instruction:
    return _JUMP_IF_EQUAL, label, None, value


def jump_unless_equal(value: int, label: str) -> Instruction:
    return _JUMP_IF_EQUAL, None, label, value


def jump_if_at_least(value: int, label: str) -> Instruction:
    return _JUMP_IF_AT_LEAST, label, None, value


def finish(decision: int) -> Instruction:
    return _RETURN, None, None, decision


def _assemble(program: Program) -> list[bytes]:
    """Encode each instruction. The kernel takes a jump as the number of instructions to skip."""
    instructions: list[Instruction] = []
    labels: dict[str, int] = {}
    for item in program:
        if isinstance(item, str):
            labels[item] = len(instructions)
        else:
            instructions.append(item)
    encoded = []
    for index, (opcode, if_true, if_false, operand) in enumerate(instructions):
        skips = [0 if label is None else labels[label] - index - 1 for label in (if_true, if_false)]
        encoded.append(struct.pack("HBBI", opcode, *skips, operand))
    return encoded


def add_filter(program: Program, flags: int = 0) -> int:
    """Install a filter for this process and its descendants. Returns the listener, if `flags` ask for one."""
    instructions = _assemble(program)
    code = ctypes.create_string_buffer(b"".join(instructions))
    header = struct.pack("HP", len(instructions), ctypes.addressof(code))
    return linux.syscall(
        "seccomp", linux.CALLS["seccomp"], _SET_MODE_FILTER, flags | _FLAG_SPEC_ALLOW, header
    )
