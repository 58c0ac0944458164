"""A process that applies edits as they come, so that files are written while the runtime reads the next ones."""

from __future__ import annotations

import os

from shepherd.sandbox.helper import editing, failure, wire


def main() -> None:
    os.umask(0)
    try:
        while True:
            edits = wire.receive(0)["edits"]
            for edit in edits:
                editing.apply(edit)
            if not edits:
                wire.send(0, {"op": "ready"})
    except (EOFError, ConnectionError):
        pass
    except OSError as error:
        wire.send(0, failure.report(error))
