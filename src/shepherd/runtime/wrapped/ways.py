"""How a wrapped agent comes to the end of its record: from an image, from its session file, or by catching up."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from shepherd.runtime.wrapped import splice
from shepherd.runtime.wrapped.gateway import Call
from shepherd.runtime.wrapped.recall import continued, is_at_work
from shepherd.runtime.wrapped.recorded import RecordedCalls
from shepherd.runtime.wrapped.session_files import PROMPT, session_file_of
from shepherd.runtime.wrapped.setup import launch
from shepherd.runtime.wrapped.splice import Splice
from shepherd.sandbox.protocol import NotResumed
from shepherd.trace.commits import Memory, State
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
    rejoins: Callable[[Call], Splice | None] | None = None
    """For an agent that starts from its session file: the splice, given the first call of its main conversation."""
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
    memory = replace(look.memory, checkpoint=look.memory.paused)
    return Way(
        script, _state_at_look(branch, recorded, memory), is_restored=True, pending=look.info["pending"]
    )


def _state_at_look(branch: LiveBranch, recorded: RecordedCalls, memory: Memory | None) -> State:
    """The head, less what the agent did after it was last stopped in a call. `memory` is of that stop."""
    assert recorded.look is not None
    if memory is not None:
        known = list(zip(recorded.look.shell.processes, memory.pids, strict=False))
        pids = []
        for process in branch.head.shell.processes:
            found = next((each for each in known if each[0] == process), None)
            pids.append(known.pop(known.index(found))[1] if found else 0)
        memory = replace(memory, paused="", pids=tuple(pids))
    files = recorded.files_of_image(branch.store.graph.trees)
    return State(files.ref, files.tree, branch.head.shell, memory)


async def from_session_file(branch: LiveBranch, script: str, recorded: RecordedCalls, why: str) -> Way:
    """`why` it has no image. Raises NotResumed if the agent has no such file, or had done nothing yet."""
    file, look = session_file_of(script), recorded.look
    main = [(each, id) for each in recorded.exchanges if file and (id := file.session_of(each))]
    if file is None or look is None or len(main) < 2:
        raise NotResumed(why)
    last, session = main[-1]
    try:
        words = file.command(main[0][0], session)
    except NotResumed as error:
        raise NotResumed(f"{why}, and {error}") from None
    is_pending = last.number in look.info["pending"]
    wanted = list(last.items) if is_pending else continued(last, PROMPT)

    def rejoins(call: Call) -> Splice | None:
        return splice.between(call, wanted) if file.session_of(call) else None

    lost = [each for each in look.info.get("running", ()) if not file.is_own(each)]
    if subagents := sum(is_at_work(each) for each in recorded.exchanges if not file.session_of(each)):
        lost.append("a subagent" if subagents == 1 else f"{subagents} subagents")
    note = f"The agent comes back from its own session file, and no command runs again: {why}."
    if lost:
        note += f" These were running, and are gone: {'; '.join(lost)}."
    memory = look.memory and replace(look.memory, unkept=why)
    launched = await launch.prepare(
        branch, shlex.join(words), words, _state_at_look(branch, recorded, memory)
    )
    pending = [last.number] if is_pending else []
    return Way(
        launched.script,
        launched.state,
        launched.env,
        pending=pending,
        rejoins=rejoins,
        name=script,
        note=note,
    )


async def by_catching_up(branch: LiveBranch, script: str, recorded: RecordedCalls, why: str) -> Way:
    first = recorded.first_files()
    assert first is not None
    start = replace(first, shell=replace(first.shell, env=branch.head.shell.env))
    arrival = recorded.exchanges[0].arrival
    assert arrival is not None
    launched = launch.as_recorded(branch, script, words_of(script), start, arrival.state)
    consequence = ", so its commands run again" if recorded.count > 1 else ""
    note = f"The agent starts again and catches up with its record{consequence}: {why}."
    return Way(launched.script, launched.state, launched.env, catches_up=True, name=script, note=note)
