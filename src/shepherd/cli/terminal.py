"""Writing to the terminal. Whatever an agent or a file said stays text: control characters are spelt out."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from functools import cache

from shepherd.trace import codec
from shepherd.trace.messages import Usage

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "blue": 34, "cyan": 36}


def safe(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, width: int) -> str:
    line = safe(" ".join(text[: width * 8].split()))
    return line if len(line) <= width else line[: width - 1] + "…"


def excerpt(text: str, lines: int) -> list[str]:
    """The start and the end of a text."""
    kept = text.rstrip().split("\n") if text.strip() else []
    if len(kept) > lines:
        kept[lines // 2 : -(lines // 2)] = [f"… {len(kept) - lines // 2 * 2} more lines"]
    return [safe(line if len(line) <= 400 else line[:400] + "…") for line in kept]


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
    print(_CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", codec.encode(value).decode()))


def say_bytes(data: bytes) -> None:
    """Exact in a pipe or a file, and as text on a terminal."""
    if is_terminal():
        sys.stdout.write(safe(data.decode(errors="backslashreplace")))
    else:
        sys.stdout.flush()
        sys.stdout.buffer.write(data)


def say_table(rows: Sequence[Sequence[str]]) -> None:
    """The first row is the heading. The last column is cut to fit."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][:-1]
    for number, (*cells, last) in enumerate(rows):
        start = safe("".join(cell.ljust(width + 2) for cell, width in zip(cells, widths, strict=True)))
        line = (start + one_line(last, max(20, columns() - len(start)))).rstrip()
        print(paint(line, "" if number else "bold"))


def cache_share(usage: Usage) -> str:
    return f"{usage.cached_tokens * 100 // usage.input_tokens}%" if usage.input_tokens else "-"


def cost(usage: Usage) -> str:
    return "-" if usage.cost is None else f"${usage.cost:.4f}"


def spending(usage: Usage) -> str:
    """Empty if no tokens were counted."""
    if not usage.total_tokens:
        return ""
    price = "" if usage.cost is None else f", {cost(usage)}"
    return f"{usage.input_tokens:,} in ({cache_share(usage)} cached), {usage.output_tokens:,} out{price}"
