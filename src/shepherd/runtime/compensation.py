"""Moving or dropping a branch, and undoing the tool calls that this leaves in no branch."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from shepherd.engine import code
from shepherd.runtime.references import ReferenceCodec
from shepherd.runtime.tool import Tool
from shepherd.trace.commits import Commit
from shepherd.trace.events import ToolIntent, ToolOutcome
from shepherd.trace.storage.ledger import ExternalEffect
from shepherd.workspace.branch import LiveBranch
from shepherd.workspace.handles import ScopeHandles


class ToolEffect(Struct, frozen=True):
    """A call of a tool. `commit` holds its intent; `problem` says why its compensation did not succeed."""

    name: str
    args: dict[str, Any]
    commit: str
    problem: str = ""


class UndoReport(Struct):
    """What a revert or discard did. Reverting to `previous`, or forking there, brings the old state back."""

    previous: str
    compensated: list[ToolEffect] = []
    irreversible: list[ToolEffect] = []
    """Calls that no branch includes any more, and that cannot be undone."""
    failed: list[ToolEffect] = []
    """Calls whose compensation raised or was cut short, or whose own outcome is unknown."""
    already_compensated: list[ToolEffect] = []
    """Calls that the new head includes, although they have been undone."""


async def undo(branch: LiveBranch, to: Commit | None, moved_from: Commit | None = None) -> UndoReport:
    """Revert to a commit, or with None discard the branch.

    The head moves only after the compensations. So after a crash the branch is still there, and doing the same
    again runs those that are left. If the crash came after the move, `moved_from` is the head before it.
    """
    branch.check_open()
    why = "reverted" if to else "discarded"
    await branch.halt(why)
    undoing = _Undoing(branch, to)
    await undoing.compensate(branch.head)
    await branch.halt(why)
    branch.check_open()
    old = moved_from or branch.head
    undoing.note_unfinished()
    if to is None:
        branch.store.refs.move(branch.id, None)
        branch.release(f"The scope {branch.name} was discarded. Its commits can still be forked by id.")
    else:
        if moved_from is None:
            branch.move(to)
        undoing.report.already_compensated = [
            undoing.effect(each.intent) for each in branch.store.ledger.compensated(to.seq)
        ]
    await undoing.compensate(
        old
    )  # A branch that shared an effect may have gone meanwhile, and left it to us.
    undoing.report.previous = old.id
    return undoing.report


class _Undoing:
    def __init__(self, branch: LiveBranch, to: Commit | None) -> None:
        self.report = UndoReport("")
        self._branch = branch
        self._to = to
        self._graph = branch.store.graph
        self._ledger = branch.store.ledger
        self._seen: set[int] = set()

    def effect(self, intent: int, problem: str = "") -> ToolEffect:
        commit = self._graph.get(intent)
        assert isinstance(commit.event, ToolIntent)
        return ToolEffect(commit.event.name, commit.event.args, commit.id, problem)

    def note_unfinished(self) -> None:
        for seq in self._ledger.unfinished(self._branch.id):
            index, to = self._graph.get(seq).index, self._to
            if to is None or index > to.index or self._graph.ancestor(to.seq, index).seq != seq:
                self.report.failed.append(self.effect(seq, "the call was cut short, and may have happened"))
                self._ledger.mark_finished(seq, self._branch.id, None)

    async def compensate(self, old: Commit) -> None:
        for each in self._ledger.abandoned(self._branch.id, old.seq, self._to.seq if self._to else None):
            if each.outcome in self._seen or each.compensation == "done":
                continue
            self._seen.add(each.outcome)
            intent = self._graph.get(each.intent)
            if "ref" not in intent.info:
                self.report.irreversible.append(self.effect(each.intent))
            elif problem := await self._run(each, intent):
                self.report.failed.append(self.effect(each.intent, problem))
            else:
                self.report.compensated.append(self.effect(each.intent))

    async def _run(self, each: ExternalEffect, intent: Commit) -> str:
        """Run one compensation, at most once whatever happens. Gives what went wrong, if anything."""
        if not self._ledger.mark(each.outcome, "", "started"):
            return "its compensation was started earlier and may not have finished"
        outcome = self._graph.get(each.outcome)
        assert isinstance(intent.event, ToolIntent) and isinstance(outcome.event, ToolOutcome)
        try:
            tool = self._branch.session.objects.get((intent.seq, "tool")) or code.find(
                intent.info["ref"], intent.info["file"]
            )
            if not isinstance(tool, Tool) or tool.compensate is None:
                raise TypeError(f"{tool.name} has no compensation any more")
            with ReferenceCodec(ScopeHandles(self._branch, str)):
                arguments = tool.signature.decode(outcome.info.get("args", intent.event.args))
                result = None if outcome.event.error else tool.signature.result.decode(outcome.event.result)
            await tool.undo(arguments, result)
        except Exception as error:
            self._ledger.mark(each.outcome, "started", "")
            return f"{type(error).__name__}: {error}"
        self._ledger.mark(each.outcome, "started", "done")
        return ""
