"""Whether a fork of a commit would keep its live processes, as far as the store and its cache can tell."""

from __future__ import annotations

import os
import shlex
from glob import escape, glob
from typing import NamedTuple

from shepherd.sandbox.checkpoint import archive
from shepherd.sandbox.revival import NO_IMAGE, old_pids
from shepherd.trace.commits import Commit, Memory
from shepherd.trace.storage.location import Location

_GONE = "its image is no longer in the cache"


class ProcessFate(NamedTuple):
    command: str
    is_kept: bool
    fate: str
    """What a fork does with it, as a sentence."""


def _is_cached(location: Location, checkpoint: str) -> bool:
    pattern = os.path.join(escape(location.cache), "*", archive.DIRECTORY, checkpoint)
    return bool(checkpoint) and any(map(os.path.exists, glob(pattern)))


def process_fates(location: Location, commit: Commit) -> list[ProcessFate]:
    """An image that turns out to be damaged, or made for another kernel, is found out only when it is loaded."""
    memory, found = commit.memory or Memory(), []
    problem = "" if _is_cached(location, memory.checkpoint) else memory.unkept or NO_IMAGE
    if problem and memory.checkpoint:
        problem = _GONE
    kept = "A fork keeps it, with its memory."
    for pid, process in zip(old_pids(commit.state), commit.shell.processes, strict=True):
        why = problem or ("" if pid else NO_IMAGE)
        fate = f"A fork starts it again without its memory: {why}." if why else kept
        found.append(ProcessFate(shlex.join(process.argv), not why, fate))
    for _, name in memory.others:
        found.append(
            ProcessFate(name, not problem, f"A fork goes without it: {problem}." if problem else kept)
        )
    if memory.paused:
        is_kept = _is_cached(location, memory.paused)
        fate = (
            "Resuming a fork carries it on, with its memory."
            if is_kept
            else f"Resuming a fork starts it again from its record: {_GONE}."
        )
        running = ("the wrapped agent", *commit.info.get("running", ()))
        found += [ProcessFate(command, is_kept, fate) for command in running]
    return found
