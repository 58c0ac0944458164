"""`apply` and `sync`: the operations between a branch and the user's real directory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from shepherd.errors import InvalidValue, ShepherdError
from shepherd.git.handover import NewBranch
from shepherd.runtime import merging
from shepherd.runtime.merging import MergeReport
from shepherd.runtime.operations import Caller
from shepherd.sandbox.threads import in_thread
from shepherd.trace.branches import Branch
from shepherd.trace.commits import Commit, ShellState
from shepherd.trace.directory.apply import Applied, Applier, Source, check_has_project
from shepherd.trace.directory.reconcile import Reconciler
from shepherd.trace.directory.scan import Progress
from shepherd.trace.directory.timeline import is_of_a_directory
from shepherd.trace.layout import project_path, shown, work_tree_path
from shepherd.trace.merging.diff import Diff
from shepherd.trace.merging.gitdir import GIT
from shepherd.trace.merging.merge import Merged
from shepherd.trace.storage.trees import Entry
from shepherd.trace.store import Store
from shepherd.workspace import repository
from shepherd.workspace.branch import LiveBranch, OpenBranches

_HAD_BEFORE = (
    "The directory got these changes from an earlier apply, and they have been removed or changed there since. "
    "To write them once more, apply with again=True (--again)."
)
_INTERRUPTED = (
    "This was written before the task was interrupted. Any conflicts and paths left out are not listed."
)


class Options(NamedTuple):
    on_conflict: str = "raise"
    ignored: bool = False
    undo: bool = False
    git_branch: str | None = None
    again: bool = False

    def check(self) -> None:
        merging.preferred_side(self.on_conflict)
        if self.git_branch is not None and self != Options(git_branch=self.git_branch):
            raise InvalidValue(
                "Making a Git branch writes no file, so it takes no other option.", hint="Leave those out."
            )
        if self.undo and self.again:
            raise InvalidValue("An apply cannot be undone and done again at once.", hint="Choose one.")

    def recorded(self) -> dict[str, Any]:
        """The first three always, and the others only if given, so that earlier runs replay."""
        return {name: value for name, value in self._asdict().items() if value or name in self._fields[:3]}


def source_of(store: Store, ref: str) -> Source:
    """A ref that goes through a branch, such as BRANCH@2, is applied as that branch."""
    return Source(store.commit(ref), store.refs.get(ref.partition("@")[0]))


async def apply(session: OpenBranches, source: Source, options: Options) -> MergeReport:
    options.check()
    if options.undo:
        return await undo(session, source, options.on_conflict)
    merging.refuse_markers(session.store.graph, source.head)
    if options.git_branch is not None:
        return await _make_git_branch(session, source, options.git_branch)
    prefer = merging.preferred_side(options.on_conflict)
    return await _write(
        session,
        options.on_conflict,
        lambda applier: applier.apply(source, prefer, ignored=options.ignored, again=options.again),
    )


async def undo(session: OpenBranches, source: Source | str, on_conflict: str) -> MergeReport:
    """A branch that has been discarded is given by its name."""
    prefer = merging.preferred_side(on_conflict)
    return await _write(session, on_conflict, lambda applier: applier.undo(source, prefer))


async def done_since(branch: LiveBranch, intent: Commit, *, undo: bool) -> MergeReport | None:
    """The report of a task's apply or undo that took effect before a crash. Undoing again would take back another."""
    store, scan = branch.store, branch.session.scanner()

    def look(progress: Progress) -> MergeReport | None:
        applier = Applier(store, lambda: scan(progress).root, lambda _: None)
        if (done := applier.done_since(branch.row, intent.seq, undo=undo)) is None:
            return None
        report = _report_of(store, done)
        report.notes.append(_INTERRUPTED)
        return report

    return await in_thread(look)


async def preview(session: OpenBranches, source: Source, options: Options) -> Applied:
    """The directory's tree, and what `apply` would make of it. Of the options, `on_conflict` and `undo` count."""
    scan, prefer = session.scanner(), merging.preferred_side(options.on_conflict)

    def plan(progress: Progress) -> Applied:
        applier = Applier(session.store, lambda: scan(progress).root, lambda _: None)
        if options.undo:
            return applier.plan_undo(source, prefer)[1]
        merging.refuse_markers(session.store.graph, source.head)
        return applier.plan(source, prefer)

    return await in_thread(plan)


