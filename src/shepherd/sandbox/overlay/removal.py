"""Removing a directory that may hold layers whose files belong to subordinate ids."""

from __future__ import annotations

import json
import subprocess
import sys

from shepherd.sandbox.helper.ids import enter_user_namespace
from shepherd.sandbox.overlay.ownership import subordinate_ids
from shepherd.trace.directory.checkout import remove_tree


def remove_with_layers(path: str) -> None:
    """What the user may not remove is left to a process that is root in a namespace with those ids."""
    try:
        remove_tree(path)
    except PermissionError:
        if (ids := subordinate_ids()) is None:
            raise
        start = f"import sys; sys.path[:] = {sys.path!a}; from {__name__} import main; main()"
        command = [sys.executable, "-I", "-B", "-X", "utf8", "-c", start, json.dumps(ids), path]
        if subprocess.run(command, cwd="/", capture_output=True).returncode:
            raise


def main() -> None:
    enter_user_namespace(json.loads(sys.argv[1]))
    remove_tree(sys.argv[2])
