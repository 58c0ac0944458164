"""What a front end is told about a whole session as it happens."""

from __future__ import annotations

import warnings

from shepherd.trace.commits import Commit
from shepherd.trace.events import Imported


class Observer:
    """This one, which `sp.open` uses, only warns of what an import left out."""

    def progress(self, stage: str, files: int) -> None:
        """A long import or checkout has got this far. Called from another thread."""

    def text(self, branch: str, piece: str) -> None:
        """A piece of a model's reply has arrived."""

    def commit(self, branch: str, commit: Commit) -> None:
        if isinstance(commit.event, Imported) and commit.event.skipped:
            warnings.warn(f"Not imported: {', '.join(map(ascii, commit.event.skipped))}", stacklevel=2)
