"""Writing to the terminal. Whatever an agent or a file said stays text: control characters are spelt out.

Rich draws what is styled. It is slow to import, so text for a pipe does without it. It is given only `Text`, in
which it looks for no markup.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

from shepherd.presentation.text import CONTROL, one_line, safe
from shepherd.trace import codec

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

Part = str | tuple[str, str]
"""A piece of a line: text, or text and its style."""

ID_DIGITS = 10
_WIDTH_IN_PIPE = 200


@cache
def is_terminal() -> bool:
    return sys.stdout.isatty()


@cache
def console(*, stderr: bool = False) -> Console:
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def columns() -> int:
    return (os.get_terminal_size().columns or 80) if is_terminal() else _WIDTH_IN_PIPE


def styled(*parts: Part) -> Text:
    from rich.text import Text

    pieces = ((part, "") if isinstance(part, str) else part for part in parts)
    return Text.assemble(*((safe(text), style) for text, style in pieces))


def say(*parts: Part, end: str = "\n", fit: bool = False) -> None:
    """With `fit`, a line that is too long for the terminal is cut."""
    if not is_terminal():
        print(safe("".join(part if isinstance(part, str) else part[0] for part in parts)), end=end)
        return
    text = styled(*parts)
    if fit:
        text.truncate(columns(), overflow="ellipsis")
    console().print(text, end=end, soft_wrap=True)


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
    """Print aligned columns under the first row, which is the heading. Only the last column is cut to fit."""
    from rich.table import Table

    heading, *body = rows
    table = Table(*heading, box=None, pad_edge=False)
    for *cells, last in body:
        table.add_row(*map(styled, cells), styled(one_line(last, _WIDTH_IN_PIPE)))
    unbounded = console().options.update_width(1 << 16)
    for line in console().render_lines(table, unbounded, pad=False):
        *start, last_cell = [(each.text, str(each.style or "")) for each in line]
        text = styled(*start, last_cell)
        text.rstrip()
        text.truncate(max(columns(), styled(*start).cell_len + 20), overflow="ellipsis")
        if is_terminal():
            console().print(text, soft_wrap=True)
        else:
            print(text.plain)
