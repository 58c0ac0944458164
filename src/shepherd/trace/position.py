"""Positions in the task tree, which an intent and its outcome share as their `at`.

`7.2.t1.0` is the first effect of the second asyncio task inside the third effect, a subtask, of the task that
began at step 7.
"""

from __future__ import annotations

import re


class Position(str):
    """Events hold plain text, so `str(position)` is what goes into one."""

    __slots__ = ()

    @property
    def parent(self) -> Position:
        """The task, tool or asyncio task that this lies directly in. It is empty for a run's root."""
        return Position(self.rpartition(".")[0])

    @property
    def root(self) -> Position:
        return Position(self.partition(".")[0])

    @property
    def is_root(self) -> bool:
        return "." not in self

    @property
    def step(self) -> int:
        """The index of the commit with which the run began."""
        return int(self.root)

    @property
    def task(self) -> Position:
        """The task or tool whose body asked for this effect, from whichever asyncio task."""
        return Position(re.sub(r"(\.t\d+)+$", "", self.parent))

    def is_under(self, ancestor: str) -> bool:
        return self == ancestor or self.startswith(f"{ancestor}.")
