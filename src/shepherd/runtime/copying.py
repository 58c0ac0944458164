"""Putting the files of a stored directory into a branch of an image, whatever programs that has."""

from __future__ import annotations

import os
from collections.abc import Mapping
from time import time_ns

from msgspec.structs import replace

from shepherd.errors import ShepherdError
from shepherd.runtime.operations import Caller, OperationResult, operate
from shepherd.runtime.scope import Scope, ref_of
from shepherd.trace.commits import Commit
from shepherd.trace.events import Copied
from shepherd.trace.images import ROOT
from shepherd.trace.storage.trees import Entry, Trees, as_dir


async def copy_in(scope: Scope, entries: Mapping[str, Entry], *, keep: bool = False) -> None:
    """Set each path, in one commit. With `keep`, links lead on and what else is in a directory stays."""

    async def action(_: Caller) -> OperationResult:
        branch = ref_of(scope).branch
        async with branch.files:
            graph, head = branch.store.graph, branch.head
            top, layout = head.root, graph.layout.of(graph.trees, head.root)
            for path, entry in entries.items():
                above, name = (path, "") if keep else os.path.split(path)
                place, old = layout.resolve(graph.trees, top, above)
                parts = layout.locate(os.path.join(place, name))
                if parts is None or (name and old and not old.is_dir):
                    raise ShepherdError(f"Cannot put files at {path}: {place} is no directory of the branch.")
                entry = graph.trees.overlaid(old, entry) if keep else entry
                top = graph.trees.put(top, parts, entry, time_ns())
            state = replace(head.state, snapshot=top.ref, tree=top.tree)
            return OperationResult(branch.append(Copied(", ".join(entries)), state))

    await operate(
        ref_of(scope),
        "copy",
        {path: (entry.tree or entry.ref).hex() for path, entry in entries.items()},
        action,
    )


def files_of(trees: Trees, commit: Commit) -> Entry:
    """The directory that `Library.files` stored as this commit."""
    return as_dir(trees.get(commit.root, ROOT))