async def last_seen(session: OpenBranches, source: Source) -> Entry:
    """The directory as the source last saw it."""
    return await in_thread(lambda _: Reconciler(session.store, *source, again=True).base)


async def _write(
    session: OpenBranches, on_conflict: str, change: Callable[[Applier], Applied]
) -> MergeReport:
    scan = session.scanner()

    def decide(merged: Merged) -> None:
        if merged.conflicts and on_conflict == "raise":
            raise merging.conflict(
                merged.conflicts,
                'Keep the directory\'s side with on_conflict="ours", take the other with "theirs", or write '
                'markers with "mark".',
            )

    def work(progress: Progress) -> MergeReport:
        done = change(Applier(session.store, lambda: scan(progress).root, decide))
        return _report_of(session.store, done)

    return await in_thread(work, session.observer.progress)


def _report_of(store: Store, done: Applied) -> MergeReport:
    written = Diff(store.graph.trees, done.before, done.merged.root).changes
    report = merging.report_of(written, done.merged)
    if done.had_before:
        report.notes.append(_HAD_BEFORE)
    if done.unlinked:
        report.notes.append(
            f"These had other hard links, which keep the old content: {', '.join(done.unlinked)}"
        )
    return report


async def _make_git_branch(session: OpenBranches, source: Source, name: str) -> MergeReport:
    store = session.store
    check_has_project(store, source.head)
    branch = await in_thread(lambda _: NewBranch(store.graph.layout.project, name))
    seen = await last_seen(session, source)
    message = f"Add what {source.branch.name if source.branch else source.head.id[:10]} left uncommitted"
    done = await repository.hand_over(session, branch, source.head.root, seen, message)
    commits = "1 commit" if done.commits == 1 else f"{done.commits} commits"
    notes = [f"The Git branch {name} is at {done.tip[:10]}, with {commits} of its own."]
    if done.submodules:
        notes.append("What changed inside a submodule is not on it. A plain apply writes those files.")
    return MergeReport(list(done.changes), done.submodules, changes=done.changes, notes=notes)


async def plan_sync(
    session: OpenBranches, head: Commit, branch: Branch, on_conflict: str
) -> tuple[Commit, tuple[Entry, Merged] | None]:
    """The directory as it is, and then the base and the result of its merge. That is None if there is nothing new."""
    store, prefer = session.store, merging.preferred_side(on_conflict)
    check_has_project(store, head)
    if not is_of_a_directory(store, store.graph.ancestor(head.seq, 0)):
        raise ShepherdError(
            f"{branch.name} was forked without some paths, and a sync would bring them back.",
            hint="Sync the branch that it came from, and fork that again.",
        )
    state = await session.import_directory(ShellState())
    reconciler = Reconciler(store, head, branch, until=state)
    return state, await in_thread(lambda _: reconciler.into_branch(state.root, prefer))


async def sync(on_conflict: str, branch: LiveBranch, caller: Caller) -> MergeReport:
    session, trees, head = branch.session, branch.store.graph.trees, branch.head
    branch.check_open()
    state, found = await plan_sync(session, head, branch.row, on_conflict)
    if found is None:
        return MergeReport([])
    base, merged = found
    merging.refuse_conflicts(merged, on_conflict)
    git_dir = shown((*work_tree_path(trees, head.root), GIT), project_path(trees, head.root))
    if git_dir in merged.kept and (
        root := await repository.with_users_commits(session, merged.root, base, state.root)
    ):
        merged.root = root
        merged.kept.remove(git_dir)
        merged.kept_in_work_tree.remove(git_dir)
    report = await in_thread(lambda _: merging.report_of(Diff(trees, head.root, merged.root).own, merged))
    merging.commit_merge(branch, head, merged, report, on_conflict, state, merging.omissions(merged), caller)
    return report
