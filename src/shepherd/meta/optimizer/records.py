"""The records of a search: edits, candidates and runs."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import shepherd as sp

Split = Literal["train", "dev", "test"]
PASSING = 1.0
"""An example with this score has nothing left to repair."""


@dataclass(frozen=True)
class Edit:
    """A new version of the workflow's file, with the training examples that it should repair and must not harm."""

    parent: int
    source: str
    hypothesis: str
    fix: tuple[str, ...] = ()
    guard: tuple[str, ...] = ()
    files: Mapping[str, str] = field(default_factory=dict)
    """The new texts of other files, by their paths in the project. The rest stay as the parent has them."""


@dataclass(frozen=True)
class Candidate:
    """Number 0 is the baseline. A failed one does not run; a rejected one did not pass the gate."""

    number: int
    parent: int | None
    source: str
    hypothesis: str
    fix: tuple[str, ...] = ()
    guard: tuple[str, ...] = ()
    status: Literal["unfinished", "failed", "rejected", "promoted"] = "unfinished"
    reason: str = ""
    dev: float | None = None
    seconds: float = 0
    """How long the search had run when this candidate's status was decided."""
    usage: sp.Usage = field(default_factory=sp.Usage)
    """What it cost to propose this candidate."""
    files: dict[str, str] = field(default_factory=dict)
    """The texts of the other files that may be edited."""


@dataclass(frozen=True)
class Run:
    """One candidate on one example. A run that crashed or looped has an `error`."""

    candidate: int
    split: Split
    example: str
    branch: str
    score: float = 0
    feedback: str = ""
    error: str = ""
    effects: int = 0
    """The number of the run's model calls, commands and tool calls. Of those, `reused` took a recorded outcome."""
    reused: int = 0
    usage: sp.Usage = field(default_factory=sp.Usage)
    """The usage of the model calls that were really made."""
    seconds: float = 0


def changes(old: Candidate, new: Candidate, path: str) -> str:
    """The diff of all their files. `path` is the workflow's."""
    others = (patch(old.files.get(name), text, name) for name, text in sorted(new.files.items()))
    return patch(old.source, new.source, path) + "".join(others)


def patch(old: str | None, new: str, path: str) -> str:
    """A unified diff, which `git apply` and `patch -p1` take. A new file has no `old` text."""
    before, after = ([line + "\n" for line in text.split("\n")] for text in (old or "", new))
    for lines in (before, after):
        if (last := lines.pop()) != "\n":
            lines.append(f"{last}\\ No newline at end of file\n")
    return "".join(
        difflib.unified_diff(before, after, "/dev/null" if old is None else f"a/{path}", f"b/{path}")
    )
