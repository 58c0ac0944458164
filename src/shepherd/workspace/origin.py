"""What a new branch takes from the ref that it starts at."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from shepherd.trace.commits import Commit
from shepherd.trace.store import Ref, Store

_INHERITED = ("model", "named", "allow", "options")


class Origin(NamedTuple):
    commit: Commit
    name: str
    """That of the branch which the ref goes through, or else the start of the commit's id."""
    settings: dict[str, Any]
    """That branch's model, options and allowed hosts. Without a model of its own, the last one that was called."""


def origin_of(store: Store, ref: Ref) -> Origin:
    commit = store.commit(ref)
    source = store.refs.get(ref.partition("@")[0]) if isinstance(ref, str) else None
    settings = {name: source.settings[name] for name in _INHERITED if source and name in source.settings}
    if "model" not in settings:
        calls = store.graph.log(commit.seq, kinds="model.intent")
        recorded = str(getattr(calls[-1].event, "model", "")) if calls else ""
        if model := recorded if ":" in recorded else os.environ.get("SHEPHERD_MODEL"):
            settings |= {"model": model, "named": False}
    return Origin(commit, source.name if source else commit.id[:10], settings)
