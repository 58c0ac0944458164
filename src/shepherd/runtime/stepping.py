"""Running a task for one turn."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from shepherd.trace import history
from shepherd.trace.commits import Commit
from shepherd.trace.events import Intent, ModelIntent, TaskStart
from shepherd.trace.turns import own_calls, replies_to, turns_of
from shepherd.workspace.branch import LiveBranch


def is_under_way(log: Sequence[Commit], name: str) -> bool:
    """Whether the log's last task has this name, and has not ended."""
    start, end = (history.tasks(log) or [(log[0], None)])[-1]
    return end is None and isinstance(start.event, TaskStart) and start.event.name == name


def turns_before(branch: LiveBranch, origin: int | None) -> int:
    """How many turns the branch had when it was first asked for this step, perhaps by a meta-agent's intent."""
    log = branch.log()
    begun = next((each.index for each in log if origin and each.info.get("origin") == origin), len(log))
    return len(turns_of(log[:begun]))


def ends_turn(branch: LiveBranch, taken: int) -> Callable[[Intent], bool]:
    """Says whether an intent would begin the turn after next, for a branch that had taken so many."""

    def begins_another(intent: Intent) -> bool:
        if not isinstance(intent, ModelIntent):
            return False
        events = [*(commit.event for commit in branch.log()), intent]
        calls = own_calls(events)
        return calls[-1:] == [len(events) - 1] and len(replies_to(calls, events)) > taken

    return begins_another
