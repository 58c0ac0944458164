"""Accounting for a commit's processes when a sandbox starts: which have their memory, and why others have not."""

from __future__ import annotations

import os
import shlex
from dataclasses import dataclass
from itertools import islice

from shepherd.errors import StoreCorrupt
from shepherd.sandbox.helper.messages import Revived
from shepherd.trace.commits import Graph, Memory, Process, State
from shepherd.trace.events import Restarted
from shepherd.trace.merging.diff import changed
from shepherd.trace.storage.trees import Entry

NO_IMAGE = "no image of it was taken at that step"
_MOST_CHANGES = 10_000


@dataclass(frozen=True)
class Revival:
    event: Restarted | None
    warning: str
    described: dict[int, Process]
    """By its pid now, the recorded description of each process that is back."""


def old_pids(state: State) -> list[int]:
    """For each of the state's processes, its pid in the checkpoint, or 0."""
    pids = state.memory.pids if state.memory else ()
    return list(pids) if len(pids) == len(state.shell.processes) else [0] * len(state.shell.processes)


def changed_paths(graph: Graph, state: State) -> list[str] | None:
    """What a merge or the like has changed since the state's checkpoint was taken. None if that is much, or unknown."""
    if state.memory is None or state.snapshot.startswith(state.memory.snapshot):
        return []
    trees, new = graph.trees, graph.trees.root(state.snapshot)
    places = {part: os.fsencode(place) for place, part in graph.layout.of(trees, new).places.items()}
    try:
        old = trees.root(graph.objects.complete(state.memory.snapshot))
        found = [path for path, _, _ in islice(changed(trees, old, new), _MOST_CHANGES)]
    except StoreCorrupt:
        return None
    # A new directory is listed by its files alone, so the first directory that is new counts too.
    paths = {path[:length] for path in found for length in range(2, len(path) + 1) if path[0] in places}
    paths = {
        path for path in paths if not (_is_dir(trees.find(old, path)) and _is_dir(trees.find(new, path)))
    }
    named = [os.fsdecode(os.path.join(places[part], *names)) for part, *names in paths]
    return named if len(found) < _MOST_CHANGES else None


def _is_dir(entry: Entry | None) -> bool:
    return entry is not None and entry.is_dir


def account(state: State, reply: Revived, problem: str | None) -> Revival:
    """`problem` says why no checkpoint was loaded, if none was. It is None if the user has chosen restarts."""
    memory, back = state.memory or Memory(), set(reply["restored"])
    listed = list(zip(old_pids(state), state.shell.processes, strict=True))
    names = [(pid, shlex.join(process.argv)) for pid, process in listed]

    def why(pid: int) -> str:
        return reply["refused"].get(pid) or problem or NO_IMAGE

    notes = []
    if problem is not None:
        notes += [
            f"{name} started again without its memory: {why(pid)}." for pid, name in names if pid not in back
        ]
        notes += [
            f"{name} is gone, and cannot be restarted: {why(pid)}."
            for pid, name in memory.others
            if pid not in back
        ]
    known = {**reply["names"], **dict([*names, *memory.others])}
    own = [pid for pid in reply["names"] if pid not in dict([*names, *memory.others])]
    notes += [f"{known[pid]} is gone: {why(pid)}." for pid in own if pid not in back]
    notes += [f"{known.get(pid, 'A process')} is back, but {loss}." for pid, loss in reply["losses"]]
    restored = [name for pid, name in (*names, *memory.others) if pid in back]
    commands = [name for _, name in names] + [name for pid, name in memory.others if pid in back]
    resumed = [known[pid] for pid in own if pid in back]
    commands, restored = commands + resumed, restored + resumed
    event = Restarted(tuple(commands), tuple(restored), tuple(notes)) if commands or notes else None
    now = [new or old for (old, _), new in zip(listed, reply["restarted"], strict=True)]
    return Revival(event, "\n".join(notes), dict(zip(now, state.shell.processes, strict=True)))
