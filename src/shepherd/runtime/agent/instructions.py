"""AGENTS.md: a project's own instructions for coding agents."""

from __future__ import annotations

import os

from shepherd.engine.run import Run
from shepherd.errors import ShepherdError, StoreCorrupt
from shepherd.presentation.text import shortened
from shepherd.trace import textfiles
from shepherd.trace.layout import prefix_of, work_tree_path
from shepherd.trace.storage.trees import as_dir

_NAME = b"AGENTS.md"
_MAX_CHARACTERS = 32_000
_INTRODUCTION = """\
Follow the project's instructions below. An AGENTS.md in a subfolder holds for the files there, so read it before \
you change them."""


def _paths(run: Run) -> list[str]:
    """The files from the top of the Git work tree down to the project, as paths from the project."""
    trees, root = run.branch.store.graph.trees, run.last.root
    top, prefix = work_tree_path(trees, root), prefix_of(trees, root)
    found = []
    for depth in range(len(prefix) + 1):
        names = trees.entries(as_dir(trees.find(root, (*top, *prefix[:depth]))))
        if spellings := sorted(name for name in names if name.lower() == _NAME.lower()):
            name = _NAME if _NAME in spellings else spellings[0]
            found.append("../" * (len(prefix) - depth) + os.fsdecode(name))
    return found


def project_instructions(run: Run) -> str:
    """The text for the system prompt, or nothing. It is read from the run's own commit, so a replay has the same."""
    parts, warn = [], run.branch.session.observer.warn
    for path in _paths(run):
        try:
            data = run.last.read(path)
        except StoreCorrupt:
            raise
        except ShepherdError as error:
            warn(f"The agent is not given {path}. {error.cause}")
            continue
        if textfiles.wide_encoding(data) or textfiles.is_binary(data):
            encoding = textfiles.wide_encoding(data) or "binary"
            warn(f"The agent is not given {path}, as it is {encoding}. Save it as UTF-8.")
            continue
        text = "\n".join(data.decode("utf-8-sig", "replace").strip().splitlines())
        if len(text) > _MAX_CHARACTERS:
            warn(f"{path} has over {_MAX_CHARACTERS:,} characters, so the agent is given its start and end.")
        if text:
            parts.append(f'<instructions file="{path}">\n{shortened(text, _MAX_CHARACTERS)}\n</instructions>')
    return "\n\n".join([_INTRODUCTION, *parts]) if parts else ""
