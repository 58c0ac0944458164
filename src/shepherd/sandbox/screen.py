"""Drawing a restored command's screen, from what it had written to its terminal."""

from __future__ import annotations

import re

_ONE_TIME = re.compile(
    rb"""
      \x1b\[ [<=>?]? [\d;]* (?: [cnt] | \$p )       # reports of the device, cursor, window and modes
    | \x1b\[ (?: \?u | >\d*q | \?\d+m | \?[\d;]*S )  # questions about keys, the version and graphics
    | \x1b\] (?! [028]; ) .*? (?: \x07 | \x1b\\ )   # colours, the clipboard and notifications; not titles or links
    | \x1b [P_] .*? \x1b\\                          # device control strings
    | ( \x1b\] .*? (?: \x07 | \x1b\\ ) ) | \x07     # the bell, unless it ends a title or link
    """,
    re.VERBOSE | re.DOTALL,
)


def drawing(output: bytes) -> bytes:
    """The output without what must not happen twice. A terminal would answer a question as if the user had typed."""
    return _ONE_TIME.sub(rb"\1", output)
