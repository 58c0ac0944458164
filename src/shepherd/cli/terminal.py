"""Writing to the terminal. Whatever an agent or a file said stays text: control characters are spelt out."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from functools import cache

from shepherd.presentation.text import CONTROL, one_line, safe
from shepherd.trace import codec

_STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "blue": 34, "cyan": 36}


@cache
def is_terminal() -> bool:
    return sys.stdout.isatty()


@cache
def _coloured() -> bool:
    return is_terminal() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def columns() -> int:
    return (os.get_terminal_size().columns or 80) if is_terminal() else 200


def paint(text: str, style: str) -> str:
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if text and style and _coloured() else text


def say(text: str) -> None:
    print(safe(text))


def warn(text: str) -> None:
    print(safe(text), file=sys.stderr)


def say_json(value: object) -> None:
    print(CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", codec.encode(value).decode()))


def say_bytes(data: bytes) -> None:
    """Write the exact bytes to a pipe or a file. A terminal gets them as text, with control characters spelt out."""
    if is_terminal():
        sys.stdout.write(safe(data.decode(errors="backslashreplace")))
    else:
        sys.stdout.flush()
        sys.stdout.buffer.write(data)


def say_table(rows: Sequence[Sequence[str]]) -> None:
    """Print aligned columns under the first row, which is the heading. The last column is cut to fit."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][:-1]
    for number, (*cells, last) in enumerate(rows):
        start = safe("".join(cell.ljust(width + 2) for cell, width in zip(cells, widths, strict=True)))
        line = (start + one_line(last, max(20, columns() - len(start)))).rstrip()
        print(paint(line, "bold" if number == 0 else ""))
