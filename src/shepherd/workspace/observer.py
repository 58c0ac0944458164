"""What a front end is told about a whole session as it happens."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable

from shepherd.trace.commits import Commit
from shepherd.trace.events import Imported


class Observer:
    """This one, which `sp.open` uses, only passes on warnings."""

    def progress(self, stage: str, files: int) -> None:
        """A long import or checkout has got this far. Called from another thread."""

    def text(self, branch: str, piece: str) -> None:
        """A piece of a model's reply has arrived."""

    def output(self, branch: str, stream: int, data: bytes) -> None:
        """A wrapped agent has written this to its standard output (1) or error (2)."""

    def terminal_size(self) -> tuple[int, int] | None:
        """The columns and rows of the terminal that a wrapped agent is to have, if any."""
        return None

    def has_input(self) -> bool:
        """Whether there is anything to pipe into a wrapped agent."""
        return False

    def attach(
        self, type_in: Callable[[bytes], None], resize: Callable[[int, int], None], *, terminal: bool
    ) -> None:
        """A wrapped agent is ready for input, which ends with no bytes. `terminal` says whether it has one."""
        type_in(b"")

    def warn(self, message: str) -> None:
        warnings.warn(message, stacklevel=2)

    def notice(self, message: str) -> None:
        """Something that is no fault of the program's, such as a wait for a rate limit."""
        logging.getLogger("shepherd.models").warning(message)

    def commit(self, branch: str, commit: Commit) -> None:
        if isinstance(commit.event, Imported) and commit.event.skipped:
            self.warn(f"Not imported: {', '.join(map(ascii, commit.event.skipped))}")
