"""Telling from a command which of the known agents it starts."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence

_PROGRAMS = {
    "claude": re.compile(r"/(claude(\.exe)?|claude/versions/[^/]+|@anthropic-ai/claude-code/cli\.js)$"),
    "codex": re.compile(r"/codex(\.js|-(x86_64|aarch64)-[\w-]+)?$"),
    "gemini": re.compile(r"/(gemini(\.js)?|@google/gemini-cli/dist/index\.js)$"),
}
"""How the path of each agent's program ends, in the ways that it is installed."""


def client_of(words: Sequence[str]) -> str | None:
    """Which agent the first word names: "claude", "codex", "gemini" or None. It may be a path, or a link."""
    if not words:
        return None
    program = os.path.expanduser(words[0])
    for path in (f"/{program}", os.path.realpath(shutil.which(program) or "/")):
        for client, pattern in _PROGRAMS.items():
            if pattern.search(path):
                return client
    return None
