"""The ways in which a wrapped agent's program comes to the end of its record: from an image, or by starting again."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from shepherd.runtime.wrapped.recorded import RecordedCalls
from shepherd.runtime.wrapped.setup import launch
from shepherd.sandbox.protocol import NotResumed
from shepherd.trace.commits import State
from shepherd.trace.events import EnvSet, Restarted
from shepherd.workspace.branch import LiveBranch

_NO_IMAGE = "no image of it was taken at that step"


@dataclass(frozen=True)
class Way:
    script: str
    state: State
    env: Mapping[str, str] = field(default_factory=dict)
    is_restored: bool = False
    catches_up: bool = False
    pending: Collection[int] | None = None
    """The recorded exchanges that the agent will still ask for, unless it goes through them all."""
    name: str = ""
    note: str = ""
    """For an agent that starts again, its command and what the user is told."""

    def account(self, revived: Restarted | None) -> Restarted | None:
        """The event that says how the agent and the processes beside it came back."""
        if not self.note:
            return revived
        others = revived or Restarted(())
        return Restarted((*others.commands, self.name), others.restored, (*others.notes, self.note))


def words_of(script: str) -> list[str]:
    try:
        return shlex.split(script)
    except ValueError:
        return script.split()


async def afresh(branch: LiveBranch, script: str) -> Way:
    launched = await launch.prepare(branch, script, words_of(script), branch.head.state, renew=True)
    return Way(launched.script, launched.state, launched.env)


def from_image(branch: LiveBranch, script: str, recorded: RecordedCalls, *, reopening: bool) -> Way:
    """Raises NotResumed if the record shows that it cannot be."""
    look = recorded.look
    if branch.session.settings["processes"] == "restart":
        raise NotResumed('processes is set to "restart"')
    if look is None or look.memory is None or not look.memory.paused:
        raise NotResumed(look.memory.unkept if look and look.memory else _NO_IMAGE)
    if any(isinstance(commit.event, EnvSet) for commit in recorded.since_look()):
        raise NotResumed("it is to have other variables")
    if reopening and recorded.last not in look.info["pending"]:
        raise NotResumed("its last image is from after its last reply")
    known = list(zip(look.shell.processes, look.memory.pids, strict=False))
    pids = []
    for process in branch.head.shell.processes:
        found = next((each for each in known if each[0] == process), None)
        pids.append(known.pop(known.index(found))[1] if found else 0)
    memory = replace(look.memory, checkpoint=look.memory.paused, paused="", pids=tuple(pids))
    files = recorded.files_of_image(branch.store.graph.trees)
    state = State(files.ref, files.tree, branch.head.shell, memory)
    return Way(script, state, is_restored=True, pending=look.info["pending"])


async def by_catching_up(branch: LiveBranch, script: str, recorded: RecordedCalls, why: str) -> Way:
    first = recorded.first_files()
    assert first is not None
    start = replace(first, shell=replace(first.shell, env=branch.head.shell.env))
    arrival = recorded.exchanges[0].arrival
    assert arrival is not None
    launched = launch.as_recorded(branch, script, words_of(script), start, arrival.state)
    note = f"The agent starts again and catches up with its record, so its commands run again: {why}."
    return Way(launched.script, launched.state, launched.env, catches_up=True, name=script, note=note)
