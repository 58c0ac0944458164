"""Changing branches and files from the page. Each change is shown first, and made only if that still holds.

Each is undone by another of them, so an undoing is shown first too, and can itself be undone.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from shepherd.errors import InvalidValue, ShepherdError
from shepherd.git import handover
from shepherd.presentation.summary import call
from shepherd.presentation.text import counted
from shepherd.runtime import directory, merging
from shepherd.runtime.compensation import UndoReport
from shepherd.runtime.leases import BranchLeases
from shepherd.runtime.merging import MergeReport
from shepherd.runtime.scope import OnConflict, scope_of
from shepherd.sandbox.threads import in_thread
from shepherd.trace import codec, history
from shepherd.trace.branches import Branch
from shepherd.trace.directory.apply import Source
from shepherd.trace.merging.diff import Diff
from shepherd.trace.merging.merge import Merged
from shepherd.trace.storage.objects import digest
from shepherd.trace.storage.trees import Entry
from shepherd.trace.turns import turns_of
from shepherd.viewer.actions import Actions
from shepherd.viewer.details import diff_data
from shepherd.viewer.outline import Json


@dataclass(frozen=True)
class _Asked:
    seq: int
    """The commit to revert to, to merge or to apply."""
    branch: str
    """The one to be reverted, merged into, synced, discarded or applied."""
    on_conflict: OnConflict
    name: str
    """A Git branch."""

    def undone_by(self, action: str, **changes: object) -> Json:
        return {"action": action, "seq": self.seq, "branch": self.branch, "name": self.name, **changes}


@dataclass(frozen=True)
class _Plan:
    before: Entry
    merged: Merged
    perform: Callable[[], Awaitable[tuple[str, Json | None]]]
    """Gives a sentence on what it did, and the change that undoes it."""
    notes: list[str] = field(default_factory=list)


def _merged(verb: str, report: MergeReport, where: str) -> str:
    return " ".join([f"{verb} {counted(len(report.paths), 'change')} {where}.", *report.notes])


def _undone(text: str, report: UndoReport) -> str:
    lasting = [call(each.name, each.args) for each in (*report.irreversible, *report.failed)]
    return f"{text} Not undone: {', '.join(lasting)}." if lasting else text


class Changes:
    def __init__(self, leases: BranchLeases, actions: Actions) -> None:
        self._leases, self._session, self._actions = leases, leases.session, actions
        self._store, self._graph = leases.store, leases.store.graph
        self._project = self._graph.layout.project
        self._discarded: dict[str, Branch] = {}
        self._git_tips: dict[str, str] = {}
        self._planners = {
            "revert": self._revert,
            "merge": self._merge,
            "sync": self._sync,
            "apply": self._apply,
            "unapply": self._unapply,
            "discard": self._discard,
            "restore": self._restore,
            "git_branch": self._git_branch,
            "delete_git_branch": self._delete_git_branch,
        }

    async def preview(
        self, action: str, seq: int, branch: str, on_conflict: OnConflict = "raise", name: str = ""
    ) -> Json:
        """What a change would do. The reply's `seal` is a digest of that, which `confirm` checks before it acts."""
        plan = await self._plan(action, _Asked(seq, branch, on_conflict, name))
        return await in_thread(
            lambda _: {
                "diff": diff_data(Diff(self._graph.trees, plan.before, plan.merged.root)),
                "conflicts": plan.merged.conflicts,
                "left_out": plan.merged.kept[:50],
                "notes": plan.notes,
                "seal": self._seal(plan),
            }
        )

    async def confirm(
        self, action: str, seq: int, branch: str, seal: str, on_conflict: OnConflict = "raise", name: str = ""
    ) -> Json:
        if action in ("revert", "merge", "sync", "discard"):
            self._actions.check_idle(branch)
        plan = await self._plan(action, _Asked(seq, branch, on_conflict, name))
        if await in_thread(lambda _: self._seal(plan)) != seal:
            raise ShepherdError(
                "The files have changed since that diff was made, so nothing was done.", hint="Look again."
            )
        return self._actions.done(*await plan.perform())

    async def _plan(self, action: str, asked: _Asked) -> _Plan:
        if action not in self._planners:
            raise InvalidValue(f"There is no action {action}.", hint=f"Use {', '.join(self._planners)}.")
        return await self._planners[action](asked)

    def _seal(self, plan: _Plan) -> str:
        own = Diff(self._graph.trees, plan.before, plan.merged.root).own
        changes = [(each.path, *(side and side.identity() for side in (each.old, each.new))) for each in own]
        return digest(codec.encode((changes, sorted(plan.merged.conflicts), plan.notes))).hex()

    def _source(self, asked: _Asked) -> Source:
        return Source(self._graph.get(asked.seq), self._store.refs.get(asked.branch))

    async def _revert(self, asked: _Asked) -> _Plan:
        head, target = self._store.commit(asked.branch), self._graph.get(asked.seq)

        def moves(_: object) -> list[str]:
            now, then = self._graph.log(head.seq), self._graph.log(target.seq)
            notes = []
            for verb, log, other in (("Leaving", now, then), ("Coming in", then, now)):
                if steps := history.after(log, other):
                    turns = sum(turn.before.index >= steps[0].index - 1 for turn in turns_of(log))
                    counts = f"{counted(turns, 'turn')} of the conversation, in {counted(len(steps), 'step')}"
                    notes.append(f"{verb}: {counts}.")
            return [*notes, "The present head stays among the branch's former heads."]

        async def perform() -> tuple[str, Json]:
            async with self._leases.branch(asked.branch) as live:
                report = await scope_of(live).revert(target)
            text = _undone(f"Reverted {asked.branch} to step {target.index}.", report)
            return text, asked.undone_by("revert", seq=head.seq)

        return _Plan(head.root, Merged(target.root), perform, await in_thread(moves))

    async def _merge(self, asked: _Asked) -> _Plan:
        head, source = self._store.commit(asked.branch), self._graph.get(asked.seq)
        prefer = merging.preferred_side(asked.on_conflict)
        found = await in_thread(lambda _: merging.merged_into(self._store, head, source, prefer))

        async def perform() -> tuple[str, Json]:
            async with self._leases.branch(asked.branch) as live:
                report = await scope_of(live).merge(source, on_conflict=asked.on_conflict)
            return _merged("Merged", report, f"into {asked.branch}"), asked.undone_by("revert", seq=head.seq)

        return _Plan(head.root, found[0] if found else Merged(head.root), perform)

    async def _sync(self, asked: _Asked) -> _Plan:
        row = self._store.branch(asked.branch)
        head = self._graph.get(row.head)
        _, found = await directory.plan_sync(self._session, head, row, asked.on_conflict)

        async def perform() -> tuple[str, Json]:
            async with self._leases.branch(asked.branch) as live:
                report = await scope_of(live).sync(on_conflict=asked.on_conflict)
            return _merged("Synced", report, f"into {asked.branch}"), asked.undone_by("revert", seq=head.seq)

        return _Plan(head.root, found[1] if found else Merged(head.root), perform, [f"From {self._project}"])

    async def _apply(self, asked: _Asked) -> _Plan:
        return await self._write(asked, directory.Options(asked.on_conflict), "Applied", "unapply")

    async def _unapply(self, asked: _Asked) -> _Plan:
        return await self._write(asked, directory.Options(asked.on_conflict, undo=True), "Took back", "apply")

    async def _write(self, asked: _Asked, options: directory.Options, verb: str, opposite: str) -> _Plan:
        source = self._source(asked)
        before, merged, *_ = await directory.preview(self._session, source, options)

        async def perform() -> tuple[str, Json | None]:
            report = await directory.apply(self._session, source, options)
            return _merged(verb, report, f"in {self._project}"), asked.undone_by(
                opposite
            ) if report.paths else None

        return _Plan(before, merged, perform, [f"This writes to {self._project}"])

    async def _discard(self, asked: _Asked) -> _Plan:
        row = self._store.branch(asked.branch)

        async def perform() -> tuple[str, Json]:
            async with self._leases.branch(row.name) as live:
                report = await scope_of(live).discard()
            self._discarded[row.name] = row
            return _undone(f"Discarded {row.name}.", report), asked.undone_by("restore")

        head, start = self._graph.get(row.head), self._graph.get(row.start)
        notes = [f"{counted(max(head.index - start.index, 0), 'step')} of its own go with it."]
        return _Plan(head.root, Merged(start.root), perform, notes)

    async def _restore(self, asked: _Asked) -> _Plan:
        if (row := self._discarded.get(asked.branch)) is None:
            raise InvalidValue(f"{asked.branch} was not discarded here.", hint="Fork its head by its id.")
        self._store.refs.check_free(row.name)

        async def perform() -> tuple[str, Json]:
            made = self._store.refs.create(row.name, "", row.start, row.settings)
            self._store.refs.advance(made.id, row.head)
            self._store.refs.unlock(made.id)
            return f"Brought back {row.name}.", asked.undone_by("discard")

        return _Plan(self._graph.get(row.start).root, Merged(self._graph.get(row.head).root), perform)

    async def _git_branch(self, asked: _Asked) -> _Plan:
        source = self._source(asked)

        async def perform() -> tuple[str, Json]:
            report = await directory.apply(self._session, source, directory.Options(git_branch=asked.name))
            self._git_tips[asked.name] = await in_thread(lambda _: handover.tip_of(self._project, asked.name))
            return " ".join(report.notes), asked.undone_by("delete_git_branch")

        notes = [f"This makes a branch in the repository of {self._project}, and changes no file there."]
        return _Plan(
            await directory.last_seen(self._session, source), Merged(source.head.root), perform, notes
        )

    async def _delete_git_branch(self, asked: _Asked) -> _Plan:
        if (tip := self._git_tips.get(asked.name)) is None:
            raise InvalidValue(f"The Git branch {asked.name} was not made here.", hint="Delete it with Git.")

        async def perform() -> tuple[str, Json]:
            await in_thread(lambda _: handover.delete(self._project, asked.name, tip))
            return f"Deleted the Git branch {asked.name}.", asked.undone_by("git_branch")

        root = self._graph.get(asked.seq).root
        return _Plan(root, Merged(root), perform, [f"It is deleted only if it is still at {tip[:10]}."])
