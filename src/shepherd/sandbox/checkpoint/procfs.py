"""Reading /proc."""

from __future__ import annotations

import os
import re

_FIELD = re.compile(r"^([\w -]+):[ \t]*(.*)$", re.MULTILINE)


class STAT:
    """The fields of /proc/PID/stat, numbered as in proc(5)."""

    NAME, STATE, PARENT, GROUP, SESSION, TERMINAL, FOREGROUND = 2, 3, 4, 5, 6, 7, 8
    START_CODE, END_CODE, START_STACK, EXIT_SIGNAL, START_DATA, END_DATA, START_BRK = (
        26,
        27,
        28,
        38,
        45,
        46,
        47,
    )
    ARG_START, ARG_END, ENV_START, ENV_END, EXIT_CODE = 48, 49, 50, 51, 52


def read_bytes(path: str) -> bytes:
    fd = os.open(f"/proc/{path}", os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(fd, 1 << 16), b""))
    finally:
        os.close(fd)


def read(path: str) -> str:
    return os.fsdecode(read_bytes(path))


def link(path: str) -> str:
    return os.readlink(f"/proc/{path}")


def numbers(path: str) -> list[int]:
    """The numbered entries of a directory."""
    return sorted(int(name) for name in os.listdir(f"/proc/{path}") if name.isdigit())


def fields(text: str) -> dict[str, str]:
    """Of lines such as `Name: value`."""
    return dict(_FIELD.findall(text))


def stat(pid: int) -> list[str]:
    start, _, rest = read(f"{pid}/stat").rpartition(") ")
    return ["", str(pid), start.partition("(")[2], *rest.split()]
