"""Telling from a command which of the known agents it starts."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile, groupby, pairwise

_PROGRAMS = {
    "claude": re.compile(r"/(claude(\.exe)?|claude/versions/[^/]+|@anthropic-ai/claude-code/cli\.js)$"),
    "codex": re.compile(r"/codex(\.js|-(x86_64|aarch64)-[\w-]+)?$"),
    "gemini": re.compile(r"/(gemini(\.js)?|@google/gemini-cli/dist/index\.js)$"),
}
"""How the path of each agent's program ends, in the ways that it is installed."""
_OPERATORS = "();|&\n"
_BEFORE_PROGRAM = re.compile(
    r"\w+=.*|-.*|[\d.]+[smh]?|env|exec|command|time|timeout|nice|nohup|npx", re.DOTALL
)


@dataclass(frozen=True)
class Invocation:
    """A known agent, and the arguments that a script gives it."""

    client: str
    arguments: tuple[str, ...]

    @property
    def options(self) -> tuple[str, ...]:
        """The arguments before any `--`."""
        return self.arguments[: self.arguments.index("--")] if "--" in self.arguments else self.arguments

    def has(self, *flags: str) -> bool:
        return any(flag in self.options for flag in flags)

    def values(self, *flags: str) -> list[str]:
        """The values of a flag, as in `--flag VALUE` and `--flag=VALUE`."""
        found = []
        for word, following in pairwise([*self.options, ""]):
            flag, equals, value = word.partition("=")
            if flag in flags:
                found.append(value if equals else following)
        return found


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


def invocation_in(script: str) -> Invocation | None:
    """The first known agent that a bash script starts, as in `cd app && DEBUG=1 claude`."""
    lexer = shlex.shlex(script, posix=True, punctuation_chars=_OPERATORS)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
    with suppress(ValueError):  # Bash has quoting that shlex cannot read.
        for _, command in groupby(lexer, lambda word: bool(word) and not word.strip(_OPERATORS)):
            words = list(dropwhile(_BEFORE_PROGRAM.fullmatch, command))
            if client := client_of(words):
                return Invocation(client, tuple(words[1:]))
    return None
